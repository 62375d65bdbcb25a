"""What really happened to some runs, from their peers' audit rows alone, and the checks against it.

It follows the hash that chains one update to the next, and never the lines that are under test.
"""

import json
import math
import statistics
from pathlib import Path

import pytest

import elasticrl
from elasticrl.cluster.progress import Progress
from elasticrl.errors import UserError
from elasticrl.reporting.grid import group_runs
from elasticrl.reporting.scores import score_groups
from elasticrl.reporting.sink import STEPS
from elasticrl.run.folder import read_checkpoint, read_header
from elasticrl.run.format import progress_of
from elasticrl.saved import load_agent
from tools.faults.archive import checksum_on_resuming

LOSS = "global/total_loss"


def rows_of(file, first=0):
    lines = file.read_text().split("\n")[first:-1] if file.exists() else []
    return [json.loads(line) for line in lines]


def saved_in(path):
    header = read_header(Path(path))
    return progress_of(header) if header else None


class Oracle:
    def __init__(self):
        #: By lineage: an audit row, and the seed and the rate that it was trained with.
        self.updates, self.labels = {}, {}
        self._by_version, self._parents = {}, {}

    def learn(self, rows, label):
        for row in rows:
            if "lineage" in row and row["lineage"] not in self.updates:
                self.updates[row["lineage"]] = row
                self.begin(row["lineage"], row["model_version"], label)

    def begin(self, lineage, version, label):
        self.labels[lineage] = label
        self._by_version.setdefault(version, []).append(lineage)

    def ancestry(self, lineage):
        """It, and all that it came from."""
        found = [lineage]
        while parent := self._parent_of(found[-1]):
            found.append(parent)
        return found

    def _parent_of(self, lineage):
        if lineage not in self._parents and (row := self.updates.get(lineage)):
            for each in self._by_version.get(row["model_version"] - 1, ()):
                after = Progress(lineage=each).after(0, tuple(row["contribution_ids"]))
                if after.lineage == lineage:
                    self._parents[lineage] = each
        return self._parents.get(lineage)

    def check_files(self, folder):
        """The history and the best files are all of the line that lives."""
        line = self.ancestry(saved_in(folder / "checkpoint.tar").lineage)
        for file in folder.glob("*.tar"):
            assert saved_in(file).lineage in line, f"{file} is of another line"

    def check_table(self, folder):
        """Its label and its scores are those of the weights that `eval` plays."""
        played = read_checkpoint(folder)
        line = self.ancestry(progress_of(played).lineage)
        (group,) = groups = group_runs([folder], by=["seed", "adam_learning_rate"])
        assert tuple(group.settings.values()) == self.labels[line[0]]
        if line[0] in self.updates:
            assert checksum_on_resuming(played) == self.updates[line[0]]["checksum"]

        states = {self.updates[each]["checksum"] for each in line if each in self.updates}
        logged = [row for file in folder.glob("peers/*/metrics.jsonl") for row in rows_of(file)]
        own = [
            r for r in logged if r["checksum"] in states and {"lineage", "evaluation"}.isdisjoint(r)
        ]
        last = max((row[STEPS] for row in own), default=math.nan)
        losses = [row[LOSS] for row in own if row[STEPS] == last and row[LOSS] is not None]
        try:
            (scored,) = score_groups(groups, "total_loss", last=1e-9)
        except UserError:
            assert not losses or last < progress_of(played).steps
            return
        assert scored["steps"] == progress_of(played).steps
        assert scored["mean"] in [pytest.approx(row[LOSS]) for row in own if row[LOSS] is not None]
        assert not losses or scored["mean"] in list(map(pytest.approx, losses))

        for record in elasticrl.load_run(folder).evaluations[-1:]:
            assert record["steps"] <= progress_of(played).steps
            if record["steps"] == progress_of(played).steps:
                again = load_agent(folder).evaluate(record["episodes"], seed=record["seed"])
                assert statistics.fmean(again) == record["mean_return"]
                if played["flags"]["eval_interval"]:
                    assert score_groups(groups)[0]["mean"] == record["mean_return"]
