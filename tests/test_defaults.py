"""With no recipe, the environment chooses the settings."""

import statistics
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import elasticrl
from elasticrl import defaults
from elasticrl.cli import main
from elasticrl.config import load_config, shipped_configs
from elasticrl.defaults import load_settings
from elasticrl.errors import RunError, UserError
from elasticrl.models.auto import AutoModel
from elasticrl.run.folder import read_checkpoint
from elasticrl.run.format import contents
from tests.toys import Counter

BRIEF = {"ppo_epochs": 1, "num_actor_cpus": 0}
TEAM = "mpe2.simple_spread_v4:parallel_env"


def settings_for(env, *words):
    return load_settings(None, None, [f"env.name={env}", *words])


@pytest.mark.parametrize(
    ("env", "kind"),
    [
        ("Acrobot-v1", "discrete actions"),
        ("tests.toys:Counter", "discrete actions"),
        ("MiniGrid-Empty-5x5-v0", "discrete actions"),
        ("Pendulum-v1", "continuous actions"),
        ("CarRacing-v3", "images"),
        ("ALE/Breakout-v5", "Atari"),
        (TEAM, "teams"),
    ],
)
def test_the_family_or_the_spaces_choose(env, kind):
    config = settings_for(env)
    assert (config.env_defaults["for"], config.algorithm) == (kind, "ppo")
    assert config.log_interval_steps * 10 == config.total_steps <= 1e7


@pytest.mark.parametrize("words", [[], ["env.name=score"]])
def test_nethack_keeps_hihacks(words):
    config = load_settings(None, None, words)
    assert config.update_settings() == load_config("nethack", None, words).update_settings()
    assert (config.algorithm, config.batch_size, config.total_steps) == ("appo", 128, 1e10)


@pytest.mark.parametrize(("env", "recipe"), [("ALE/Pong-v5", "pong"), (TEAM, "simple_spread")])
def test_atari_and_teams_learn_as_their_recipes_do(env, recipe):
    def learning(config):
        apart = ("batch_size", "ppo_minibatch", "ppo_rollout", "total_steps", "env.", "adam_eps")
        shared = config.update_settings().items()
        sizes = config.minibatch_steps(), config.rollout_unrolls(), config.num_envs
        return sizes, {key: each for key, each in shared if not any(w in key for w in apart)}

    assert learning(settings_for(env)) == learning(load_config(recipe))


def test_a_short_file_takes_the_defaults_and_a_recipe_does_not(tmp_path):
    (short := tmp_path / "short.yaml").write_text("env: {name: Pendulum-v1}\nppo_clip: 0.3\n")
    assert load_settings(str(short)).update_settings() == (
        settings_for("Pendulum-v1", "ppo_clip=0.3").update_settings()
    )
    short.write_text("env: {name: Pendulum-v1}\nbatch_size: 64\n")
    with pytest.raises(UserError, match="ppo_minibatch_steps=64 in its place"):
        load_settings(str(short))
    for recipe in shipped_configs().glob("*.yaml"):
        assert load_settings(recipe.stem).update_settings() == (
            load_config(recipe.stem).update_settings()
        )


def test_a_default_gives_way_to_what_it_would_overrule():
    assert settings_for("CartPole-v1", "batch_size=4", "unroll_length=10").minibatch_steps() == 40
    assert settings_for("CartPole-v1", "batch_size=4").virtual_batch_size == 4
    assert not settings_for("CartPole-v1", "use_lstm=true").separate_baseline
    schedule = "schedules.adam_learning_rate=[[0,1e-3],[1e6,1e-4]]"
    assert not settings_for("CartPole-v1", schedule).anneal_learning_rate
    alone = settings_for("CartPole-v1", "actor_batch_size=1")
    assert alone.rollout_unrolls() * alone.unroll_length == 2048
    assert settings_for("CartPole-v1", "group=clip-${ppo_clip}").group == "clip-0.2"


class Maze(Counter):
    defaults = {"seed": 5}  # noqa: RUF012

    def __init__(self, password=None):
        super().__init__()
        if password:
            raise ValueError(f"cannot log in with {password}")


class Wide(AutoModel):
    @dataclass
    class Settings(AutoModel.Settings):
        hidden_size: int = 512


