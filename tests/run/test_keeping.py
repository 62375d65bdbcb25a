"""Whatever ends a peer, what it has trained is somewhere."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from elasticrl.run.folder import read_checkpoint
from tests.run.oracle import saved_in
from tests.run.toys import HERE, RESTLESS


def weights(savedir):
    return read_checkpoint(savedir)["learner_state"]["model"]


@pytest.mark.parametrize(
    "fault",
    [f"addons=[{HERE}:RareBug]", f"optimizer={HERE}:HalfHearted", f"algorithm={HERE}:Afterthought"],
)
def test_an_exception_in_anyones_code_leaves_the_last_whole_state(solo, fault):
    with pytest.raises(Exception, match="a rare bug"):
        solo.train(fault)
    assert saved_in(solo.checkpoint).version == 19
    solo.train(fault, "savedir=sound", f"total_steps={32 * 19}")
    torch.testing.assert_close(weights(solo.savedir), weights("sound"), rtol=0, atol=0)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
def test_a_disk_that_is_really_full(lab, small_disk):
    savedir, settings = small_disk / "run", (RESTLESS, "log_interval=0.1")
    peer = lab.peer("peer", *settings, "total_steps=1e9", savedir=savedir)
    peer.until(lambda: saved_in(savedir / "checkpoint.tar"), "a first save")
    peer.until_row(lambda row: row["model_version"] > 5, "more updates")
    with contextlib.suppress(OSError):
        (small_disk / "filler").write_bytes(bytes(4 << 20))
    peer.popen.terminate()
    refuge = Path(re.search(r"steps are in (\S+), where", peer.wait(status=2))[1])
    rescued = saved_in(refuge)
    assert rescued.version > 5
    assert str(refuge) in lab.peer("peer", *settings, savedir=savedir).wait(status=2)

    (small_disk / "filler").unlink()
    lab.peer("peer", *settings, f"total_steps={rescued.steps}", savedir=savedir).wait()
    assert saved_in(savedir / "checkpoint.tar") == rescued and not refuge.exists()


@pytest.fixture
def rescued(train, monkeypatch):
    """A run with 64 steps in its folder, and 640 in this file."""

    def fsync(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(Path.cwd() / "run")):
            raise OSError(28, "No space left on device")

    train("run", 32)
    shutil.copy("run/checkpoint.tar", "early.tar")
    train("run", 64)
    with monkeypatch.context() as full:
        full.setattr(os, "fsync", fsync)
        said = train("run", 640, status=2)
    assert saved_in("run/checkpoint.tar").steps == 64
    return Path(re.search(r"All 640 steps are in (\S+), where", said)[1])


def test_the_same_command_finds_what_was_rescued(train, rescued):
    last = saved_in(rescued)
    assert "already finished" in train("run", 640)
    assert saved_in("run/checkpoint.tar") == last and not rescued.exists()


def test_it_follows_a_folder_that_was_moved_to_a_larger_disk(train, rescued):
    shutil.move("run", "roomy")
    assert "at 640 steps" in train("roomy", 672)
    assert not rescued.exists()


def test_it_does_not_undo_a_rollback(train, rescued):
    shutil.copy("early.tar", "run/checkpoint.tar")
    assert str(rescued) in train("run", 96)
    assert saved_in("run/checkpoint.tar").steps == 96 and rescued.exists()


@pytest.mark.slow
def test_at_the_end_every_disk_has_it(lab):
    for attempt in range(3):
        settings = (f"connect={lab.hosted_broker()}", "min_peers=3", "total_steps=3000")
        disks = [lab.folder / f"{attempt}-{number}" for number in range(3)]
        for peer in [lab.peer(disk.name, *settings, savedir=disk) for disk in disks]:
            assert "Finished" in peer.wait()
        (last,) = {saved_in(disk / "checkpoint.tar") for disk in disks}
        assert last.steps >= 3000
