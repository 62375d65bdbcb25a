"""Writes frames to a GIF or an MP4 as they come, so that a long episode needs no more memory."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from elasticrl.errors import RunError, UserError, import_extra

FORMATS = ("gif", "mp4")
# Viewers slow down a GIF that asks for less.
_SHORTEST_GIF_CENTISECONDS = 2


class Video:
    """Frames are uint8 `[height, width, 3]`, all of one size."""

    def __init__(self, encoder: "_Gif | _Mp4") -> None:
        self._encoder = encoder
        self._shape: tuple[int, ...] | None = None
        self.frames = 0

    def add(self, frame: np.ndarray) -> None:
        self._shape = self._shape or frame.shape
        if frame.shape != self._shape:
            raise UserError(
                f"The environment drew a frame of {list(frame.shape)} after one of "
                f"{list(self._shape)}. A video needs one size."
            )
        self._encoder.add(frame)
        self.frames += 1


def check_video_path(path: Path) -> str:
    """Its format, if that can be written here."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise UserError(f"A video's name must end in .gif or .mp4, and {path} does not.")
    if os.path.isdir(path):
        raise UserError(f"{path} is a folder. Give the video a file's name.")
    import_extra("PIL" if kind == "gif" else "imageio_ffmpeg", "video")
    return kind


@contextlib.contextmanager
def open_video(path: Path, fps: float) -> Iterator[Video]:
    """`path` appears, or is replaced, only if the block ends well."""
    kind = check_video_path(path)
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            folder = stack.enter_context(tempfile.TemporaryDirectory("", ".video-", path.parent))
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}.") from error
        draft = Path(folder, f"draft.{kind}").absolute()
        encoder: _Gif | _Mp4
        if kind == "gif":
            encoder = _Gif(stack.enter_context(draft.open("wb", buffering=0)), fps)
        else:
            encoder = stack.enter_context(contextlib.closing(_Mp4(draft, fps)))
        yield Video(encoder)
        encoder.finish()
        draft.replace(path)


class _Gif:
    """Each picture holds only the rectangle that changed. Pillow's own `save` keeps every frame."""

    def __init__(self, file: BinaryIO, fps: float) -> None:
        self._file, self._fps = file, fps
        self._frames = self._centiseconds_written = 0
        self._shown: np.ndarray | None = None
        self._skipped: np.ndarray | None = None

    def add(self, frame: np.ndarray) -> None:
        self._frames += 1
        owed = round(100 * self._frames / self._fps) - self._centiseconds_written
        if owed < _SHORTEST_GIF_CENTISECONDS:
            self._skipped = frame.copy()
        else:
            self._show(frame, owed)

    def finish(self) -> None:
        if self._skipped is not None:
            self._show(self._skipped, _SHORTEST_GIF_CENTISECONDS)
        self._write([b";"])

    def _show(self, frame: np.ndarray, centiseconds: int) -> None:
        from PIL import GifImagePlugin, Image

        rows, columns = _changed(self._shown, frame)
        picture = Image.fromarray(frame[rows, columns]).quantize(256, Image.Quantize.MAXCOVERAGE)
        if self._shown is None:
            self._write(GifImagePlugin.getheader(picture.copy(), info={"loop": 0})[0])
        options = {"duration": 10 * centiseconds, "disposal": 1, "include_color_table": True}
        self._write(GifImagePlugin.getdata(picture, (columns.start, rows.start), **options))
        self._shown, self._skipped = frame.copy(), None
        self._centiseconds_written += centiseconds

    def _write(self, parts: list[bytes]) -> None:
        data = memoryview(b"".join(parts))
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise RunError(f"Cannot write the video: {error.strerror}.") from error


def _changed(before: np.ndarray | None, frame: np.ndarray) -> tuple[slice, slice]:
    """The rows and columns that hold every change, and at least one pixel."""
    height, width, _ = frame.shape
    if before is None:
        return slice(0, height), slice(0, width)
    differs = (before != frame).reshape(height, -1)
    rows, columns = np.flatnonzero(differs.any(1)), np.flatnonzero(differs.any(0)) // 3
    if not len(rows):
        return slice(0, 1), slice(0, 1)
    return slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)


class _Mp4:
    """H.264 in the pixel format that browsers play, which needs even sides."""

    def __init__(self, path: Path, fps: float) -> None:
        self._path, self._fps = path, fps
        self._log = path.with_suffix(".log")
        self._ffmpeg: subprocess.Popen[bytes] | None = None

    def add(self, frame: np.ndarray) -> None:
        self._ffmpeg = self._ffmpeg or self._start(*frame.shape[:2])
        assert self._ffmpeg.stdin
        try:
            self._ffmpeg.stdin.write(frame.tobytes())
        except BrokenPipeError as error:
            raise self._failure() from error

    def finish(self) -> None:
        assert self._ffmpeg
        self._ffmpeg.communicate()
        if self._ffmpeg.returncode:
            raise self._failure()

    def close(self) -> None:
        if self._ffmpeg and self._ffmpeg.returncode is None:
            self._ffmpeg.kill()
            self._ffmpeg.communicate()

    def _start(self, height: int, width: int) -> subprocess.Popen[bytes]:
        source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -framerate {self._fps:g} -i -"
        target = (
            "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset veryfast -crf 20 "
            "-pix_fmt yuv420p -movflags +faststart"
        )
        arguments = [*f"-loglevel error {source} {target}".split(), f"file:{self._path}"]
        try:
            ffmpeg = import_extra("imageio_ffmpeg", "video").get_ffmpeg_exe()
            with self._log.open("wb") as log:
                return subprocess.Popen([ffmpeg, *arguments], stdin=subprocess.PIPE, stderr=log)
        except (OSError, RuntimeError) as error:
            raise UserError(f"Cannot start ffmpeg ({error}). Write a .gif instead.") from error

    def _failure(self) -> RunError:
        said = " ".join(self._log.read_text(errors="replace").split())[-300:]
        return RunError(f"ffmpeg could not write the video: {said or 'it gave no reason'}.")
