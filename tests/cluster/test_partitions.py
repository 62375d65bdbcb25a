"""Real partitions and one-way loss, between peers in network namespaces."""

import pytest

from tests.cluster.network import Network
from tests.cluster.rig import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def network(rig):
    network = Network()
    try:
        network.start(["broker", *"abcd"])
    except OSError as error:
        network.close()
        pytest.skip(f"needs network namespaces (root), iproute2 and nftables: {error}")
    rig.config["peer_timeout"] = 1.5
    rig.start_broker("0.0.0.0:4431", namespace=network.hosts["broker"].path)
    rig.address = f"{network.ips['broker']}:4431"
    yield network
    network.close()


def start(rig, network, names):
    peers = []
    for name in names:
        peers.append(rig.peer(name, namespace=network.hosts[name].path))
        rig.together(*peers)
    return peers


@pytest.mark.parametrize("far_side", ["cd", ["c", "d", "broker"]], ids=["sees", "lacks"])
def test_a_split_in_two_heals_to_one_lineage_and_one_leader(rig, network, far_side):
    a, b, c, d = start(rig, network, "abcd")
    network.split("ab", far_side)
    rig.together(a, b)
    rig.together(c, d)
    assert a.events("update")[-1]["lineage"] not in {e["lineage"] for e in c.events("update")}
    steps = max(peer.events("update")[-1]["steps"] for peer in (a, c))
    network.heal()
    assert rig.together(a, b, c, d).events("update")[-1]["steps"] > steps


def test_a_leader_that_is_cut_off_comes_back_as_a_follower(rig, network):
    a, b, c = start(rig, network, "abc")
    network.split("a", ["b", "c", "broker"])
    leader = rig.together(b, c)
    rig.together(a)
    assert f"Dropped a: no answer from {network.ips['a']}:" in leader.log
    network.heal()
    assert rig.together(a, b, c) is leader


def test_one_way_loss_between_two_members_leaves_one_out_and_the_rest_in_peace(rig, network):
    a, b, c = start(rig, network, "abc")
    network.drop("c", "b")
    c.wait_log("Could not join the group")
    rig.together(a, b)
    assert f"{network.ips['b']}:" in c.log
    settled = a.role["time"]
    wait_for(lambda: c.log.count("Could not join the group") >= 3, "more attempts")
    assert a.role["time"] == settled
    network.heal()
    rig.together(a, b, c)


@pytest.mark.parametrize("fault", ["reaches no peer", "cannot be reached"])
def test_a_newcomer_behind_a_firewall_is_told_which_address_failed(rig, network, fault):
    a, b = start(rig, network, "ab")
    settled = a.role["time"]
    if fault == "reaches no peer":
        network.split("c", "ab")
    else:
        network.drop("ab", "c", only="tcp flags & (syn | ack) == syn")
    c = rig.peer("c", namespace=network.hosts["c"].path)
    assert c.wait_exit() == 2
    message = c.log.splitlines()[-1]
    assert f"{network.ips['a' if fault == 'reaches no peer' else 'c']}:" in message
    assert "advertise_host" in message
    assert not c.events("update") and a.role["time"] == settled
    rig.together(a, b)


def test_a_peer_beside_the_broker_advertises_an_address_that_others_reach(rig, network):
    local = rig.peer("local", connect="127.0.0.1:4431", namespace=network.hosts["broker"].path)
    rig.together(local)
    assert rig.together(local, rig.peer("a", namespace=network.hosts["a"].path)) is local


def test_a_peer_that_advertises_loopback_to_another_host_is_told(rig, network):
    (a,) = start(rig, network, "a")
    b = rig.peer("b", {"advertise_host": "127.0.0.1"}, namespace=network.hosts["b"].path)
    assert b.wait_exit() == 2
    assert "cannot connect to b: 127.0.0.1:" in b.log.splitlines()[-1]
    rig.together(a)


def test_training_needs_no_datagrams(rig, network):
    network.drop("ab", "ab", only="meta l4proto udp")
    a, b = start(rig, network, "ab")
    assert rig.together(a, b, updates=30) is a
