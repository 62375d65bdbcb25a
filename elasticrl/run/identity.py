"""Which experiment a state belongs to, and the way by which it came to be."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from elasticrl.cluster.progress import Progress
from elasticrl.errors import DamagedCheckpoint
from elasticrl.run.format import Checkpoint, progress_of


class Line(NamedTuple):
    """The updates of one membership. Each start, join and departure begins a new line."""

    id: str
    #: Trained before its first update.
    steps: int


class Change(NamedTuple):
    """A setting that a resume changed."""

    steps: int
    key: str
    was: Any
    now: Any
    #: It is one of the task's, so that returns from before and after do not compare.
    of_the_task: bool = False

    def __str__(self) -> str:
        return f"{self.key} was {self.was} and is {self.now}"


@dataclasses.dataclass(frozen=True)
class Identity:
    """The same on every peer that holds the state, and saved with it. Its settings are `flags`."""

    progress: Progress = dataclasses.field(default_factory=Progress)
    seed: int | None = None
    #: The actions and each observation that the model reads, in words.
    spaces: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: Oldest first. The one with no id has all that was trained before lines were recorded.
    lines: tuple[Line, ...] = (Line("", 0),)
    changes: tuple[Change, ...] = ()

    @property
    def run_id(self) -> str:
        return self.progress.run_id

    @property
    def steps(self) -> int:
        return self.progress.steps

    @property
    def line(self) -> str:
        return self.lines[-1].id

    @property
    def position(self) -> tuple[int, int]:
        """Later states of a run compare greater."""
        return self.progress.steps, self.progress.version

    @functools.cached_property
    def ends(self) -> dict[str, int]:
        """For each of its lines, the steps at which it left that."""
        ends = [*(line.steps for line in self.lines[1:]), self.steps]
        return {line.id: end for line, end in zip(self.lines, ends, strict=True)}

    def after_update(self, progress: Progress, line: str) -> "Identity":
        lines = self.lines if line == self.line else (*self.lines, Line(line, self.steps))
        return Identity(progress, self.seed, self.spaces, lines, self.changes)

    def changed(self, changes: Iterable[Change]) -> "Identity":
        return dataclasses.replace(self, changes=(*self.changes, *changes))

    def passed(self, run_id: str, line: str, steps: int) -> bool:
        """Whether the state with these marks is this one, or one that it came from."""
        return run_id == self.run_id and steps <= self.ends.get(line, -1)

    def includes(self, other: "Identity") -> bool:
        return self.passed(other.run_id, other.line, other.steps)

    def is_in_line_with(self, other: "Identity") -> bool:
        """One of the two came from the other."""
        return self.includes(other) or other.includes(self)

    def steps_missing_from(self, other: "Identity") -> int:
        """How many of its steps the other has not been trained on."""
        theirs = other.ends if other.run_id == self.run_id else {}
        shared = (min(end, theirs[line]) for line, end in self.ends.items() if line in theirs)
        return self.steps - max(shared, default=0)

    def to_plain(self) -> dict[str, Any]:
        """Without the progress, which is kept beside it."""
        return {
            "seed": None if self.seed is None else str(self.seed),  # it may have any size
            "spaces": dict(self.spaces),
            "lines": [list(line) for line in self.lines],
            "changes": [change._asdict() for change in self.changes],
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any], progress: Progress) -> "Identity":
        return cls(
            progress,
            None if plain["seed"] is None else int(plain["seed"]),
            dict(plain["spaces"]),
            tuple(Line(str(name), int(steps)) for name, steps in plain["lines"]) or cls.lines,
            tuple(Change(**change) for change in plain["changes"]),
        )


def identity_of(checkpoint: Checkpoint) -> Identity:
    progress = progress_of(checkpoint)
    if (plain := checkpoint["learner_state"].get("experiment")) is None:
        return Identity(progress, checkpoint["flags"].get("seed"))
    try:
        return Identity.from_plain(plain, progress)
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(
            f"{checkpoint.get('path')} is damaged: it does not say which experiment it is."
        ) from error
