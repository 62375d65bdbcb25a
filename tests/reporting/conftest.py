import logging
from contextlib import contextmanager

import pytest

from elasticrl.reporting.config import ReportingConfig
from elasticrl.reporting.sinks.outputs import open_sinks
from elasticrl.reporting.sinks.run_directory import RunDirectory
from tests.reporting.rows import FLAGS


@pytest.fixture(autouse=True)
def private_wandb(tmp_path, monkeypatch):
    """Offline, reporting nothing, and away from the user's own settings and cache."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "wandb-home"))


@pytest.fixture
def reporter(tmp_path, monkeypatch, caplog):
    """Opens a peer's sinks in `tmp_path/run`, and gives the function that reports a row."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "elasticrl")

    @contextmanager
    def open_for(name, **settings):
        config = ReportingConfig(
            project=FLAGS["project"],
            group=FLAGS["group"],
            savedir=str(tmp_path / "run"),
            local_name=name,
            localdir=str(tmp_path / "run/peers" / name),
            **{"tracker_timeout": 90, **settings},
        )
        directory = RunDirectory(config)
        directory.create()
        with open_sinks(config, FLAGS | {"local_name": name}, directory) as sinks:

            def report(*rows):
                return [sink.write(row) for row in rows for sink in sinks]

            report.evaluated = lambda row: [sink.evaluated(row) for sink in sinks]
            yield report

    return open_for
