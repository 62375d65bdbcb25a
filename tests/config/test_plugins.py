"""Components from outside the package, and their settings."""

import ast
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import pytest
import torch
import yaml

import elasticrl
from elasticrl import registry
from elasticrl.algorithms.contract import Loss
from elasticrl.algorithms.ppo import Ppo
from elasticrl.cli import main
from elasticrl.config import load_config
from elasticrl.config.schema import settings_of
from elasticrl.control.drq import Drq
from elasticrl.errors import UserError
from elasticrl.models.auto import AutoModel
from elasticrl.nethack.config import TASK_NAMES
from elasticrl.sharing.flags import public_flags
from examples.extensions import Reinforce

HERE = __name__


class Scaled(AutoModel):
    @dataclass
    class Settings:
        #: How much larger.
        scale: float = 2.0
        sizes: tuple[int, ...] = (1, 2)
        verbose: bool = elasticrl.setting(False, agree=False)
        secret: str = elasticrl.setting("hush", export=False)
        table: str | None = elasticrl.setting(None, path=True)

        def check(self):
            if self.scale <= 0:
                raise UserError("scale must be above 0.")

    def __init__(self, observations, actions, config):
        super().__init__(observations, actions, config)
        self.scale = config.scale


class Poles(elasticrl.Family):
    @dataclass
    class Settings:
        pole_steps: int = 3

    def factory(self):
        steps = self.config.pole_steps
        return lambda: gymnasium.make("CartPole-v1", max_episode_steps=steps)

    def describe(self, evaluation):
        return [f"{len(evaluation['records'])} poles of {self.config.env.name}"]


class MyPpo(Ppo):
    pass


class MyDrq(Drq):
    pass


class Quiet(Reinforce):
    def losses(self, batch, version):
        return (Loss(loss.value, {}) for loss in super().losses(batch, version))


