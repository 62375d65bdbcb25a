"""Peers come, go, die and freeze. `rig` also checks the invariants after each test."""

import signal

import pytest

from tests.cluster.rig import wait_for


def assert_unbroken(peer):
    versions = [event["version"] for event in peer.events("update")]
    assert versions == list(range(versions[0], versions[-1] + 1))


def test_joins_and_leaves_lose_no_update(rig):
    a, b = rig.group("ab")
    c = rig.peer("c")
    assert rig.together(a, b, c) is a
    assert c.resources()["info"] == {peer.name: {"pid": peer.pid} for peer in (a, b, c)}
    assert not b.leave()["saves"]
    assert rig.together(a, c) is a
    assert not a.leave()["saves"]
    assert rig.together(c) is c
    assert c.leave()["saves"]
    for peer in (a, b, c):
        assert_unbroken(peer)
        assert "Dropped a: " not in peer.log and "Dropped b: " not in peer.log
    for line in ("c joined the group", "b left the group"):
        assert line in a.log
    assert "c is the leader" in c.log


@pytest.mark.parametrize("victim", ["leader", "follower"])
@pytest.mark.parametrize("doing", ["training", "nothing", "a long checkpoint"])
def test_the_rest_go_on_after_a_kill(rig, victim, doing):
    a, b, c = rig.group("abc")
    dead, *alive = (a, b, c) if victim == "leader" else (c, a, b)
    if doing == "nothing":
        for peer in (a, b, c):
            peer.command("set_pace", None)
            peer.resources()
    elif doing == "a long checkpoint":
        dead.command("hang", 600)
        dead.wait_event("hanging")
    dead.kill()
    for peer in alive:
        peer.wait_log(f"Dropped {dead.name}: it is gone")
        peer.command("set_pace", 0.02)
    leader = rig.together(*alive)
    assert victim == "leader" or leader is a


@pytest.mark.parametrize("victim", ["leader", "follower"])
def test_a_frozen_peer_is_dropped_and_rejoins_without_leading(rig, victim):
    rig.config["peer_timeout"] = 1.5
    a, b, c = rig.group("abc")
    frozen, *alive = (a, b, c) if victim == "leader" else (c, a, b)
    frozen.freeze()
    leader = rig.together(*alive)
    assert f"Dropped {frozen.name}: no answer" in leader.log
    version, fetches = leader.version, len(frozen.events("state"))
    frozen.thaw()
    assert rig.together(a, b, c) is leader
    assert frozen.events("state")[fetches]["version"] >= version


def test_a_slow_peer_is_named_and_not_waited_for(rig):
    a, b, c = rig.group("abc")
    c.command("set_pace", 0.4)
    a.wait_log("c is slow")
    a.wait_log("Dropped a gradient of c: it was too old")
    assert sorted(a.role["members"]) == ["a", "b", "c"]
    wait_for(lambda: any(event["dropped"][0] for event in a.events("update")), "it to be counted")
    rig.together(a, b, c)
    assert_unbroken(c)


def test_a_pause_longer_than_the_peer_timeout_evicts_no_one(rig):
    rig.config["peer_timeout"] = 2.0
    a, b = rig.group("ab")
    a.command("hang", 3.0)
    began = a.wait_event("hanging")["time"]
    assert rig.together(a, b) is a
    assert any(began < event["time"] < began + 3.0 for event in b.events("update"))
    assert b.role["time"] < began


def test_a_hung_leader_is_replaced_and_comes_back(rig):
    rig.config["stall_timeout"] = 1.0
    a, b = rig.group("ab")
    a.command("hang", 3.0)
    a.wait_log("stall_timeout")
    b.wait_log("b is the leader")
    assert rig.together(a, b) is b
    assert "a left the group" in b.log


def test_a_peer_that_falls_far_behind_holds_bounded_memory_and_fetches_again(rig):
    a, b = rig.group("ab", size=4 << 20, pace=0.0)  # Its inbox holds 16 such updates.
    b.command("hang_until_told")
    b.wait_log("fallen too far behind")
    b.command("set_pace", 0.0)
    assert rig.together(a, b) is a
    assert len(b.events("state")) >= 2


@pytest.mark.parametrize("broker", ["up", "down"])
def test_when_all_are_signalled_somebody_saves_the_last_version(rig, broker):
    peers = rig.group("abcd", pace=0.002)
    if broker == "down":
        rig.broker.kill()
    for peer in peers:
        peer.signal(signal.SIGTERM)
    assert [peer.wait_exit() for peer in peers] == [0] * 4
    saved = [peer.events("left")[0] for peer in peers]
    assert max(e["version"] for e in saved if e["saves"]) == max(peer.version for peer in peers)


