"""Brokers and peers as real processes on loopback."""

import json
import os
import signal
import socket
import time

import psutil
import pytest

from elasticrl.run.folder import read_checkpoint
from tests.integration.lab import assert_agreement, free_address, wait_for

ENDLESS = ("env.name=tests.toys:Drowsy-v0", "total_steps=1e9", "log_interval=0.1")


def saved(lab):
    return read_checkpoint(lab.checkpoint)["learner_state"]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_peer_joins_takes_over_from_a_killed_leader_saves_and_resumes(lab):
    settings = (*ENDLESS, f"connect={lab.broker().address}", "audit=true")
    first = lab.peer("first", *settings)
    first.until_training()
    second = lab.peer("second", *settings)
    joined = second.until_training(peers=2)
    row = second.until_row(lambda r: r["model_version"] > joined["model_version"] + 10, "updates")
    assert not row["is_leader"]

    first.send(signal.SIGKILL)
    row = second.until_row(lambda r: r["is_leader"] and r["num_peers"] == 1, "leading alone")
    second.until_row(lambda r: r["model_version"] > row["model_version"] + 5, "more updates")
    second.stop()
    assert_agreement(first, second, at_least=10)
    last = second.rows()[-1]
    assert saved(lab)["model_version"] == last["model_version"]
    assert [link.resolve().name for link in sorted(lab.savedir.glob("leader-*"))] == [
        "first",
        "second",
    ]
    assert (lab.folder / "latest").resolve() == lab.savedir

    third = lab.peer("third", *settings)
    third.until_training()
    update = next(row for row in third.rows() if "lineage" in row)
    assert update["model_version"] == last["model_version"] + 1
    assert update["global/env_train_steps"] == last["global/env_train_steps"] + update["steps"]
    assert update["global/episodes_done"] >= last["global/episodes_done"]


def test_global_statistics_are_the_sum_of_the_peers_own(lab):
    settings = (f"connect={lab.hosted_broker()}", "min_peers=2", "audit=true", "total_steps=3000")
    peers = [lab.peer(name, *settings, "env.name=tests.toys:Drowsy-v0") for name in "ab"]
    for peer in peers:
        assert "Finished" in peer.wait()
    assert_agreement(*peers, at_least=20)
    updates = [row for row in peers[0].rows() if "lineage" in row]
    contributors = [name for row in updates for name in row["contributors"]]
    assert set(contributors) == {"a", "b"}
    last = updates[-1]
    assert last["global/env_train_steps"] == 32 * len(contributors)
    # Every ten steps of each of a peer's four environments make an episode.
    episodes = sum(4 * (8 * contributors.count(name) // 10) for name in "ab")
    assert last["global/episodes_done"] == pytest.approx(episodes, abs=8)
    twin = next(r for r in peers[1].rows() if r.get("lineage") == last["lineage"])
    for name in ("episodes_done", "running_advantages", "mean_square_discounted_running_reward"):
        assert twin[f"global/{name}"] == last[f"global/{name}"]
    assert saved(lab)["global_stats"]["env_train_steps"]["value"] >= 3000


@pytest.mark.slow
def test_a_peer_that_takes_whole_unrolls_shares_a_group_and_leaves_on_a_signal(lab):
    settings = (*ENDLESS, f"connect={lab.hosted_broker()}", "min_peers=2", "audit=true")
    plain = lab.peer("plain", *settings)
    workers = "whole_unrolls=true", "num_actor_cpus=2", "num_actor_batches=2"
    whole = lab.peer("whole", *settings, *workers)
    for name in ("plain", "whole"):
        plain.until_row(lambda row, name=name: name in row.get("contributors", ()), name)
    plain.until_row(lambda row: row["model_version"] > 20, "updates")
    children = psutil.Process(whole.popen.pid).children()
    assert "The same command resumes" in whole.stop()
    assert_agreement(plain, whole, at_least=10)
    assert len(children) >= 2
    assert all(map(is_gone, children))


def test_a_lone_peer_hosts_a_broker_and_refuses_other_settings(lab):
    host = lab.peer("host", *ENDLESS)
    host.until_training()
    connect = next(word for word in host.output.split() if word.startswith("connect="))
    guest = lab.peer("guest", *ENDLESS, connect, savedir=lab.folder / "elsewhere")
    odd = lab.peer("odd", *ENDLESS, connect, "discounting=0.5")
    assert "discounting" in odd.wait(status=2).splitlines()[-1]
    guest.until_training(peers=2)
    assert f"checkpoints go to {lab.savedir}" in guest.output


def test_peers_whose_arithmetic_differs_share_a_group(lab):
    if "avx2" not in open("/proc/cpuinfo").read():  # noqa: SIM115
        pytest.skip("needs a CPU with AVX2, to differ from torch's portable code")
    settings = (*ENDLESS, f"connect={lab.hosted_broker()}", "audit=true", "min_peers=2")
    settings += ("resync_interval=10",)
    peers = [
        lab.peer(capability, *settings, env={"ATEN_CPU_CAPABILITY": capability})
        for capability in ("avx2", "default")
    ]
    for peer in peers:
        peer.until_row(lambda row: row["model_version"] > 100 and row["num_peers"] == 2, "updates")
    ours, theirs = ({r["model_version"]: r["checksum"] for r in peer.rows()} for peer in peers)
    assert any(ours[version] != theirs[version] for version in ours.keys() & theirs.keys())
    output = peers[0].output + peers[1].output
    assert "arithmetic differs" in output
    assert "differ from the group" not in output


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT"])
def test_a_signal_to_the_whole_process_group_saves_and_leaves(lab, name):
    peer = lab.peer("peer", *ENDLESS, "num_actor_cpus=2")
    peer.until_row(lambda row: row["model_version"] > 2, "updates")
    workers = psutil.Process(peer.popen.pid).children(recursive=True)
    peer.send(getattr(signal, name), whole_group=True)
    while peer.popen.poll() is None:
        peer.send(signal.SIGTERM)
        time.sleep(0.01)
    assert "Traceback" not in peer.wait()
    assert saved(lab)["model_version"] == peer.rows()[-1]["model_version"]
    wait_for(lambda: all(map(is_gone, workers)), "the workers to end")


def test_a_hung_environment_does_not_delay_leaving(lab):
    hanging = ("env.name=tests.toys:Faulty-v0", "env.kwargs.fault=hang", "env.step_timeout=500")
    peer = lab.peer("peer", *ENDLESS, *hanging, "num_actor_cpus=1")
    peer.until_row(lambda row: row["model_version"] == 6, "the hang")
    peer.stop()
    assert saved(lab)["model_version"] == 6


def test_a_second_ctrl_c_quits_at_once(lab):
    hanging = ("env.name=tests.toys:Faulty-v0", "env.kwargs.fault=hang", "audit=true")
    peer = lab.peer("peer", *ENDLESS, *hanging)
    peer.until_row(lambda row: row["model_version"] == 6, "the hang, in the peer's own process")
    while peer.popen.poll() is None:
        time.sleep(1)
        peer.popen.send_signal(signal.SIGINT)
    assert "Second Ctrl-C" in peer.wait(status=1)


def test_sigkill_leaves_no_worker_and_no_shared_memory(lab):
    peer = lab.peer("peer", *ENDLESS, "num_actor_cpus=2")
    peer.until_training()
    process = psutil.Process(peer.popen.pid)
    workers = process.children(recursive=True)
    shared = {m.path for m in process.memory_maps() if m.path.startswith("/dev/shm")}
    assert len(workers) >= 2
    peer.send(signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, workers)), "the workers to end")
    assert not [path for path in shared if os.path.exists(path)]


