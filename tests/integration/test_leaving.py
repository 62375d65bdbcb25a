"""A peer that is told to leave does so, whatever it is waiting for."""

from tests.integration.lab import free_address


def test_a_signal_ends_the_wait_for_an_absent_broker(lab):
    peer = lab.peer("early", f"connect={free_address()}", "connect_timeout=3600")
    peer.until_said("trains")
    assert "Left on SIGTERM" in peer.stop()