def test_a_leaver_does_not_wait_for_a_frozen_peer_and_saves(rig):
    a, b = rig.group("ab")
    b.freeze()
    assert a.leave()["saves"]


def test_a_leaver_hands_over_to_a_newcomer_or_saves(rig):
    (a,) = rig.group("a")
    b = rig.peer("b")
    wait_for(lambda: len(a.role["members"]) == 2, "b to be let in")
    left = a.leave()
    rig.together(b)
    assert left["saves"] or b.events("state")[0]["run_id"] == left["run_id"]


@pytest.mark.parametrize("updates_left", [1, 6])
def test_a_newcomer_that_meets_a_finishing_group_does_not_hang(rig, updates_left):
    a, b = rig.group("ab", last_version=60)
    wait_for(lambda: a.version >= 60 - updates_left, "the end to come near")
    c = rig.peer("c", last_version=60, pace=0.001)
    assert [peer.wait_exit() for peer in (a, b, c)] == [0] * 3


def test_a_nan_gradient_is_dropped_counted_and_named(rig):
    a, b = rig.group("ab")
    b.command("poison")
    for peer in (a, b):
        peer.wait_log("Dropped a gradient of b: it was not finite")
    rig.together(a, b, updates=10)
    assert [sum(e["dropped"][1] for e in peer.events("update")) for peer in (a, b)] == [1, 1]


@pytest.mark.parametrize(
    ("names", "victim", "value"),
    [("ab", 1, 7.0), ("abc", 0, 7.0), ("ab", 0, float("nan"))],
    ids=["the leader wins a tie", "the majority beats the leader", "non-finite loses"],
)
def test_corrupt_weights_are_found_and_repaired(rig, names, victim, value):
    peers = rig.group(names)
    fetches = [len(peer.events("state")) for peer in peers]
    peers[victim].trusted = False
    peers[victim].command("corrupt", value)
    for peer in peers:
        peer.wait_log(f"The weights of {names[victim]} differ")
    assert rig.together(*peers) is peers[0]
    fetches[victim] += 1
    assert [len(peer.events("state")) for peer in peers] == fetches


def test_a_peer_with_other_arithmetic_takes_the_leaders_state_at_intervals(rig):
    rig.config["resync_interval"] = 10
    (a,) = rig.group("a")
    b = rig.peer("b", rate=0.011)
    b.trusted = False
    b.wait_event("state", 4)
    leaders = {event["lineage"]: event["checksum"] for event in a.events("update")}
    states = b.events("state")[:4]
    assert all(leaders[event["lineage"]] == event["checksum"] for event in states)
    assert states[3]["version"] - states[0]["version"] >= 30
    assert any("b" in event["contributors"] for event in a.events("update"))
    assert "differ" not in a.log and b.log.count("arithmetic differs") == 1


def test_an_exact_batch_has_its_size_whatever_the_number_of_peers(rig):
    rig.config |= {"virtual_batch_size": 4, "virtual_batch_exact": True}
    peers = rig.group("a", batch_size=2) + [rig.peer(name, batch_size=2) for name in "bcd"]
    a = rig.together(*peers)
    a.wait_log("an exact virtual batch takes only 2 gradients")
    wait_for(
        lambda: {name for e in a.events("update") for name in e["contributors"]} == set("abcd"),
        "all to contribute",
    )
    assert {event["samples"] for event in a.events("update")} == {4}


def test_equal_peers_make_one_update_of_all_their_batches(rig):
    peers = rig.group("abc", pace=0.15)
    rig.together(*peers, updates=7)
    assert sorted(event["samples"] for event in peers[0].events("update")[-7:])[3] == 3


def test_min_peers_holds_training(rig):
    rig.config["min_peers"] = 3
    a, b = rig.peer("a"), rig.peer("b")
    wait_for(lambda: a.events("state") or b.events("state"), "two peers to meet")
    assert "Training waits" in a.log + b.log
    assert a.version == b.version == 0
    rig.together(a, b, rig.peer("c"))


@pytest.mark.slow
def test_a_frozen_former_member_costs_nothing_more_with_each_join(rig):
    a, b = rig.group("ab", config={"peer_timeout": 2.0})
    b.freeze()
    rig.together(a)

    def after_visits(names):
        for name in names:
            guest = rig.peer(name)
            rig.together(a, guest)
            guest.leave()
            rig.together(a)
        return a.resources()["threads"]

    before = after_visits("cd")
    after_visits("efghij")
    wait_for(lambda: a.resources()["threads"] <= before + 2, "the threads to end")
