"""Checks a ttyrec file record by record, and takes from it what NLE's converter cannot.

The converter trusts its input: it allocates whatever length a record claims, and writes past its
buffers when scores outnumber keys. It is therefore only ever asked for the frames counted here.
"""

import bz2
import re
import struct
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from elasticrl.nethack.dataset.characters import character_welcomed

#: Seconds, microseconds, the payload's length, its channel.
HEADER = struct.Struct("<iiiB")
OUTPUT, KEY, SCORE, STRATEGY = range(4)
#: AutoAscend's routines by training class, which is the stored label plus one.
STRATEGIES = (
    "error",
    "explore",
    "fight",
    "ground_eat",
    "wait_out",
    "emergency",
    "inventory_eat",
    "offer_corpses",
    "init",
    "solve_sokoban",
    "engulfed_fight",
    "follow_guard",
    "cure_disease",
)
#: NLE writes terminal output in pieces of a few kilobytes.
MAX_RECORD_BYTES = 1 << 20

_NO_CLASS = -1
_INT32 = struct.Struct("<i")
_PAYLOAD_BYTES = (None, 1, 4, 4)
_OPENING_BYTES = 16384
# The converter's terminal would repeat a character as often as such a count says.
_ABSURD_COUNT = re.compile(rb"\x1b\[[0-9;]*[0-9]{5}")


@dataclass
class Scan:
    """The usable part of a file: everything before its first defect."""

    frames: int = 0
    scored: bool = False
    #: The highest score on any frame. The very last record of a death holds 0.
    score: int = 0
    character: str | None = None
    #: Frames by stored label; empty for a game without labels.
    strategies: dict[int, int] = field(default_factory=dict)
    #: Each frame's training class as an int8, -1 for an unknown label, compressed with zlib.
    labels: bytes = b""
    problems: list[str] = field(default_factory=list)


class _Defect(Exception):
    """Nothing after this point of the file can be used."""


class _Parser:
    """Follows the records of a game. Every frame must have the same parts as the first."""

    def __init__(self) -> None:
        self.scan = Scan()
        self.defect: str | None = None
        self.unparsed = b""
        self._opening = b""
        self._scored: bool | None = None
        self._labelled: bool | None = None
        self._previous = OUTPUT  # The last channel seen other than output.
        self._keys = 0
        self._score = 0
        self._new_labels: list[int] = []
        self._strategies: Counter[int] = Counter()
        self._compressor = zlib.compressobj()

    def feed(self, data: bytes) -> None:
        if self.defect:
            return
        data = self.unparsed + data
        at, end = 0, len(data)
        try:
            while at + HEADER.size <= end:
                _, _, length, channel = HEADER.unpack_from(data, at)
                if channel > STRATEGY:
                    raise _Defect(f"a record has the unknown channel {channel}")
                if not 0 < length <= MAX_RECORD_BYTES or (
                    channel != OUTPUT and length != _PAYLOAD_BYTES[channel]
                ):
                    raise _Defect(f"a record claims an impossible length of {length} bytes")
                start = at + HEADER.size
                if start + length > end:
                    break
                at = start + length
                if channel != OUTPUT:
                    self._take(channel, data, start)
                elif _ABSURD_COUNT.search(data, start, at):
                    raise _Defect("the terminal output has an impossible escape sequence")
                elif len(self._opening) < _OPENING_BYTES:
                    self._opening += data[start:at]
        except _Defect as defect:
            self.defect = str(defect)
        self.unparsed = data[at:]

    def _take(self, channel: int, data: bytes, start: int) -> None:
        previous = self._previous
        if previous == KEY:
            if self._labelled is None:
                self._labelled = channel == STRATEGY
            if self._labelled != (channel == STRATEGY):
                raise _Defect("only some keys have a strategy label")
        if channel == KEY:
            if self._scored is None:
                self._scored = previous == SCORE
            if self._scored != (previous == SCORE):
                raise _Defect("only some keys have a score")
            self._keys += 1
        elif channel == SCORE:
            if previous == SCORE:
                raise _Defect("two scores follow each other with no key between")
            self._score = max(self._score, _INT32.unpack_from(data, start)[0])
        elif previous == KEY:
            self._new_labels.append(_INT32.unpack_from(data, start)[0])
        else:
            raise _Defect("a strategy label has no key before it")
        self._previous = channel

    def commit(self) -> None:
        """Accept what has been fed so far, now that its checksum is known to be right."""
        labels, self._new_labels = self._new_labels, []
        self._strategies.update(labels)
        classes = bytes(label + 1 if _is_known(label) else _NO_CLASS % 256 for label in labels)
        self.scan.labels += self._compressor.compress(classes)
        self.scan.frames = self._strategies.total() if self._labelled else self._keys
        self.scan.scored, self.scan.score = bool(self._scored), self._score

    def finish(self, defect: str | None) -> Scan:
        scan = self.scan
        scan.character = character_welcomed(self._opening)
        scan.strategies = dict(sorted(self._strategies.items()))
        scan.labels = scan.labels + self._compressor.flush() if scan.strategies else b""
        if not scan.frames:
            scan.problems.append(f"{defect or 'no key was recorded'}; the file is left out")
        elif defect:
            scan.problems.append(f"{defect}; the first {scan.frames:,} frames are used")
        if unknown := sum(n for label, n in scan.strategies.items() if not _is_known(label)):
            scan.problems.append(f"{unknown:,} frames have an unknown strategy, which is masked")
        return scan


def _is_known(label: int) -> bool:
    return 0 <= label + 1 < len(STRATEGIES)


def _decompress(file: BinaryIO) -> Iterator[bytes]:
    """The first bzip2 stream, in pieces. An empty piece says that all before it is verified.

    bzip2 hands out a block before it has compared the block's checksum, and does compare it before
    it needs more input. Input comes in small pieces, so that a bad block seldom costs a good one.
    """
    if (magic := file.read(3)) != b"BZh":
        raise _Defect("not bzip2 data" if magic else "empty")
    file.seek(0)
    decompressor = bz2.BZ2Decompressor()
    while not decompressor.eof:
        compressed = file.read(512)
        if not compressed:
            raise _Defect("cut off")
        unverified = False
        while not decompressor.eof:
            try:
                piece = decompressor.decompress(compressed, max_length=1 << 16)
            except OSError:
                raise _Defect("the bzip2 data is damaged") from None
            if not piece:
                break
            compressed, unverified = b"", True
            yield piece
        if unverified:
            yield b""
    if decompressor.unused_data or file.read(1):
        raise _Defect("more data follows the first bzip2 stream, where NLE's converter stops")


def scan_file(path: Path) -> Scan:
    """Read a ttyrec of version 2, 3 or 4. Raises OSError, and nothing else, whatever it holds."""
    parser = _Parser()
    with path.open("rb") as file:
        try:
            for piece in _decompress(file):
                if piece:
                    parser.feed(piece)
                    continue
                parser.commit()
                if parser.defect:
                    return parser.finish(parser.defect)
        except _Defect as defect:
            return parser.finish(str(defect))
    return parser.finish("cut off inside a record" if parser.unparsed else None)
