"""Many peers, and many changes."""

import pytest

from tests.cluster.rig import wait_for

pytestmark = pytest.mark.slow


def test_sixteen_peers(rig):
    peers = [rig.peer(f"peer{number}", pace=0.3) for number in range(16)]
    leader = rig.together(*peers)
    names = {peer.name for peer in peers}
    wait_for(
        lambda: {name for e in leader.events("update") for name in e["contributors"]} == names,
        "all to contribute",
    )
    leader.kill()
    peers.remove(leader)
    for peer in peers[:3]:
        peer.leave()
    rig.together(*peers[3:])


@pytest.mark.timeout(600)
def test_five_hundred_changes_of_membership_leak_nothing(rig):
    rig.config["peer_timeout"] = 10.0  # An epoch that was walked away from may linger so long.
    a, b = rig.group("ab", pace=0.2)

    def changes():
        return sum(a.log.count(text) for text in ("joined the", "left the", "Dropped guest"))

    def churn(visits):
        guests = [rig.peer(f"guest{number}", visits=visits) for number in range(5)]
        wait_for(lambda: all(guest.status is not None for guest in guests), "the visits", 500)
        assert [guest.status for guest in guests] == [0] * 5
        assert rig.together(a, b) is a

    def at_rest(peer):
        wait_for(lambda: peer.resources()["keys"] <= 5, "old keys to be deleted")
        return peer.resources()

    churn(visits=6)
    before, counted = [at_rest(a), at_rest(b)], changes()
    churn(visits=51)
    assert changes() - counted >= 500
    for peer, then in zip((a, b), before, strict=True):

        def is_flat(peer=peer, then=then):
            now = at_rest(peer)
            return all(now[key] <= then[key] for key in ("descriptors", "threads"))

        wait_for(is_flat, "descriptors and threads to be as before")
        assert at_rest(peer)["memory"] < then["memory"] + (10 << 20)
