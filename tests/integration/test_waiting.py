"""What may happen to a starting peer while it waits for its broker."""

import shutil

import pytest

from tests.integration.lab import free_address


def test_a_signal_ends_the_wait(lab):
    peer = lab.peer("early", f"connect={free_address()}", "connect_timeout=3600")
    peer.until_said("trains")
    assert "Left on SIGTERM" in peer.stop()


@pytest.mark.slow
def test_what_others_saved_meanwhile_is_not_trained_again(lab, solo):
    solo.train("total_steps=320")
    address = free_address()
    peer = lab.peer("early", f"connect={address}", "connect_timeout=3600", "total_steps=960")
    peer.until_said("at 320 steps")
    # Elsewhere, since the folder takes no run that the waiting peer cannot meet.
    elsewhere = shutil.copytree(lab.savedir, lab.folder / "copy", ignore=lambda *_: [".live"])
    solo.train("total_steps=640", f"savedir={elsewhere}")
    (elsewhere / "checkpoint.tar").replace(lab.checkpoint)
    lab.broker(address)
    peer.wait()
    assert peer.rows()[-1]["joined_steps"] == 640