def load(*overrides):
    return load_config("debug", None, overrides)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package with entry points, one of which cannot be imported."""
    (folder := tmp_path / "site/outsider-1.0.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text("Name: outsider\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(
        f"[elasticrl.models]\nscaled = {HERE}:Scaled\nbroken = no.such.module:Model\n"
        f"[elasticrl.environments]\npoles/* = {HERE}:Poles\n"
        f"[elasticrl.algorithms]\nmine = {HERE}:MyPpo\n"
        "[elasticrl.addons]\ncuriosity = examples.curiosity:Curiosity\n"
    )
    monkeypatch.syspath_prepend(folder.parent)


def test_an_installed_package_joins_by_its_entry_points(installed, solo, capsys):
    names = ("model=scaled", "env.name=poles/short", "algorithm=mine", "addons=curiosity")
    solo.train(*names, "scale=3", "pole_steps=2", "curiosity_size=4", "total_steps=64")
    assert elasticrl.load_model(solo.savedir).scale == 3
    assert main(["eval", str(solo.savedir), "-n", "2"]) == 0
    assert re.search(r"Mean return 2.00.*\n2 poles of poles/short", capsys.readouterr().out)
    with pytest.raises(UserError, match="Cannot load model=broken"):
        solo.train("model=broken", "savedir=other")
    with pytest.raises(UserError, match="Did you mean 'scaled'"):
        load("model=scaeld")


def test_each_setting_has_the_role_that_it_declares(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load("table=mine.csv", "sizes=[3]", f"model={HERE}:Scaled")
    own = {"scale", "sizes", "verbose", "secret", "table"}
    assert (config.table, config.sizes) == (str(tmp_path / "mine.csv"), (3,))
    assert own & config.update_settings().keys() == {"scale", "sizes", "secret"}
    assert own & public_flags(config)[0].keys() == {"scale", "sizes"}


def test_a_warm_start_brings_the_models_own_settings(solo, tmp_path):
    solo.train(f"model={HERE}:Scaled", "scale=5", "total_steps=32")
    warm = elasticrl.train("debug", warmstart_from_path=solo.savedir, total_steps=32)
    assert warm.model.scale == elasticrl.load_run(warm.savedir).config.scale == 5


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (f"model={HERE}:Scaled scale=-1", "scale must be above 0"),
        (f"model={HERE}:Scaled scale=big", "scale must be a number"),
        (f"model={HERE}:Scaled scael=1", "Did you mean 'scale'"),
        (f"model={HERE}:Scaeld scale=1", "Cannot load model="),
        ("scale=1", "Unknown key 'scale'"),
        ("addons=[rnd,rnd]", "twice"),
        ("addons=[rdn]", "Did you mean 'rnd'"),
        (f"algorithm={HERE}:MyPpo batch_size=3", "PPO cuts a rollout's 4 unrolls"),
        (f"algorithm={HERE}:MyDrq use_lstm=true", "Nothing in this run reads use_lstm"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(overrides, words):
    with pytest.raises(UserError, match=words):
        load(*overrides.split())


@pytest.mark.parametrize(
    ("fields", "decorate", "words"),
    [
        ({"batch_size": (int, 1)}, dataclass, "already a key"),
        ({"curiosity_size": (int, 1)}, dataclass, "already a key"),
        ({"folder": (Path, Path())}, dataclass, "must be a number, a bool"),
        ({"width": (int, 1)}, lambda plain: plain, "add @dataclass"),
        ({"width": (int, 1)}, dataclass(frozen=True), "plain dataclass"),
    ],
)
def test_settings_that_cannot_work_are_refused(fields, decorate, words):
    body = {key: default for key, (_, default) in fields.items()}
    body["__annotations__"] = {key: kind for key, (kind, _) in fields.items()}
    model = type("Mine", (AutoModel,), {"Settings": decorate(type("Settings", (), body))})
    with pytest.raises(UserError, match=words):
        load_config("debug", changes={"model": model, "addons": "examples.curiosity:Curiosity"})


def test_a_subclass_of_drq_trains_with_its_own_model(solo):
    small = "hidden_size=8 replay_warmup=100 batch_size=8 virtual_batch_size=8 total_steps=120"
    rows = solo.train(f"algorithm={HERE}:MyDrq", *small.split(), config="drq_pendulum")
    assert rows[-1]["model_version"] > 0
    assert type(elasticrl.load_model(solo.savedir)).__name__ == "DrqModel"


def test_a_loss_needs_no_measurements(solo):
    assert solo.train(f"algorithm={HERE}:Quiet", "total_steps=64")[-1]["model_version"] == 2


def test_a_policy_plays_without_its_algorithms_code(solo):
    solo.train("total_steps=32")
    saved = torch.load(solo.checkpoint)
    saved["flags"] |= {"algorithm": "gone:Algorithm", "addons": ["gone:Addon"], "gone_cost": 1}
    torch.save(saved, solo.checkpoint)
    assert len(elasticrl.load_run(solo.savedir).agent.evaluate(2)) == 2


def test_cfg_and_help_show_only_what_the_run_uses(capsys):
    run = ["train", "-cn", "debug", f"model={HERE}:Scaled", "addons=rnd"]
    assert main([*run, "--cfg"]) == 0
    used = yaml.safe_load(capsys.readouterr().out)
    assert {"scale", "rnd_reward", "discounting"} <= used.keys()
    assert not {"character", "ppo_clip", "e3b_reward", "nstep", "rms_alpha"} & used.keys()
    assert main([*run, "--help"]) == 0
    shown = capsys.readouterr().out
    assert "scale=2.0\n      How much larger." in shown
    assert "character=" not in shown


def test_a_component_and_its_own_key_can_be_swept_together(lab):
    sweeps = (f"model={HERE}:Scaled,{HERE}:Scaled", "scale=1,2", "total_steps=1")
    lab.cli("train", "-cn", "debug", "--multirun", *sweeps)
    assert [run.config.scale for run in elasticrl.load_runs(lab.folder)] == [1, 2]


def test_every_built_in_name_leads_somewhere():
    for kind in (*registry.KEYS, "switches", "migrations", "commands"):
        assert [point.load() for point in registry.built_in(kind)]
    for point in registry.built_in("settings"):
        assert settings_of(registry.load(*point.name.split("."))) == [point.load()]
    assert set(TASK_NAMES) <= set(registry.names("environments"))


def test_a_run_imports_no_game_that_it_does_not_play(tmp_path):
    code = (
        "import elasticrl, sys; elasticrl.train('debug', total_steps=1); print(list(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True
    )
    modules = set(ast.literal_eval(done.stdout.decode()))
    assert "elasticrl.runs" in modules
    assert not modules & {"nle", "ale_py", "elasticrl.control.drq", "elasticrl.atari.models"}
