"""Files of format 1 open whole in every later release. Never rewrite those in `format_1/`."""

import json
import shutil

import pytest
import torch

from elasticrl.reporting.history import read_history
from elasticrl.run.folder import load_newest
from elasticrl.saved import config_of, load_agent
from elasticrl.training.assembly import assemble
from tests.compatibility.stored import STORED, assert_computes_what_it_did

#: The config and the settings that each stored run was started with.
RUNS = {
    "appo": ("debug", "use_lstm=true normalize_observations=true hidden_size=8"),
    "drq": (
        "drq_pendulum",
        "hidden_size=8 feature_dim=4 replay_warmup=100 batch_size=8 virtual_batch_size=8",
    ),
    "addons": ("debug", "addons=[rnd,e3b] optimizer=rmsprop hidden_size=4 rnd_size=4 e3b_size=4"),
}


def as_stored(run):
    return torch.load(STORED / run / "checkpoint.tar", weights_only=True)["learner_state"]


def assert_holds(whole, part):
    """A later release may add to what it saves."""
    if isinstance(part, dict):
        for key, value in part.items():
            assert_holds(whole[key], value)
    else:
        assert torch.equal(whole, part) if torch.is_tensor(part) else whole == part


@pytest.mark.parametrize("run", RUNS)
def test_all_of_a_checkpoint_is_restored(run):
    resumed = load_newest(STORED / run)
    replica = assemble(config_of(resumed), resumed, torch.device("cpu")).replica
    stored = as_stored(run)
    stored.pop("row", None)  # the metrics of these weights, which are no state
    assert_holds(replica.learner_state(), stored)


@pytest.mark.parametrize("run", RUNS)
def test_a_run_resumes(solo, run, capsys):
    shutil.copytree(STORED / run, solo.savedir)
    before, (config, settings) = as_stored(run)["progress"], RUNS[run]
    more = f"total_steps={before['steps'] + 32}"
    rows = solo.train(*settings.split(), more, "audit=true", config=config)
    assert rows[0]["model_version"] == before["version"] + 1
    assert rows[0]["global/env_train_steps"] == before["steps"] + rows[0]["steps"]
    assert solo.state()["progress"]["run_id"] == before["run_id"]
    assert ("Took up a replay of 120 steps" in capsys.readouterr().err) == (run == "drq")


@pytest.mark.parametrize(
    ("folder", "name"),
    [("appo", "appo"), ("export", "appo"), ("priced", "priced"), ("background", "background")],
)
def test_a_policy_computes_what_it_did(folder, name):
    assert_computes_what_it_did(STORED / folder, name)


def test_an_export_keeps_keys_that_are_not_text():
    assert load_agent(STORED / "priced").task.create_env().unwrapped.prices == {1: 0.5, 2: 4.0}


def test_the_metrics_are_read():
    lines = (STORED / "appo/peers/peer/metrics.jsonl").read_text().splitlines()
    rows = read_history(STORED / "appo").rows
    assert [row["global/total_loss"] for row in rows] == [
        json.loads(line)["global/total_loss"] for line in lines
    ]
