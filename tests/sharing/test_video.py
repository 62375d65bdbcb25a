import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence

from elasticrl.errors import RunError, UserError
from elasticrl.sharing.video import open_video


def moving_square(count):
    frames = np.full((count, 33, 47, 3), (10, 60, 200), np.uint8)
    for index, frame in enumerate(frames):
        frame[index % 20 : index % 20 + 12, index % 30 : index % 30 + 12] = 250, 5 * index % 256, 0
    return frames


def write(path, frames, fps):
    reused = np.empty_like(frames[0])
    with open_video(path, fps) as video:
        for frame in frames:
            reused[:] = frame
            video.add(reused)


def read_gif(path):
    with Image.open(path) as gif:
        shown = [
            (np.array(f.convert("RGB")), f.info["duration"]) for f in ImageSequence.Iterator(gif)
        ]
    return np.stack([frame for frame, _ in shown]), [duration for _, duration in shown]


def test_a_gif_gives_back_every_pixel(tmp_path):
    frames = moving_square(8)[[0, 1, 1, 1, 7, 2]]
    write(tmp_path / "a.GIF", frames, 10)
    shown, durations = read_gif(tmp_path / "a.GIF")
    np.testing.assert_array_equal(shown, frames)
    assert durations == [100] * 6


@pytest.mark.parametrize("fps", [15, 60, 500])
def test_a_gif_keeps_time_at_rates_that_it_cannot_spell(tmp_path, fps):
    frames = moving_square(61)
    write(tmp_path / "a.gif", frames, fps)
    shown, durations = read_gif(tmp_path / "a.gif")
    assert min(durations) >= 20
    assert sum(durations) == pytest.approx(61_000 / fps, abs=25)
    np.testing.assert_array_equal(shown[-1], frames[-1])


def test_an_mp4_takes_odd_sizes_and_odd_names(tmp_path):
    frames, path = moving_square(10), tmp_path / "new: folder" / "-a %d.mp4"
    write(path, frames, 20)
    about, *data = imageio_ffmpeg.read_frames(str(path))
    assert (about["size"], about["fps"], about["codec"]) == ((48, 34), 20, "h264")
    shown = np.frombuffer(b"".join(data), np.uint8).reshape(10, 34, 48, 3)[:, :33, :47]
    assert np.abs(shown.astype(int) - frames).mean() < 15
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_a_video_that_fails_leaves_the_old_one(tmp_path, name):
    (path := tmp_path / name).write_text("old")
    with pytest.raises(UserError, match="one size"), open_video(path, 10) as video:
        video.add(np.zeros((4, 4, 3), np.uint8))
        video.add(np.zeros((6, 4, 3), np.uint8))
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_a_failing_ffmpeg_is_quoted(tmp_path, monkeypatch):
    (ffmpeg := tmp_path / "ffmpeg").write_text("#!/bin/sh\necho no such codec >&2; exit 1\n")
    ffmpeg.chmod(0o755)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(ffmpeg))
    with pytest.raises(RunError, match="no such codec"):
        write(tmp_path / "a.mp4", moving_square(50), 10)
    assert not (tmp_path / "a.mp4").exists()
