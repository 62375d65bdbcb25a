"""Checkpoints with an earlier `auto_version` keep the function that they were trained with."""

import shutil

import numpy as np
import pytest
from gymnasium import spaces

from elasticrl.cli import main
from elasticrl.models.config import AUTO_VERSION
from elasticrl.models.readings import reading_of
from elasticrl.run.folder import read_checkpoint
from tests.compatibility.stored import STORED, assert_computes_what_it_did

SETTINGS = ("env.name=tests.toys:Assorted-v0", "hidden_size=4", "adam_learning_rate=0")


def test_when_loaded_resumed_and_exported(solo, tmp_path):
    shutil.copytree(STORED / "assorted", solo.savedir)
    assert_computes_what_it_did(solo.savedir, "assorted")
    assert solo.train(*SETTINGS, "total_steps=128")[-1]["model_version"] == 4
    assert_computes_what_it_did(solo.savedir, "assorted")
    assert main(["export", str(solo.savedir), str(tmp_path / "out"), "-n", "1"]) == 0
    assert_computes_what_it_did(tmp_path / "out", "assorted")


def test_as_a_warm_start(solo):
    solo.train(*SETTINGS, "total_steps=32", f"warmstart_from_path={STORED / 'assorted'}")
    assert_computes_what_it_did(solo.savedir, "assorted")


def test_one_that_was_read_as_it_would_be_today_can_be_joined_by_any_peer(solo, capsys):
    shutil.copytree(STORED / "appo", solo.savedir)
    solo.train("use_lstm=true", "normalize_observations=true", "hidden_size=8", "total_steps=5000")
    assert read_checkpoint(solo.savedir)["flags"]["auto_version"] == AUTO_VERSION
    assert "auto_version" not in capsys.readouterr().err


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint8, 1 / 255), (np.float32, 1)])
def test_images_were_scaled_by_their_dtype(dtype, scale):
    space = spaces.Box(0, 100, (36, 36), dtype)
    assert [reading_of("", space, False, v).build().scale for v in (1, 2)] == [scale, 0.01]
