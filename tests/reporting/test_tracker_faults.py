"""A slow or failing wandb, played by a stand-in."""

import json
import os
import shutil
import signal
import threading
from pathlib import Path

import psutil
import pytest

from elasticrl.reporting.sinks.trackers import relay
from elasticrl.signals import LEAVE_SIGNALS
from tests.integration.lab import ROOT, wait_for
from tests.reporting.rows import life, row
from tests.reporting.test_trackers import save_checkpoint


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    folder = tmp_path / "stand-in"
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("stand_in_wandb.py"), folder / "wandb.py")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(relay, "FIRST_PAUSE_SECONDS", 0.05)
    return folder


def calls(name=None):
    lines = Path("calls.jsonl").read_text().split("\n")[:-1] if Path("calls.jsonl").exists() else []
    return [
        value if name else kind for kind, value in map(json.loads, lines) if name in (kind, None)
    ]


def client_in(call):
    marker = Path(f"in-{call}")
    return psutil.Process(int(wait_for(lambda: marker.exists() and marker.read_text(), call)))


@pytest.mark.parametrize("order", ["fail-init", "fail-log", "crash-log"])
def test_rows_wait_out_a_failure_and_arrive_in_order(reporter, caplog, order):
    Path(order).touch()
    with reporter("ant", wandb=True) as report:
        report(*life(0, 200))
        wait_for(lambda: "wandb failed" in caplog.text, "the warning")
        report(row(300))
        Path(order).unlink()
    assert calls("log") == [100, 200, 300]
    assert calls()[-1] == "finish"
    assert ("process ended" if "crash" in order else "no route to the server") in caplog.text


def test_a_client_that_dies_as_the_run_ends_is_replaced(reporter):
    def kill_after_the_end():
        Path("hang-log").unlink()
        client_in("finish").kill()
        Path("hang-finish").unlink()

    Path("hang-log").touch()
    Path("hang-finish").touch()
    with reporter("ant", wandb=True) as report:
        report(row(100))
        threading.Timer(0.5, kill_after_the_end).start()
    assert calls() == ["init", "log", "init", "finish"]


def test_a_client_that_never_works_is_given_up_at_exit(reporter, caplog):
    Path("fail-init").touch()
    with reporter("ant", wandb=True) as report:
        report(*life(0, 500))
    assert "no route to the server" in Path("run/peers/ant/wandb.log").read_text()
    assert "did not finish in time" not in caplog.text


@pytest.mark.parametrize("call", ["init", "log"])
def test_a_hung_client_holds_up_nothing_and_is_killed_at_exit(reporter, caplog, monkeypatch, call):
    monkeypatch.setattr(relay, "MOST_WAITING_CALLS", 50)
    Path(f"hang-{call}").touch()
    with reporter("ant", wandb=True, tracker_timeout=0.1) as report:
        report(row(0))
        client = client_in(call)
        report(*life(0, 9000))
    assert len(Path("run/peers/ant/metrics.jsonl").read_text().splitlines()) == 91
    assert caplog.text.count("wandb is far behind") == 1
    assert "wandb did not finish in time" in caplog.text
    wait_for(lambda: not client.is_running(), "the client's end")


def test_a_client_that_takes_too_long_over_a_call_is_replaced(reporter, monkeypatch, caplog):
    monkeypatch.setattr(relay, "SECONDS_PER_CALL", 0.3)
    monkeypatch.setattr(relay, "SECONDS_TO_EXIT", 0.0)
    Path("hang-init").touch()
    with reporter("ant", wandb=True) as report:
        report(row(100))
        wait_for(lambda: "wandb failed: timed out" in caplog.text, "the warning")
        monkeypatch.setattr(relay, "SECONDS_PER_CALL", 90)
        Path("hang-init").unlink()
        wait_for(lambda: calls("log"), "the row")


def test_the_last_row_survives_a_signal_to_the_whole_job(reporter):
    with reporter("ant", wandb=True) as report:
        report(row(100))
        client = client_in("log")
        for number in LEAVE_SIGNALS:
            client.send_signal(number)
        report(row(200))
    assert calls() == ["init", "log", "log", "finish"]


def test_the_run_is_open_only_while_the_peer_leads(reporter):
    with reporter("ant", wandb=True) as report:
        report(row(100, leader=False), row(200), row(300, leader=False))
        wait_for(lambda: "finish" in calls(), "the run's end")
        report(row(400))
    with reporter("bee", wandb=True) as report:
        report(row(100, run_id="started afresh"))
    assert calls("log") == [200, 400, 100]
    first, again, afresh = calls("init")
    assert first == again != afresh


def test_only_a_finished_checkpoint_is_uploaded(reporter, tmp_path, caplog):
    with reporter("ant", wandb=True, wandb_artifact=True) as report:
        report(row(9000))
        save_checkpoint(tmp_path / "run", 9000)
    with reporter("bee", wandb=True, wandb_artifact=True, tracker_timeout=0.5) as report:
        report(row(10_000))
    assert calls("upload") == []
    assert caplog.text.count("is not the finished run's") == 1


@pytest.mark.slow
def test_a_peer_trains_past_a_hung_client_which_does_not_outlive_it(lab, stand_in):
    Path("hang-init").touch()
    path = {"PYTHONPATH": os.pathsep.join(map(str, (stand_in, ROOT)))}
    peer = lab.peer("ant", "wandb=true", "total_steps=1e9", env=path)
    client = client_in("init")
    version = peer.until_training()["model_version"]
    peer.until_row(lambda row: row["model_version"] > version, "more training")
    peer.send(signal.SIGKILL)

    def has_ended():
        try:
            return client.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended, "the client's end")
