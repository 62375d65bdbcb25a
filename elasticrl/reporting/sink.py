"""What a destination of metrics provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

#: A line of `metrics.jsonl`.
Row = dict[str, Any]
#: The key of the axis that every curve is drawn on.
STEPS = "global/env_train_steps"
#: The key of a periodic evaluation's score.
EVALUATED = "global/eval_return"
#: The first of these that a run has is its main curve.
HEADLINES = ("mean_episode_return", "eval_return", "action_accuracy", "total_loss")


class PeerStatus(NamedTuple):
    name: str
    is_leader: bool
    #: Steps per second in its last log interval, once it has had one.
    rate: float | None


def reported_rate(info: Mapping[str, Any]) -> float | None:
    """Any program may join a broker and put anything in its info."""
    rate = info.get("rate")
    return rate if isinstance(rate, int | float) else None


class Sink(ABC):
    """Called on the training thread, so it must neither block for long nor raise."""

    #: Whether it wants `glance` called.
    is_live = False

    @abstractmethod
    def write(self, row: Row) -> None:
        """The row of a log interval."""

    def glance(self, row: Row, members: Sequence[PeerStatus]) -> None:  # noqa: B027
        """The row of the interval so far, without its checksum, twice a second."""

    def audit(self, row: Row) -> None:  # noqa: B027
        """The row of one update."""

    def evaluated(self, row: Row) -> None:  # noqa: B027
        """An earlier row again, now with the score of its weights."""

    def close(self) -> None:  # noqa: B027
        """Called after the last row and the last checkpoint."""
