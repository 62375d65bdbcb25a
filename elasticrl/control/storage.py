"""Keeps a replay on disk, as files of consecutive frames in a folder that one peer owns.

The format is in docs/control.md.
"""

import contextlib
import json
import logging
import re
import time
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from elasticrl.algorithms.ring import Layout, Ring, Segment, frame_bytes
from elasticrl.control.claims import Claim
from elasticrl.files import replacing

log = logging.getLogger(__name__)

FORMAT = 1
FOLDER = "replay"
DESCRIPTION = "replay.json"
#: Bounds both the pause for one write and the memory that it takes.
LARGEST_FILE_BYTES = 32 << 20


class SegmentFile(NamedTuple):
    start: int
    stop: int
    path: Path


class ReplayStore:
    def __init__(
        self, replay: Ring, root: Path, sources: list[dict[str, Any]], interval: float
    ) -> None:
        """`sources` are ways to say what the frames show. The first is the one that is written."""
        self._replay = replay
        self._root = root
        self._descriptions = json.loads(
            json.dumps([describe(replay.layout) | {"source": each} for each in sources])
        )
        self._interval = interval
        self._frames_in_a_file = max(1, LARGEST_FILE_BYTES // frame_bytes(replay.layout))
        self._claim: Claim | None = None
        self._saved = 0
        self._last_attempt, self._last_attempt_end = time.monotonic(), 0

    def take_up(self) -> None:
        """Fill the replay from the fullest folder that has no live owner, if there is one."""
        folders = stored_folders(self._root)
        fitting = [each for each in folders if description_of(each) in self._descriptions]
        if len(fitting) < len(folders):
            log.warning(
                "Left alone %d replay(s) in %s, which are of other environments or another format.",
                *(len(folders) - len(fitting), self._root),
            )
        self._claim = Claim.first_free(sorted(fitting, key=frames_in, reverse=True))
        if self._claim is None:
            return
        folder, replay = self._claim.folder, self._replay
        for unfinished in folder.glob("*.tmp"):
            _set_aside(unfinished, "was half written")
        for file in newest_files(folder, replay.capacity):
            if segment := read_segment(file, replay.layout):
                replay.load(segment)
            else:
                _set_aside(file.path, "is damaged")
        self._saved = self._last_attempt_end = replay.end
        if not replay.end:  # numbering starts again, which must not be among older files
            self._release()
            return
        log.info("Took up a replay of %s steps in %s", f"{replay.num_transitions:,}", folder)

    def save_if_due(self) -> None:
        is_full = self._replay.end - self._last_attempt_end >= self._frames_in_a_file
        if is_full or time.monotonic() - self._last_attempt >= self._interval:
            self.save()

    def save(self) -> None:
        """A failure is reported and training goes on: the frames are still in memory."""
        try:
            self._write_new_frames()
        except OSError as error:
            log.error(
                "Cannot save the replay in %s: %s. Training goes on, and it will be tried again.",
                *(self._root, error.strerror or error),
            )
        self._last_attempt, self._last_attempt_end = time.monotonic(), self._replay.end

    def close(self) -> None:
        self.save()
        self._release()

    def _release(self) -> None:
        if self._claim:
            self._claim.release()
        self._claim, self._saved = None, 0

    def _write_new_frames(self) -> None:
        replay = self._replay
        if self._claim and not self._claim.folder.exists():
            log.warning("%s was taken or removed. Saving the replay anew.", self._claim.folder)
            self._release()
        if self._saved == replay.end:
            return
        self._claim = self._claim or Claim.new(self._root)
        folder = self._claim.folder
        if not (folder / DESCRIPTION).exists():
            with replacing(folder / DESCRIPTION) as draft:
                draft.write(json.dumps(self._descriptions[0], indent=1).encode() + b"\n")
        for file in segment_files(folder):
            if file.stop <= replay.end - replay.capacity:
                file.path.unlink(missing_ok=True)
        for start in range(max(self._saved, replay.start), replay.end, self._frames_in_a_file):
            stop = min(start + self._frames_in_a_file, replay.end)
            _write_segment(folder / f"{start:012d}-{stop:012d}.npz", replay.segment(start, stop))
            self._saved = stop


def describe(layout: Layout) -> dict[str, Any]:
    fields = {key: [list(shape), dtype.name] for key, (shape, dtype) in layout.items()}
    return {"format": FORMAT, "fields": fields}


def stored_folders(root: Path) -> list[Path]:
    return sorted(path.parent for path in root.glob(f"*/{DESCRIPTION}"))


def description_of(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(description := json.loads((folder / DESCRIPTION).read_text()), dict):
            return description
    return {}


def segment_files(folder: Path) -> list[SegmentFile]:
    """Oldest first."""
    named = ((re.fullmatch(r"(\d+)-(\d+)", path.stem), path) for path in folder.glob("*.npz"))
    return sorted(SegmentFile(int(name[1]), int(name[2]), path) for name, path in named if name)


def newest_files(folder: Path, frames: int) -> list[SegmentFile]:
    """Those that hold any of the last `frames` frames."""
    files = segment_files(folder)
    return [file for file in files if file.stop > files[-1].stop - frames]


def frames_in(folder: Path) -> int:
    return sum(file.stop - file.start for file in segment_files(folder))


def read_segment(file: SegmentFile, layout: Layout) -> Segment | None:
    """None if the file is not whole. Its zip checksums show that."""
    try:
        with file.path.open("rb") as stream, np.load(stream, allow_pickle=False) as saved:
            frames = {key: saved[f"frames/{key}"] for key in layout}
            segment = Segment(file.start, frames, saved["previous"], saved["terminal"])
    except (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile):
        return None
    count = file.stop - file.start
    fits = all(frames[key].shape == (count, *shape) for key, (shape, _) in layout.items())
    return segment if fits and len(segment.previous) == len(segment.terminal) == count else None


def _write_segment(path: Path, segment: Segment) -> None:
    frames: dict[str, Any] = {f"frames/{key}": array for key, array in segment.frames.items()}
    with replacing(path) as file:
        np.savez(file, previous=segment.previous, terminal=segment.terminal, **frames)


def _set_aside(path: Path, fault: str) -> None:
    with contextlib.suppress(OSError):
        path.rename(path.with_name(f"{path.name}.damaged"))
    log.warning("The replay file %s %s, and was set aside.", path, fault)
