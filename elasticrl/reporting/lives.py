"""Reads a few columns of a peer's `metrics.jsonl`, quickly and in little memory."""

import contextlib
import math
from array import array
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from elasticrl.errors import UserError
from elasticrl.reporting.sink import STEPS
from elasticrl.run.identity import Identity

#: As a key: where in its file a row begins.
OFFSET = "offset"
_LINE = "line"
_JOINED = ("joined_time", "joined_steps")
#: Lines with these keys tell of an update or an evaluation, and are no log interval.
_MARKS = ("lineage", "evaluation")
#: Seven digits are plenty for these, which every figure reads.
_COARSE = ("num_peers", "global/SPS")
_BYTES_AT_ONCE = 1 << 20


class Moment(NamedTuple):
    time: float
    steps: float


class View(NamedTuple):
    """Which rows are a run's: those that led to its checkpoint, and perhaps those since."""

    run: Identity
    #: When it was saved, if later rows count too.
    goes_on_from: float | None

    def shows(
        self, run_ids: Sequence[Any], lines: Sequence[Any], steps: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        marks = list(zip(run_ids, lines, strict=True))
        known = {mark: self._end_of(*mark) for mark in set(marks)}
        ends = np.fromiter(map(known.__getitem__, marks), float, len(marks))
        is_later = False if self.goes_on_from is None else times > self.goes_on_from
        return (steps <= ends) | (np.isnan(ends) & is_later & (steps > self.run.steps))

    def _end_of(self, run_id: Any, line: Any) -> float:
        """NaN for a line that the checkpoint has not heard of."""
        if run_id and run_id != self.run.run_id:
            return -1
        if (line or "") == self.run.line and self.goes_on_from is not None:
            return math.inf
        return self.run.ends.get(line or "", math.nan)


class Life:
    """The rows of one peer, from a start to its exit or death. NaN stands for no value."""

    def __init__(self, file: Path, start: Moment) -> None:
        self.file = file
        self.start = start
        self._columns: dict[str, array] = {}
        self._size = 0
        #: Its rows name their lines, and only those of the run's were read.
        self.is_placed = False

    def __contains__(self, key: str) -> bool:
        return key in self._columns

    def __getitem__(self, key: str) -> np.ndarray:
        return np.asarray(self._columns[key]) if key in self else np.full(self._size, np.nan)

    def moment(self, index: int) -> Moment:
        return Moment(self._columns["time"][index], self._columns[STEPS][index])

    def extend(self, columns: dict[str, np.ndarray]) -> None:
        """A column takes no room until it has a value."""
        for key, values in columns.items():
            if key not in self and not np.isnan(values).all():
                self._columns[key] = array("f" if key in _COARSE else "d", [math.nan]) * self._size
            if (column := self._columns.get(key)) is not None:
                column.frombytes(values.astype(column.typecode, copy=False).tobytes())
        self._size += len(columns[STEPS])


def read_lives(file: Path, keys: Sequence[str], view: View | None = None) -> list[Life]:
    """A peer that is restarted under its old name goes on in its old file."""
    lives: list[Life] = []
    kept = list(dict.fromkeys(["time", STEPS, *keys]))
    last_steps, last_joined = math.inf, 0.0
    for chunk in _chunks(file, kept, view):
        steps, joined = chunk[STEPS], np.nan_to_num(chunk["joined_time"])
        begins = (np.diff(steps, prepend=last_steps) < 0) | (
            np.diff(joined, prepend=last_joined) != 0
        )
        last_steps, last_joined = steps[-1], joined[-1]
        for first, end in pairwise(sorted({0, *np.flatnonzero(begins), len(steps)})):
            if begins[first]:
                start = [float(chunk[key][first]) for key in (*_JOINED, "time", STEPS)]
                moment = Moment(*start[2:] if math.isnan(sum(start)) else start[:2])
                lives.append(Life(file, moment))
            lives[-1].is_placed = bool(chunk[_LINE][first])
            lives[-1].extend({key: chunk[key][first:end] for key in kept})
    return lives


def _chunks(file: Path, keys: Sequence[str], view: View | None) -> Iterator[dict[str, np.ndarray]]:
    """Only the fields that are asked for become Python objects, which is where the time goes."""
    names = [
        key for key in dict.fromkeys([*_MARKS, *keys, *_JOINED, "run_id", _LINE]) if key != OFFSET
    ]
    renamed = {f"field{index}": key for index, key in enumerate(names)}
    fields = [(field, Any, None) for field in renamed]
    decoder = msgspec.json.Decoder(msgspec.defstruct("Line", fields, rename=renamed, gc=False))
    try:
        with file.open("rb") as stream:
            while data := stream.read(_BYTES_AT_ONCE) + stream.readline():
                lines, offsets = _decoded(decoder, data, OFFSET in keys)
                if not lines:
                    continue
                by_field = zip(*map(msgspec.structs.astuple, lines), strict=True)
                values = dict(zip(names, by_field, strict=True))
                marks = zip(*(values[mark] for mark in _MARKS), strict=True)
                is_interval = np.array([each == (None, None) for each in marks])
                runs, own_lines = values.pop("run_id"), values.pop(_LINE)
                columns = {key: _numbers(each) for key, each in values.items()}
                columns[_LINE] = np.array(own_lines, bool) & bool(view)
                if view:
                    is_interval &= view.shows(runs, own_lines, columns[STEPS], columns["time"])
                if OFFSET in keys:
                    columns[OFFSET] = np.array(offsets, float) + stream.tell() - len(data)
                if (kept := is_interval & ~np.isnan(columns["time"] + columns[STEPS])).any():
                    yield {key: column[kept] for key, column in columns.items()}
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error


def _decoded(decoder: msgspec.json.Decoder, data: bytes, with_offsets: bool) -> tuple[list, list]:
    """The lines that are whole, and where they begin. All at once, unless one is torn."""
    if not with_offsets:
        with contextlib.suppress(ValueError):
            return decoder.decode_lines(data), []
    lines, offsets, offset = [], [], 0
    for line in data.split(b"\n"):
        with contextlib.suppress(ValueError):
            lines.append(decoder.decode(line))
            offsets.append(offset)
        offset += len(line) + 1
    return lines, offsets


def _numbers(values: tuple[Any, ...]) -> np.ndarray:
    if values[0] is None and values.count(None) == len(values):
        return np.full(len(values), np.nan)
    try:
        return np.frombuffer(array("d", values))
    except TypeError:
        return np.array(
            [each if isinstance(each, int | float) else np.nan for each in values], float
        )
