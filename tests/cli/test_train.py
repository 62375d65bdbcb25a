"""`train --peers` with real peers. tests/supervisor has its decisions."""

import json
import os
import re
import signal

import psutil
import pytest

from tests.integration.lab import wait_for
from tests.slurm import gated


def start(lab, *settings):
    arguments = ["--peers", "2", "-cn", "debug", f"savedir={lab.savedir}", *settings]
    return lab.start("train", "-m", "elasticrl", "train", *arguments)


def until_two_train(lab, train, but=()):
    """The process ids of two peers that have contributed together."""

    def pair():
        pids = []
        for file in lab.savedir.glob("peers/*/metrics.jsonl"):
            rows = [json.loads(line) for line in file.read_text().split("\n")[:-1]]
            if any(row["num_peers"] == 2 and row["local/env_train_steps"] for row in rows):
                pids.append(json.loads(file.with_name("meta.json").read_text())["pid"])
        pids = [pid for pid in pids if pid not in but]
        return pids if len(pids) == 2 else None

    return train.until(pair, "two peers training")


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, processes))


def test_two_peers_finish_a_run(lab):
    output = start(lab, "min_peers=2", "total_steps=500", "local_name=me").wait()
    assert {path.name for path in lab.savedir.glob("peers/*")} == {"me-0", "me-1"}
    assert "Finished" in output
    assert "[peer 0] " in output and "[peer 1] " in output
    assert lab.checkpoint.exists()
    assert not list(lab.savedir.glob("*.address"))


@pytest.mark.slow
def test_local_peers_auto_starts_a_peer_on_each_core(lab):
    cores = sorted(os.sched_getaffinity(0))[:2]
    pinned = (
        f"import os; os.sched_setaffinity(0, {cores}); import elasticrl.cli as c; exit(c.main())"
    )
    settings = ("local_peers=auto", f"min_peers={len(cores)}", "total_steps=200", "device=cpu")
    lab.start(
        "train", "-c", pinned, "train", "-cn=debug", f"savedir={lab.savedir}", *settings
    ).wait()
    assert len(list(lab.savedir.glob("peers/*/meta.json"))) == len(cores)


@pytest.mark.slow
def test_a_killed_peer_and_broker_come_back_and_ctrl_c_saves(lab):
    train = start(lab, *gated.settings(lab.folder / "shut"))
    victim, _ = pids = until_two_train(lab, train)
    cores = [os.sched_getaffinity(pid) for pid in pids]
    assert cores[0] | cores[1] == os.sched_getaffinity(0)
    assert not cores[0] & cores[1] or len(os.sched_getaffinity(0)) == 1

    supervisor = psutil.Process(train.popen.pid)
    assert not [each for each in supervisor.memory_maps() if "libtorch" in each.path]
    (broker,) = (each for each in supervisor.children() if each.pid not in pids)
    broker.kill()
    os.kill(victim, signal.SIGKILL)
    until_two_train(lab, train, but=[victim])

    family = supervisor.children(recursive=True)
    train.send(signal.SIGINT, whole_group=True)
    output = train.wait()
    assert output.count("Restarting") == 2
    saved = re.findall(r"Saved version \d+ \((\d+) steps", output)
    reached = re.findall(r"Left on \w+ at (\d+) steps", output.replace(",", ""))
    assert max(map(int, saved)) == max(map(int, reached))
    assert not alive(family)


@pytest.mark.slow
def test_sigkill_leaves_nothing(lab):
    train = start(lab, *gated.settings(lab.folder / "shut"), "num_actor_cpus=1")
    until_two_train(lab, train)
    family = psutil.Process(train.popen.pid).children(recursive=True)
    assert len(family) >= 5  # a broker, two peers and their workers
    train.send(signal.SIGKILL)
    wait_for(lambda: not alive(family), "all of its descendants to end")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--peers", "0"], "above 0"),
        (["--peers", "2", "totl_steps=1"], "Did you mean"),
        (["--peers", "2", "min_peers=3"], "would wait for ever"),
        (["--peers", "2", f"savedir={os.devnull}/run"], "Cannot write"),
    ],
)
def test_mistakes_are_one_line(lab, arguments, complaint):
    (line,) = lab.cli("train", *arguments, status=2).splitlines()
    assert complaint in line
