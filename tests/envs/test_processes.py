"""Workers as processes: what they inherit, what they ignore, and what they leave."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from elasticrl.envs import EnvPool
from elasticrl.envs.pool.worker import IGNORED_SIGNALS
from tests.envs import toys
from tests.envs.helpers import actions, eventually, is_gone

SCRIPT = """
import json, numpy, psutil
from elasticrl.envs import EnvPool
from tests.envs import toys

class FromMain(toys.Untidy):  # and no `if __name__ == "__main__"` guard
    pass

pool = EnvPool(FromMain, 2, 2, 1)
pool.step(0).arrays()
children = [child.pid for child in psutil.Process().children(recursive=True)]
print(json.dumps([children, pool.call("folder")]), flush=True)
pool.step(0, numpy.array([0, {action}])).arrays()
"""


def start_script(tmp_path, action):
    (tmp_path / "temp").mkdir()
    (tmp_path / "script.py").write_text(SCRIPT.format(action=action))
    variables = {
        "TMPDIR": str(tmp_path / "temp"),
        "HANGING_FLAG": str(tmp_path / "hanging"),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    return subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        stdout=subprocess.PIPE,
        env=os.environ | variables,
        process_group=0,
    )


def test_sigkill_leaves_nothing_though_a_worker_is_stuck(tmp_path):
    with start_script(tmp_path, toys.HANG) as script:
        try:
            children, folders = json.loads(script.stdout.readline())
            assert len(children) == 5, "a janitor, two workers and a child of each"
            assert all(Path(folder).is_dir() for folder in folders)
            assert "/dev/shm" not in Path(f"/proc/{script.pid}/maps").read_text()
            eventually((tmp_path / "hanging").exists)
        finally:
            os.killpg(script.pid, signal.SIGKILL)
    eventually(lambda: all(map(is_gone, children)))
    assert list((tmp_path / "temp").iterdir()) == []


def test_a_script_that_never_closes_its_pool_exits_cleanly(tmp_path):
    with start_script(tmp_path, 0) as script:
        ((children, _),) = map(json.loads, script.stdout)
    assert script.returncode == 0
    eventually(lambda: all(map(is_gone, children)))
    assert list((tmp_path / "temp").iterdir()) == []


def test_workers_ignore_signals_and_inherit_nothing():
    with socket.socket() as listener:
        listener.set_inheritable(True)
        with EnvPool(toys.endless, 1, 1, 1) as pool:
            (pid,) = pool.worker_pids
            for _ in ("while it starts", "once it runs"):
                for number in IGNORED_SIGNALS:
                    os.kill(pid, number)
                pool.step(0, actions(0)).arrays()
            (inside,) = pool.call("run", toys.introspect)
            assert pool.worker_pids == [pid]
            assert not inside["torch"] and not inside["blocked"]
            assert inside["files"] and not any("socket" in file for file in inside["files"])

            worker = psutil.Process(pid)
            eventually(lambda: worker.status() == psutil.STATUS_SLEEPING)
            switches = worker.num_ctx_switches()
            time.sleep(0.2)
            assert sum(worker.num_ctx_switches()) - sum(switches) <= 1, "it blocks when idle"


def test_workers_outlive_the_thread_that_started_them():
    def start():
        pool = EnvPool(toys.endless, 1, 1, 1)
        pool.step(0).arrays()
        return pool

    with ThreadPoolExecutor(1) as thread:
        started = thread.submit(start)
    with started.result() as pool:
        assert pool.step(0, actions(1)).arrays().reward.tolist() == [1.5]
        assert pool.num_failures == 0


def test_close_ends_a_stuck_worker_and_another_threads_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("elasticrl.envs.pool.backends.CLOSE_SECONDS", 0.1)
    pool = EnvPool(toys.Untidy, 1, 1, 1)
    pool.step(0).arrays()
    processes = pool.worker_pids + pool.call("child")
    future = pool.step(0, actions(toys.HANG))
    assert not future.wait(0.05)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(future.arrays)
        pool.close()
        with pytest.raises(RuntimeError, match="closed"):
            waiting.result(60)
    eventually(lambda: all(map(is_gone, processes)))
    assert list(tmp_path.iterdir()) == []


def test_dropping_a_pool_closes_its_environments_and_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr("elasticrl.envs.pool.backends.CLOSE_SECONDS", 60)

    class Closing(toys.Counter):
        def close(self):
            (tmp_path / "closed").touch()

    def pipes():
        links = (os.readlink(link) for link in Path("/proc/self/fd").iterdir() if link.exists())
        return {link for link in links if link.startswith("pipe:")}

    before = pipes()
    pool = EnvPool(Closing, 1, 1, 1)
    for action in (0, toys.EXIT):
        pool.step(0, actions(action)).arrays()
    (pid,) = pool.worker_pids
    del pool
    assert is_gone(pid) and (tmp_path / "closed").exists()
    assert pipes() <= before
