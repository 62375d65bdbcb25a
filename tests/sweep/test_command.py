"""`elasticrl sweep` with real peers."""

import json
import shlex
import signal

import psutil
import pytest

from elasticrl.cli import main
from elasticrl.config import load_config
from elasticrl.reporting.history import read_history
from elasticrl.run.folder import read_checkpoint
from tests.integration.lab import wait_for

SEARCH = """
config_name: debug
trials: 3
parallel: 2
settings: {env.name: "tests.sweep.gated:Gated-v0", total_steps: 640, checkpoint_interval: 0.1}
space:
  num_actor_cpus: [0, 1]
  adam_learning_rate: {low: 1e-4, high: 1e-2, log: true}
start: {num_actor_cpus: 1}
"""


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_killed_sweep_leaves_nothing_running_and_goes_on(lab, capsys):
    (lab.folder / "search.yaml").write_text(SEARCH)
    folder = lab.folder / "it's a sweep"
    arguments = ("sweep", str(lab.folder / "search.yaml"), "--dir", str(folder))
    first = lab.start("sweep", "-m", "elasticrl", *arguments)
    first.until(lambda: len(list(folder.glob("*/checkpoint.tar"))) == 2, "two checkpoints", 200)
    assert main([*arguments, "--report", "--json"]) == 0
    before = json.loads(capsys.readouterr().out)["trials"]
    assert [each["state"] for each in before] == ["unfinished"] * 2

    family = psutil.Process(first.popen.pid).children(recursive=True)
    assert len(family) >= 3, "two peers and a worker"
    first.send(signal.SIGKILL)
    first.wait(-signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, family)), "the trials to die with the sweep")

    (lab.folder / "gate").touch()
    said = lab.start("sweep", "-m", "elasticrl", *arguments).wait(timeout=300)
    assert "Pareto front of score against seconds" in said
    assert read_history(folder / "trial-000").rows[-1]["joined_steps"] > 0, "it began again"
    assert main([*arguments, "--report", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [each["state"] for each in report["trials"]] == ["complete"] * 3
    assert [each["values"] for each in report["trials"][:2]] == [each["values"] for each in before]

    best = report["trials"][report["best"]]
    assert best["score"] == max(each["score"] for each in report["trials"])
    assert said.splitlines()[-1].strip() == report["command"]
    again = load_config("debug", None, shlex.split(report["command"])[3:])
    trained_with = read_checkpoint(best["savedir"])["flags"]
    assert again.adam_learning_rate == trained_with["adam_learning_rate"]
    assert again.savedir != best["savedir"]


def test_settings_on_the_command_line_are_checked(tmp_path, capsys):
    (file := tmp_path / "search.yaml").write_text(SEARCH)
    assert main(["sweep", str(file), "--dir", str(tmp_path / "sweep"), "sed=1", "--report"]) == 2
    assert "Did you mean 'seed'" in capsys.readouterr().err
