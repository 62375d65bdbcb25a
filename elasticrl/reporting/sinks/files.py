"""The record of a run: `metrics.jsonl` and `logs.tsv`."""

import json
import logging
import math
from pathlib import Path

from elasticrl.reporting.sink import Row, Sink
from elasticrl.stats import STANDARD

log = logging.getLogger(__name__)


class LineFile:
    """Appends whole lines. A full disk costs lines and earns one warning, but stops nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._failing = False
        # A peer of the same name may have been killed in the middle of a line.
        self._maybe_torn = path.exists()

    def append(self, line: str) -> bool:
        """Returns whether it did."""
        try:
            if not self.path.parent.exists():  # it was deleted
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                if self._maybe_torn and file.tell():
                    file.seek(-1, 2)
                    file.write(b"" if file.read(1) == b"\n" else b"\n")
                file.write(f"{line}\n".encode(errors="backslashreplace"))
            self._failing = self._maybe_torn = False
        except OSError as error:
            was_failing, self._failing, self._maybe_torn = self._failing, True, True
            if not was_failing:
                log.warning("Cannot write %s: %s. Lines are lost.", self.path, error.strerror)
        return not self._failing


class MetricsFile(Sink):
    def __init__(self, folder: Path) -> None:
        self._file = LineFile(folder / "metrics.jsonl")

    def write(self, row: Row) -> None:
        # JSON has no NaN or infinity.
        broken = (key for key, x in row.items() if isinstance(x, float) and not math.isfinite(x))
        self._file.append(json.dumps(row | dict.fromkeys(broken)))

    def audit(self, row: Row) -> None:
        self.write(row)

    def evaluated(self, row: Row) -> None:
        self.write(row)


class TsvFile(Sink):
    """The columns that hihack writes, for the scripts that read them."""

    COLUMNS = tuple(f"local/{name}" for name in STANDARD)

    def __init__(self, folder: Path) -> None:
        self._file = LineFile(folder / "logs.tsv")
        if not self._file.path.exists():
            self._file.append("\t".join(self.COLUMNS))

    def write(self, row: Row) -> None:
        values = (row[column] for column in self.COLUMNS)
        self._file.append("\t".join("" if value is None else str(value) for value in values))
