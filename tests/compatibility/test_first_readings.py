"""The first release's checkpoints keep the function that they were trained with."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import elasticrl
from elasticrl.checkpoint.format import read_checkpoint
from elasticrl.cli import main
from elasticrl.models.readings import reading_of

STORED = Path(__file__).with_name("format_1")
SETTINGS = ("env.name=tests.toys:Assorted-v0", "hidden_size=4", "adam_learning_rate=0")


@torch.no_grad()
def assert_computes_what_it_did(path):
    recorded = json.loads((STORED / "assorted_outputs.json").read_text())
    inputs, expected = (
        {key: torch.tensor(value) for key, value in recorded[side].items()}
        for side in ("inputs", "outputs")
    )
    torch.testing.assert_close(elasticrl.load_model(path)(inputs, ())[0], expected)


def test_when_loaded_resumed_and_exported(solo, tmp_path):
    shutil.copytree(STORED / "assorted", solo.savedir)
    assert_computes_what_it_did(solo.savedir)
    assert solo.train(*SETTINGS, "total_steps=128")[-1]["model_version"] == 4
    assert_computes_what_it_did(solo.savedir)
    assert main(["export", str(solo.savedir), str(tmp_path / "out"), "-n", "1"]) == 0
    assert_computes_what_it_did(tmp_path / "out")


def test_as_a_warm_start(solo):
    solo.train(*SETTINGS, "total_steps=32", f"warmstart_from_path={STORED / 'assorted'}")
    assert_computes_what_it_did(solo.savedir)


def test_one_that_was_read_as_it_would_be_today_can_be_joined_by_any_peer(solo, capsys):
    shutil.copytree(STORED / "appo", solo.savedir)
    solo.train("use_lstm=true", "normalize_observations=true", "hidden_size=8", "total_steps=5000")
    assert read_checkpoint(solo.savedir)["flags"]["auto_version"] == 2
    assert "auto_version" not in capsys.readouterr().err


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint8, 1 / 255), (np.float32, 1)])
def test_images_were_scaled_by_their_dtype(dtype, scale):
    space = spaces.Box(0, 100, (36, 36), dtype)
    assert [reading_of("", space, False, v).build().scale for v in (1, 2)] == [scale, 0.01]
