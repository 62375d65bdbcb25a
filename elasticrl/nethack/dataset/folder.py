"""Lists a dataset's folder, and accounts for every entry in it."""

import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from elasticrl.errors import UserError
from elasticrl.reporting.text import printable

_TTYREC = re.compile(r"(?:^|\.)ttyrec([0-9]*)(\.bz2)?$")
_VERSIONS = ("2", "3", "4")


class Problem(NamedTuple):
    path: Path
    message: str

    def __str__(self) -> str:
        # A file's name may hold control characters, or bytes that are no text.
        return printable(f"{self.path}: {self.message}")


class File(NamedTuple):
    """One state of a file. `name` is its path inside the dataset."""

    name: str
    size: int
    mtime_ns: int


@dataclass
class FolderContents:
    root: Path
    ttyrecs: list[File] = field(default_factory=list)
    xlogfiles: list[File] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def unreadable(path: Path, error: OSError) -> Problem:
    return Problem(path, f"cannot be read ({error.strerror}); left out")


def no_games(path: Path, problems: list[Problem]) -> UserError:
    """Quotes one problem, that of a ttyrec if there is any."""
    ranked = sorted(problems, key=lambda problem: ttyrec_version(problem.path.name) is None)
    return UserError(
        f"No usable game in {path}. Name a folder that holds *.ttyrec3.bz2 or *.ttyrec4.bz2 files."
        + (f" Found {ranked[0]}." if ranked else "")
    )


def ttyrec_version(name: str) -> str | None:
    """The version that a ttyrec's name gives, or None for another kind of file."""
    found = _TTYREC.search(name.rpartition("/")[2])
    return (found[1] or "1") if found else None


def list_folder(path: Path, skip: Path | None = None) -> FolderContents:
    """Everything under `path` but the folder `skip`, following links. `path` may be one game."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            listing = FolderContents(path)
            _walk(listing, skip)
        else:
            listing = FolderContents(path.parent)
            _add_file(listing, path, status)
            for xlogfile in path.parent.glob("*xlogfile"):
                _add_file(listing, xlogfile, xlogfile.stat())
    except OSError as error:
        raise UserError(
            f"Cannot read the dataset {path}: {error.strerror}. Name a folder of ttyrec files."
        ) from error
    listing.ttyrecs.sort()
    listing.xlogfiles.sort()
    return listing


def _walk(listing: FolderContents, skip: Path | None) -> None:
    seen: dict[tuple[int, int], Path] = {}
    # Links wait until the rest is done, so that a folder keeps its real name.
    pending: list[Path] = [listing.root]
    links: list[Path] = []
    while pending or links:
        path = (pending or links).pop()
        try:
            status = path.stat()
            if not stat.S_ISDIR(status.st_mode):
                _add_file(listing, path, status)
            elif (first := seen.setdefault((status.st_dev, status.st_ino), path)) != path:
                listing.problems.append(Problem(path, f"the same folder as {first}; read once"))
            elif path != skip:
                with os.scandir(path) as entries:
                    for entry in sorted(entries, key=lambda entry: entry.name, reverse=True):
                        (links if entry.is_symlink() else pending).append(path / entry.name)
        except OSError as error:
            if path == listing.root:
                raise
            listing.problems.append(unreadable(path, error))


def _add_file(listing: FolderContents, path: Path, status: os.stat_result) -> None:
    file = File(path.relative_to(listing.root).as_posix(), status.st_size, status.st_mtime_ns)
    version = ttyrec_version(path.name)
    if not stat.S_ISREG(status.st_mode):
        reason = "not a regular file"
    elif path.name.endswith("xlogfile"):
        listing.xlogfiles.append(file)
        return
    elif version is None:
        reason = "neither a ttyrec nor an xlogfile"
    elif version == "1":
        reason = "a ttyrec of version 1, which records no keys"
    elif version not in _VERSIONS:
        reason = f"a ttyrec of the unknown version {version}"
    elif path.suffix != ".bz2":
        reason = "not compressed, and NLE's converter reads only bzip2 (run bzip2 on it)"
    else:
        listing.ttyrecs.append(file)
        return
    listing.problems.append(Problem(path, f"{reason}; left out"))
