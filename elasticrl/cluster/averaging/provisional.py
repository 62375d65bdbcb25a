"""Whether a run holds real work, which no other run may then take the place of."""

import math
import time


class Provisional:
    """A peer's own view. A run is established once any of its peers says so."""

    def __init__(self, seconds: float = 0.0) -> None:
        self._seconds = seconds
        self._until = math.inf if seconds else -math.inf

    def holds_for(self, run_id: str) -> bool:
        """The clock starts when the run first has an id."""
        if run_id:
            self._until = min(self._until, time.monotonic() + self._seconds)
        return time.monotonic() < self._until

    def end(self) -> None:
        self._until = -math.inf