def test_ones_own_components_keep_their_settings_and_their_secrets():
    config = settings_for(f"{__name__}:Maze", f"model={__name__}:Wide")
    assert (config.algorithm, config.seed, config.hidden_size) == ("ppo", None, 512)
    with pytest.raises(RunError) as raised:
        settings_for(f"{__name__}:Maze", "env.kwargs.password=hunter22")
    assert "hunter22" not in str(raised.value)


@pytest.mark.parametrize(
    ("theirs", "ours"), [("gamma", "discounting"), ("n_steps", "unroll_length")]
)
def test_another_trainers_key_is_answered_with_ours(theirs, ours):
    with pytest.raises(UserError, match=f"Did you mean '{ours}'"):
        settings_for("CartPole-v1", f"{theirs}=1")


def test_batch_size_is_refused_where_steps_count_instead():
    with pytest.raises(UserError, match="batch_size, which is for ppo_minibatch_steps=null"):
        load_settings("ppo_mujoco", None, ["batch_size=256"])


def test_python_and_the_command_line_make_one_run_which_says_what_it_chose(solo, capsys):
    run = elasticrl.train(env="Pendulum-v1", total_steps=2048, **BRIEF)
    assert "those for continuous actions. It trains with ppo for 2,048" in capsys.readouterr().err
    assert run.savedir.name == "Pendulum-v1"
    words = [f"{key}={value}" for key, value in BRIEF.items()]
    assert main(["train", "env.name=Pendulum-v1", "total_steps=2048", *words]) == 0
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(UserError, match="ppo_epochs was 1"):
        elasticrl.train(env="Pendulum-v1", total_steps=2048)


def test_a_stored_run_keeps_the_defaults_that_it_began_with(solo, monkeypatch):
    first = elasticrl.train(env="CartPole-v1", total_steps=2048, **BRIEF).config
    later = defaults.VECTORS | {"hidden_size": 8, "discounting": 0.5, "gae_lambda": 0.1}
    monkeypatch.setattr(defaults, "VECTORS", later)
    resumed = elasticrl.train(env="CartPole-v1", total_steps=4096, **BRIEF)
    assert [change["key"] for change in resumed.changes] == ["total_steps"]
    assert resumed.config.discounting == first.discounting
    assert settings_for("CartPole-v1", "group=new").discounting == 0.5


def rewritten(savedir, change):
    saved = read_checkpoint(savedir)
    change(saved["flags"])
    torch.save(contents(saved["learner_state"], saved["flags"]), Path(savedir, "checkpoint.tar"))


def test_a_run_from_before_there_were_any_resumes_with_hihacks(solo):
    sizes = {"batch_size": 4, "virtual_batch_size": 4, "actor_batch_size": 4, "num_actor_cpus": 0}
    Path("old.yaml").write_text("batch_size: 128\nvirtual_batch_size: 128")
    elasticrl.train("old.yaml", env="CartPole-v1", total_steps=128, savedir="run", **sizes)
    rewritten("run", lambda flags: flags.pop("env_defaults"))
    run = elasticrl.train(env="CartPole-v1", total_steps=256, savedir="run", **sizes)
    assert (run.config.algorithm, run.config.discounting) == ("appo", 0.999)
    assert [change["key"] for change in run.changes] == ["total_steps"]


@pytest.mark.slow
def test_each_job_of_a_grid_keeps_its_own(lab):
    sizes = "env.name=CartPole-v1 batch_size=4 virtual_batch_size=4 num_actor_cpus=0 savedir=grid"
    grid = ["-m", "elasticrl.experiment", "-m", *sizes.split(), "appo_clip_policy=0.1,0.2"]
    lab.start("old", *grid, "--config-name=debug", "total_steps=64").wait()
    assert (
        lab.start("new", *grid, "total_steps=5000", "hidden_size=16").wait().count("Resumed") == 2
    )


def test_stored_defaults_name_no_code(solo):
    elasticrl.train(env="CartPole-v1", total_steps=2048, savedir="run", **BRIEF)
    rewritten("run", lambda flags: flags["env_defaults"].update(addons=["a:B"], model="c:D"))
    config = settings_for("CartPole-v1", "savedir=run")
    assert (config.addons, config.model) == ([], "auto")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "least"),
    [
        ({"env": "CartPole-v1", "total_steps": 1e5}, 490),
        ({"env": "Pendulum-v1", "total_steps": 2e5}, -250),
    ],
)
def test_they_learn(solo, settings, least):
    run = elasticrl.train(seed=1, **settings)
    assert statistics.fmean(run.agent.evaluate(64, seed=1)) >= least
