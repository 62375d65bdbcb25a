"""The games of a folder: its listing, its xlogfiles and the index, joined."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from elasticrl.nethack.dataset.folder import File, Problem, list_folder, unreadable
from elasticrl.nethack.dataset.index import Blob, Entry, Index, Reader
from elasticrl.nethack.dataset.ttyrec import scan_file
from elasticrl.nethack.dataset.xlogfile import GameOutcome, read_xlogfile


@dataclass(frozen=True, slots=True)
class Game:
    """A recorded game with at least one usable frame."""

    #: Its place, from 1, among the folder's ttyrec files in order of name. 0 means padding.
    gameid: int
    root: Path
    file: File
    #: One for each key.
    frames: int
    #: Frames by stored label; empty for a game without labels.
    strategies: dict[int, int]
    #: Where the index keeps each frame's label.
    labels: Blob | None
    #: As in `mon-hum-neu-mal`.
    character: str | None
    #: The xlogfile's final score, or else the highest one recorded.
    score: int
    turns: int | None
    death: str | None

    @property
    def path(self) -> Path:
        return self.root / self.file.name

    @property
    def labelled(self) -> bool:
        return bool(self.strategies)


class Catalog:
    """Opening one reads only xlogfiles; a ttyrec is read when `games` first asks for it."""

    def __init__(self, path: Path, index_location: Path | None = None, threads: int = 1) -> None:
        listing = list_folder(path, skip=index_location)
        self.root = listing.root
        self.ttyrecs = listing.ttyrecs
        #: Everything found amiss so far.
        self.problems = listing.problems
        self._index = Index(self.root, index_location, threads)
        self._gameids = {file.name: gameid for gameid, file in enumerate(self.ttyrecs, 1)}
        self._outcomes: dict[str, GameOutcome] = {}
        for file, entry in self._look_up(listing.xlogfiles, _read_xlogfile):
            self._add_outcomes(file, entry.facts["outcomes"], expect_all=path == self.root)

    def logged_character(self, file: File) -> str | None:
        outcome = self._outcomes.get(file.name)
        return outcome["character"] if outcome else None

    def games(self, files: Sequence[File]) -> list[Game]:
        """The usable games among `files`. What is amiss with any is added to `problems`."""
        entries = self._look_up(files, _read_ttyrec)
        return [self._game(file, entry) for file, entry in entries if entry.facts["frames"]]

    def _look_up(self, files: Sequence[File], read: Reader) -> Iterator[tuple[File, Entry]]:
        for file, entry in self._index.look_up(files, read).items():
            if isinstance(entry, OSError):
                self.problems.append(unreadable(self.root / file.name, entry))
                continue
            for message in entry.facts["problems"]:
                self._note(file, message)
            yield file, entry

    def _game(self, file: File, entry: Entry) -> Game:
        facts = entry.facts
        outcome = self._outcomes.get(file.name)
        if outcome is None:
            self._note(file, "has no xlogfile line; its character and score come from the ttyrec")
            outcome = GameOutcome(character=None, score=None, turns=None, death=None)
        return Game(
            gameid=self._gameids[file.name],
            root=self.root,
            file=file,
            frames=facts["frames"],
            strategies={int(label): count for label, count in facts["strategies"].items()},
            labels=entry.blob,
            character=outcome["character"] or facts["character"],
            score=facts["score"] if outcome["score"] is None else outcome["score"],
            turns=outcome["turns"],
            death=outcome["death"],
        )

    def _add_outcomes(
        self, xlogfile: File, outcomes: dict[str, GameOutcome], expect_all: bool
    ) -> None:
        for ttyrec, outcome in outcomes.items():
            name = posixpath.join(posixpath.dirname(xlogfile.name), posixpath.basename(ttyrec))
            if name in self._gameids:
                self._outcomes.setdefault(name, outcome)
            elif expect_all:
                self._note(xlogfile, f"names {ttyrec}, which is not among the games beside it")

    def _note(self, file: File, message: str) -> None:
        self.problems.append(Problem(self.root / file.name, message))


def _read_xlogfile(path: Path) -> tuple[Any, bytes]:
    return read_xlogfile(path), b""


def _read_ttyrec(path: Path) -> tuple[Any, bytes]:
    facts = asdict(scan_file(path))
    return facts, facts.pop("labels")
