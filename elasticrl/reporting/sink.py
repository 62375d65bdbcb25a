"""What a destination of metrics provides."""

from abc import ABC, abstractmethod
from typing import Any

#: A line of `metrics.jsonl`.
Row = dict[str, Any]


class Sink(ABC):
    """Called on the training thread, so it must neither block for long nor raise."""

    #: Whether it wants `glance` called.
    is_live = False

    @abstractmethod
    def write(self, row: Row) -> None:
        """The row of a log interval."""

    def glance(self, row: Row) -> None:  # noqa: B027
        """The row of the interval so far, twice a second."""

    def audit(self, row: Row) -> None:  # noqa: B027
        """The row of one update."""

    def close(self) -> None:  # noqa: B027
        """Called after the last row and the last checkpoint."""
