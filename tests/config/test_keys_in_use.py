"""A run has the core's keys and its components'. Any other that the user gives is an error."""

import logging
import pickle
from dataclasses import dataclass

import pytest

import elasticrl
from elasticrl.algorithms.impala import Impala
from elasticrl.cli import main
from elasticrl.config import load_config
from elasticrl.errors import UserError
from elasticrl.saved import load_agent
from elasticrl.sweep.plan import read_plan
from tests.config.test_loading import load, load_text


class Stepping(Impala):
    @dataclass
    class Settings:
        nstep: str = "mine"


@pytest.mark.parametrize(
    ("recipe", "given", "reader"),
    [
        ("cartpole", "ppo_clip=0.2", "algorithm=ppo"),
        ("cartpole", "crop_dim=3", "model=CDGPT5"),
        ("cartpole", "character=@", "env.name=challenge"),
        ("cartpole", "rnd_reward=1", "addons=rnd"),
        ("cartpole", "kickstarting_path=teacher", "addons=kickstarting"),
        ("cartpole", "rms_alpha=0.5", "optimizer=rmsprop"),
        ("cartpole", "optimizer=rmsprop adam_beta1=0.5", "optimizer=adam"),
        ("cartpole", "algorithm=impala appo_clip_policy=0.5", "algorithm=appo"),
        ("ppo_pendulum", "lambda_=0.5", "algorithm=appo"),
        ("drq_pendulum", "use_lstm=true", "model=auto"),
        ("drq_pendulum", "unroll_length=4", "algorithm=appo"),
        ("nethack_small", "crop_dim=18", "model=CDGPT5"),
        ("nethack", "hidden_size=8", "model=auto"),
        ("debug", "model=CDGPT5 reward_depth=1", "NetHack's tasks"),
    ],
)
def test_a_key_that_nothing_reads_says_what_would(recipe, given, reader):
    key = given.split()[-1].partition("=")[0]
    with pytest.raises(UserError, match=f"Nothing in this run reads {key}, .*{reader}"):
        load_config(recipe, None, given.split())


def test_so_it_is_from_python_in_a_file_and_for_a_stored_run(solo, tmp_path):
    solo.train("total_steps=32")
    for attempt in (
        lambda: elasticrl.train("debug", ppo_clip=0.5),
        lambda: load_text(tmp_path, "defaults: [debug, _self_]\nppo_clip: 0.5"),
        lambda: load_agent(solo.savedir, ["ppo_clip=0.5"]),
    ):
        with pytest.raises(UserError, match="Nothing in this run reads ppo_clip"):
            attempt()


def test_keys_that_come_with_a_component_go_with_it(tmp_path):
    assert not hasattr(load_config("cartpole", None, ["algorithm=ppo"]), "appo_clip_policy")
    assert not hasattr(
        load_text(tmp_path, "defaults: [cartpole, _self_]\nalgorithm: ppo"), "lambda_"
    )
    own = "defaults: [debug, _self_]\nalgorithm: ppo\nppo_clip: 0.5"
    assert not hasattr(load_text(tmp_path, own, "algorithm=appo"), "ppo_clip")
    assert load_text(tmp_path, "ppo_clip: 0.5", "algorithm=ppo").ppo_clip == 0.5


def test_peers_agree_only_on_what_they_use():
    assert not {"ppo_clip", "nstep", "character", "rms_alpha"} & {*load().update_settings()}
    assert "rms_alpha" in load("optimizer=rmsprop").update_settings()


def test_a_key_of_a_component_that_is_not_in_use_is_free():
    assert load_config("debug", changes={"algorithm": Stepping, "lambda_": 0.5}).nstep == "mine"


def test_a_switch_brings_its_component_or_is_off():
    assert load("use_kickstarting=true", "kickstarting_path=a").kickstarting_loss == 1
    assert not hasattr(load("use_kickstarting=false", "supervised_loss=0"), "dataset")


def test_hihacks_command_lines_may_give_any_of_its_keys():
    words = "exp_set=2G ttyrec_cpus=4 num_attention_heads=8 rms_alpha=0.5 normalize_reward=true"
    assert load_config(None, None, words.split()).keys_set_in_vain() == [
        "normalize_reward",
        "rms_alpha",
    ]


def test_the_environment_gives_the_default_model():
    models = [load_config(None, None, [f"env.name={n}"]).model for n in ("score", "CartPole-v1")]
    assert models == ["CDGPT5", "auto"]
    assert load_config(overrides=["env.name=CartPole-v1"]).model == "auto"  # as peers are told


def test_a_component_may_be_named_by_a_reference(monkeypatch):
    monkeypatch.setenv("WHICH", "ppo")
    assert load("algorithm=${oc.env:WHICH}", "ppo_clip=0.5").ppo_clip == 0.5
    assert load_config(None, None, ["env.name=${group}", "group=score"]).model == "CDGPT5"


def test_a_schedule_counts_as_its_key():
    schedule = "schedules.ppo_clip=[[0,0.2],[9,0.1]]"
    with pytest.raises(UserError, match="Nothing in this run reads ppo_clip"):
        load(schedule)
    assert load(schedule, "~ppo_clip").schedules == {}


def test_in_a_grid_it_is_enough_that_one_job_reads_it(solo, capsys, monkeypatch):
    for name, value in {"handlers": [], "level": logging.root.level}.items():
        monkeypatch.setattr(logging.root, name, value)  # Hydra's would outlast this test's streams
    grid = ["train", "-cn", "debug", "-m", "total_steps=1", "savedir=grid", "ppo_clip=0.5"]
    assert main([*grid, "seed=1,2"]) == 2
    assert "Nothing in this run reads ppo_clip" in capsys.readouterr().err
    assert main([*grid, "algorithm=appo,ppo"]) == 0
    assert [getattr(run.config, "ppo_clip", 0) for run in elasticrl.load_runs("grid")] == [0, 0.5]


def test_and_in_a_sweep(tmp_path):
    (file := tmp_path / "sweep.yaml").write_text(
        text := "config_name: debug\nspace:\n  ppo_epochs: {low: 1.0, high: 4.0}\n"
    )
    with pytest.raises(UserError, match="Nothing in this run reads ppo_epochs"):
        read_plan(file)
    file.write_text(f"{text}  algorithm: [appo, ppo]")
    plan = read_plan(file)
    assert type(plan.space["ppo_epochs"].low) is int
    assert load(*plan.arguments({"algorithm": "appo", "ppo_epochs": 2})[1:]).algorithm == "appo"


def test_yml_is_a_yaml_file_too(tmp_path):
    (tmp_path / "base.yml").write_text("defaults: [debug, _self_]\nseed: 7")
    (tmp_path / "mine.yml").write_text("defaults: [base, _self_]\nunroll_length: 3")
    for name, folder in (("mine", str(tmp_path)), (str(tmp_path / "mine.yml"), None)):
        config = load_config(name, folder)
        assert (config.seed, config.unroll_length, config.group) == (7, 3, "mine")


def test_settings_can_be_pickled():
    config = load(f"algorithm={__name__}:Stepping", "addons=rnd")
    again = pickle.loads(pickle.dumps(config))
    assert again == config and again.component("algorithms", again.algorithm) is Stepping
