"""Starts real elasticrl processes on loopback, watches their files, and ends what it started."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 90


def wait_for(condition, what, timeout=PATIENCE):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Process:
    def __init__(self, folder, name, arguments, env=None):
        self.name = name
        self._log = folder / f"{name}.{time.monotonic_ns()}.out"
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def send(self, number, whole_group=False):
        (os.killpg if whole_group else os.kill)(self.popen.pid, number)

    def wait(self, status=0, timeout=PATIENCE):
        """Its output, once it has exited with this status."""
        assert self.popen.wait(timeout) == status, self.output
        return self.output

    def stop(self):
        self.send(signal.SIGTERM)
        return self.wait()

    def until(self, condition, what, timeout=PATIENCE):
        def holds():
            alive = self.popen.poll() is None
            value = condition()
            assert value or alive, f"{self.name} exited before {what}:\n{self.output}"
            return value

        return wait_for(holds, f"{what} in {self.name}", timeout)

    def until_said(self, text):
        self.until(lambda: text in self.output, repr(text))


class Peer(Process):
    def __init__(self, folder, name, savedir, arguments, env=None):
        self.localdir = savedir / "peers" / name
        settings = [f"savedir={savedir}", f"local_name={name}", *arguments]
        super().__init__(folder, name, ["-m", "elasticrl.experiment", *settings], env)

    def rows(self):
        path = self.localdir / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def until_row(self, condition, what, timeout=PATIENCE):
        """The newest row, once that meets the condition."""

        def newest():
            return next((row for row in self.rows()[-1:] if condition(row)), None)

        return self.until(newest, what, timeout)

    def until_training(self, peers=1):
        """Until it has contributed and applied an update, in a group of this size."""
        return self.until_row(
            lambda row: (
                row["num_peers"] == peers
                and row["local/env_train_steps"]
                and row["local/optimizer_steps"]
            ),
            f"training among {peers}",
        )


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.savedir = folder / "run"
        self.checkpoint = self.savedir / "checkpoint.tar"
        self._started = []
        self._hosted = []

    def start(self, name, *arguments, env=None):
        """`python ARGUMENTS`."""
        self._started.append(Process(self.folder, name, arguments, env))
        return self._started[-1]

    def cli(self, *arguments, status=0):
        return self.start("cli", "-m", "elasticrl", *arguments).wait(status)

    def broker(self, address=None):
        address = address or free_address()
        broker = self.start("broker", "-m", "elasticrl.broker", address)
        broker.address = address
        broker.until_said("listening")
        return broker

    def hosted_broker(self):
        """The address of a broker in this process, which saves starting another."""
        from elasticrl.cluster import Broker

        self._hosted.append(broker := Broker())
        broker.listen("127.0.0.1:0")
        return broker.address

    def peer(self, name, *settings, config="debug", savedir=None, env=None):
        arguments = [*settings, "--config-name", config]
        self._started.append(Peer(self.folder, name, savedir or self.savedir, arguments, env))
        return self._started[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        for process in self._started:
            print(f"--- {process.name}\n{process.output[-3000:]}")  # shown when a test fails

    def close(self):
        for process in self._started:
            if process.popen.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    process.send(signal.SIGKILL, whole_group=True)
                process.popen.wait()
        for broker in self._hosted:
            broker.close()


def assert_agreement(*peers, at_least=1):
    """Equal versions have equal checksums, and enough versions were compared."""
    seen = [{row["model_version"]: row["checksum"] for row in peer.rows()} for peer in peers]
    shared = set.intersection(*map(set, seen)) - {0}
    assert len(shared) >= at_least, f"only {len(shared)} versions to compare"
    assert not [version for version in shared if len({each[version] for each in seen}) > 1]
