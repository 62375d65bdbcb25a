"""Only joins need the broker."""

import time

import pytest

from elasticrl.cluster import read_directory
from tests.cluster.rig import wait_for


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_training_goes_on_through_departures_and_joins_resume(rig, fault):
    rig.config["peer_timeout"] = 5.0
    a, b, c, d = rig.group("abcd")
    getattr(rig.broker, fault)()
    rig.together(a, b, c, d, updates=15)
    a.kill()
    rig.together(b, c, d)
    b.leave()  # Also shows a clean exit with a thread stuck on the frozen broker.
    leader = rig.together(c, d)
    e = rig.peer("e")
    e.wait_event("role")
    rig.broker.thaw() if fault == "freeze" else rig.start_broker(rig.address, hold_back=True)
    assert rig.together(c, d, e) is leader
    assert e.events("state")[0]["run_id"] == a.events("update")[0]["run_id"]


def test_a_peer_dies_with_the_broker_it_hosts_and_a_frozen_one_still_finds_its_way_back(rig):
    rig.config["peer_timeout"] = 1.5
    a = rig.spawn("a", listen="127.0.0.1:0", config=rig.config)
    rig.address = a.wait_event("listening")["address"]
    b, c = rig.peer("b"), rig.peer("c")
    rig.together(a, b, c)
    a.kill()
    rig.together(b, c)
    c.freeze()
    rig.together(b)
    c.thaw()
    assert rig.together(b, c) is b
    assert "Lost the broker" in b.log


def test_a_peer_tells_a_silent_broker_from_its_own_standstill(rig):
    rig.config["peer_timeout"] = 3.0
    (a,) = rig.group("a")
    a.freeze()
    time.sleep(3.5)  # longer than a listing is trusted
    a.thaw()
    rig.together(a, updates=30)
    assert "Lost the broker" not in a.log
    rig.broker.freeze()
    a.wait_log("Lost the broker")


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_peers_follow_a_broker_that_moves(rig, fault):
    pointer, old = rig.folder / "address", rig.start_broker()
    pointer.write_text(rig.address)
    (a,) = rig.group("a", connect=f"@{pointer}")
    getattr(old, fault)()
    pointer.unlink()
    rig.start_broker()
    pointer.write_text(rig.address)
    wait_for(lambda: read_directory(rig.address, 60)["groups"], "a at the new broker")
    assert rig.together(a, rig.peer("b")) is a


def test_a_new_run_starts_on_an_old_broker(rig):
    old = rig.group("ab")
    for peer in old:
        peer.kill()
    (c,) = rig.group("c", size=5)
    assert c.events("update")[0]["version"] == 1


def test_one_broker_lists_several_groups(rig):
    a, _ = rig.group("ab")
    rig.group("c", group="other", size=5)

    def listing():
        groups = read_directory(rig.address, 60)["groups"]
        return all(p["version"] for peers in groups.values() for p in peers) and groups

    groups = wait_for(listing, "versions in the directory")
    roles = {name: [(p["name"], p["is_leader"]) for p in peers] for name, peers in groups.items()}
    assert roles == {"group": [("a", True), ("b", False)], "other": [("c", True)]}
    assert groups["group"][0]["info"] == {"pid": a.pid}
    assert 0 <= groups["group"][0]["last_heard"] < 60
