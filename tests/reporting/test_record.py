"""The files of a run, and the page that describes them."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

from elasticrl.reporting.config import ReportingConfig
from elasticrl.stats import STANDARD
from tests.integration.lab import ROOT
from tests.reporting.rows import row

DOCUMENTED = set(re.findall(r"`([^`\n]+)`", (ROOT / "docs/monitoring.md").read_text()))


def test_every_statistic_and_setting_is_documented():
    settings = [field.name for field in dataclasses.fields(ReportingConfig)]
    assert not {*STANDARD, *settings} - DOCUMENTED


def test_every_field_of_a_real_row_is_documented(solo):
    rows = solo.train("audit=true", "total_steps=64")
    fields = {re.sub("^(local|global)/", "", key) for each in rows for key in each}
    assert {"lineage", "checksum", "time/acting"} <= fields
    assert not {re.sub(r"/\d+$", "/<n>", each) for each in fields} - DOCUMENTED


def test_added_statistics_are_reported_unless_they_are_private(solo, monkeypatch):
    from elasticrl.training.actor import Actor

    take = Actor.take_statistics

    def take_with_more(actor):
        statistics = take(actor)
        statistics.record("novelty", 2.0)
        statistics.record("_scale", 3.0)
        return statistics

    monkeypatch.setattr(Actor, "take_statistics", take_with_more)
    (last,) = solo.train("total_steps=64", "log_interval=1000")
    assert last["global/novelty"] == last["local/novelty"] == 2.0
    assert not [key for key in last if "_scale" in key]


def test_a_peer_of_the_same_name_goes_on_after_a_torn_line(reporter):
    metrics = Path("run/peers/ant/metrics.jsonl")
    with reporter("ant") as report:
        report(row(100))
    metrics.write_text(metrics.read_text()[:-30])
    with reporter("ant") as report:
        report(row(200, policy_loss=float("nan")))
    assert json.loads(metrics.read_text().splitlines()[1]) == row(200)
    header, *lines = metrics.with_name("logs.tsv").read_text().splitlines()
    column = header.split("\t").index("local/env_train_steps")
    assert [line.split("\t")[column] for line in lines] == ["100", "200"]


def test_nothing_heavy_is_imported_until_it_is_used():
    modules = "elasticrl.reporting.sinks.outputs, elasticrl.cli.plot, elasticrl.cli.status"
    command = [sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, text=True, cwd=ROOT).split())
    assert "elasticrl.reporting.sinks.outputs" in loaded
    assert not loaded & {"wandb", "tensorboard", "rich", "matplotlib", "torch"}
