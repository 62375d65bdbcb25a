"""Paths and URLs as users type them, and files that are never seen half written."""

import contextlib
import io
import os
import re
import tempfile
import urllib.parse
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from elasticrl.errors import UserError, import_extra

#: In a run's folder.
CHECKPOINT = "checkpoint.tar"
#: In a fork's folder: its settings, as a config that any command takes.
FORK_CONFIG = "config.yaml"
#: In the working directory: a link to the run that was started last.
LATEST_RUN = "latest"
#: In the local folder of a run that is saved to a URL: that URL.
URL_FILE = "savedir.url"
_LARGEST_SPOOL_IN_MEMORY = 16 << 20


def is_url(path: object) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+.-]+://", str(path)))


def as_path(path: str | os.PathLike[str]) -> Path:
    """A URL gives a path with the same methods, which `os` and `open` do not take."""
    if str(path).startswith(("file://", "local://")):
        path = urllib.parse.unquote(str(path).partition("://")[2].removeprefix("localhost"))
    if not is_url(path):
        local = Path(path).expanduser()
        is_stand_in = os.path.islink(local) and os.path.isfile(local / URL_FILE)
        return as_path((local / URL_FILE).read_text("utf-8")) if is_stand_in else local
    if not isinstance(path, str):
        return cast(Path, path)
    if path.startswith("s3"):
        import_extra("s3fs", "s3")
    try:
        # Other peers change the folder, so no listing of it stays true.
        url = import_extra("upath", "s3").UPath(path.rstrip("/"), use_listings_cache=False)
        url.fs  # noqa: B018
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {path}: {error}") from error
    except TypeError as error:  # its client takes none of fsspec's usual options
        raise UserError(
            f"{path.partition('://')[0]}:// is not supported. Mount it, and give the folder; or "
            "use an object store, such as s3://."
        ) from error
    return cast(Path, url)


def absolute(text: str | os.PathLike[str]) -> Path:
    """Follows `./latest`, which is about to move, but no other link: nodes may differ in those."""
    if is_url(given := as_path(text)):
        return given
    path, link = Path(os.path.abspath(given)), Path.cwd() / LATEST_RUN
    if path.is_relative_to(link) and link.is_symlink():
        return Path(os.path.abspath(link.parent / link.readlink() / path.relative_to(link)))
    return path


def on_disk(path: str | os.PathLike[str]) -> Path:
    """The path itself; or for a URL, the folder under `./runs` that has what must be local."""
    return Path("runs", *str(path).split("://", 1)).absolute() if is_url(path) else Path(path)


def entries(folder: Path) -> list[Path]:
    """Unlike `glob`, this never takes an I/O error for an empty folder."""
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def in_each_folder(parent: Path, name: str) -> list[Path]:
    """`parent/*/name`. A URL's `glob` would take the brackets in `parent` for a pattern too."""
    return [each / name for each in sorted(entries(parent)) if (each / name).exists()]


def remove(file: Path) -> None:
    """If it is there. A URL's own `unlink` takes its name for a pattern."""
    with contextlib.suppress(FileNotFoundError):
        cast(Any, file).fs.rm_file(cast(Any, file).path) if is_url(file) else file.unlink()


def rename(file: Any, target: Any) -> None:
    """Replaces `target`. A URL's own `rename` takes both names for patterns."""
    if not is_url(file):
        file.replace(target)
    elif re.search(r"[*?[]", file.path):
        file.fs.cp_file(file.path, target.path)
        remove(file)
    else:
        file.rename(target)


def state_folder() -> Path:
    """For what this user's runs keep outside their own folders."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "elasticrl"


@contextlib.contextmanager
def replacing(path: Path, synced: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. A killed writer leaves a `.tmp`."""
    if is_url(path):  # where an object appears only once it is whole
        yield (buffer := io.BytesIO())
        path.write_bytes(buffer.getvalue())
        return
    temporary = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            if synced:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


class Spool:
    """Bytes that are written once and read by any thread. Many go to a nameless temporary file.

    That keeps a model's state out of the process's memory, and costs a copy to the page cache.
    """

    def __init__(self, size: int) -> None:
        """`size` need only be a guess."""
        self.file: IO[bytes] = io.BytesIO()
        with contextlib.suppress(OSError):
            if size > _LARGEST_SPOOL_IN_MEMORY:
                room = os.statvfs(tempfile.gettempdir())
                if room.f_bavail * room.f_frsize > 2 * size:
                    self.file = tempfile.TemporaryFile()  # noqa: SIM115

    @classmethod
    def of(cls, write: Callable[[IO[bytes]], object], size: int = 0) -> "Spool":
        spool = cls(size)
        write(spool.file)
        spool.file.flush()
        return spool

    def __len__(self) -> int:
        return self.file.tell()

    def __del__(self) -> None:
        self.file.close()

    def read(self, start: int, size: int) -> bytes:
        if isinstance(self.file, io.BytesIO):
            return self.file.getvalue()[start : start + size]
        return os.pread(self.file.fileno(), size, start)

    def pieces(self, size: int = 4 << 20) -> Iterator[bytes]:
        return (self.read(start, size) for start in range(0, len(self), size))
