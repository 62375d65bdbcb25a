"""Destinations of metrics for a run that a Python program has started."""

import logging
import sys
from collections.abc import Callable, Sequence

import numpy as np
from rich.console import Console
from rich.progress import Progress, TextColumn

from elasticrl.reporting.sink import STEPS, PeerStatus, Row, Sink

log = logging.getLogger(__name__)


class Callback(Sink):
    """Stops the run if `function` returns True or raises. The error waits until it has saved."""

    def __init__(self, function: Callable[[Row], bool | None], stop: Callable[[], None]) -> None:
        self._function = function
        self._stop = stop
        self._error: Exception | None = None

    def write(self, row: Row) -> None:
        try:
            answer = None if self._error else self._function(dict(row))
            if isinstance(answer, bool | np.bool_) and answer:  # not the count that write() gives
                log.info("The callback has asked to stop.")
                self._stop()
        except Exception as error:
            self._error = error
            self._stop()

    def evaluated(self, row: Row) -> None:
        self.write(row)

    def close(self) -> None:
        if self._error:
            raise self._error


class ProgressBar(Sink):
    is_live = True

    def __init__(self, total_steps: int) -> None:
        # As a terminal's, since a notebook's own widgets need a package that it may lack.
        console = Console(stderr=True, force_terminal=True, force_jupyter=False)
        columns = (*Progress.get_default_columns()[1:], TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False)
        self._task = self._bar.add_task("", total=total_steps)
        self._return = ""

    @staticmethod
    def suits_the_screen() -> bool:
        return sys.stderr.isatty() or "ipykernel" in sys.modules

    def write(self, row: Row) -> None:
        if (mean_return := row["global/mean_episode_return"]) is not None:
            self._return = f", return {mean_return:.4g}"
        self._bar.start()
        text = f"{row[STEPS]:,} steps{self._return}"
        self._bar.update(self._task, completed=row[STEPS], description=text, refresh=True)

    def glance(self, row: Row, members: Sequence[PeerStatus]) -> None:
        self.write(row)

    def close(self) -> None:
        self._bar.stop()