def test_a_crashing_environment_is_replaced_until_it_crashes_too_often(lab):
    faulty = ("env.name=tests.toys:Faulty-v0", "num_actor_cpus=1")
    rare = lab.peer("rare", *faulty, "env.kwargs.fault=segfault", "env.kwargs.every=305")
    always = lab.peer(
        "always", *faulty, "env.kwargs.fault=raise", "env.kwargs.every=1", savedir=lab.folder / "b"
    )
    assert "toys.py" in rare.wait()
    assert rare.rows()[-1]["global/interrupted_episodes"] == 4
    assert {row["global/mean_episode_return"] for row in rare.rows()} - {None} == {10}
    assert "the toy broke" in always.wait(status=1)


def test_periodic_evaluation_picks_the_best_checkpoint(lab):
    peer = lab.peer("peer", *ENDLESS, "eval_interval=320", "best_metric=eval_return")
    row = peer.until(
        lambda: next((r for r in peer.rows() if r.get("global/eval_return")), None), "it"
    )
    evaluations = psutil.Process(peer.popen.pid).children(recursive=True)
    peer.send(signal.SIGKILL)
    best = read_checkpoint(lab.savedir / "best_checkpoint.tar")["learner_state"]
    assert (row["model_version"], row["global/env_train_steps"]) == (10, 320)
    assert best["best"]["eval_return"] >= row["global/eval_return"]
    wait_for(lambda: all(map(is_gone, evaluations)), "the next evaluation to end", timeout=10)


def test_the_run_directory_and_eval(lab):
    peer = lab.peer("peer", env={"SECRET_OF_THE_USER": "hunter2"})
    peer.wait()
    assert {path.name for path in lab.folder.iterdir() if path.suffix != ".out"} == {
        "run",
        "latest",
    }
    meta = json.loads((peer.localdir / "meta.json").read_text())
    assert meta["flags"]["env"]["name"] == "CartPole-v1"
    header, *lines = (peer.localdir / "logs.tsv").read_text().splitlines()
    assert len(lines) == len(peer.rows())
    assert header.count("\t") == lines[0].count("\t") >= 34
    for path in lab.savedir.rglob("*"):
        for secret in (b"hunter2", os.environ["ELASTICRL_TOKEN"].encode()):
            assert not path.is_file() or secret not in path.read_bytes()

    summary = json.loads(lab.cli("eval", "latest/checkpoint.tar", "--episodes", "35", "--json"))
    scores = {"episodes", "mean_return", "median_return", "stderr", "returns"}
    assert set(summary) == scores | {"records", "action_counts"}
    assert summary["episodes"] == len(summary["returns"]) == 35
    assert summary["mean_return"] == pytest.approx(sum(summary["returns"]) / 35)


def test_bad_input_to_a_real_process_is_one_line_and_status_2(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        processes = {
            "Did you mean 'batch_size'": lab.peer("key", "batchsize=3"),
            "elasticrl.broker": lab.peer(
                "lost", f"connect={free_address()}", "connect_timeout=0.5"
            ),
            "in use": lab.start("broker", "-m", "elasticrl.broker", address),
            "nothing.tar": lab.start("eval", "-m", "elasticrl", "eval", "nothing.tar"),
        }
        for message, process in processes.items():
            output = process.wait(status=2)
            assert message in output.splitlines()[-1]
            assert "Traceback" not in output
