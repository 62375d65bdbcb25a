"""What is published holds no secret, and nothing holds the value of a variable."""

from pathlib import Path

import pytest

import elasticrl
from elasticrl.privacy import is_secret
from elasticrl.saved import load_agent
from tests.reporting.conftest import private_wandb  # noqa: F401
from tests.reporting.readback import wandb_runs
from tests.run.toys import HERE, RESTLESS

SECRET = "hunter2hunter2"


def holders(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        *((key, "x", True) for key in ("password", "apiKey", "AUTH_TOKEN", "client-secret")),
        *((key, "hunter2", True) for key in ("token", "secret", "db_pass", "token_value", "jwt")),
        ("api_key", 918273645, True),
        ("openai_key", "abcDEF123456", True),
        ("options", ["--password", "x"], True),
        ("login", "bob:pw@db/x", True),
        *(
            ("reward_per_pass", 10, False),
            ("goal_token", "A", False),
            ("info_key", "success", False),
        ),
        ("pin", 1234, True),
        ("database", "postgres://me:pw@db/x", True),
        ("secret", 7, False),
        *((key, "x", False) for key in ("key", "pad_token", "passenger", "author")),
    ],
)
def test_what_counts_as_one(key, value, expected):
    assert is_secret(key, value) is expected


@pytest.mark.parametrize(
    "setting",
    [
        f"env.kwargs.password={SECRET}",
        f"env.kwargs.login={{user:me,api_key:{SECRET}}}",
        f"tasks=[{{label:one,kwargs:{{token:{SECRET}}}}}]",
    ],
)
def test_exports_tables_and_job_scripts(train, cli, setting):
    said = train("grid/run", 32, RESTLESS, setting)
    train("grid/other", 32, RESTLESS, setting.replace(SECRET, "another"))
    said += cli("export", "grid/run", "policy", "-n", 1)
    said += cli("table", "grid", "--metric", "total_loss")
    said += cli("sbatch", "--dry", "-cn", "debug", RESTLESS, setting)
    assert SECRET not in said and not holders("policy")
    assert holders("grid/run") and {path.suffix for path in holders("grid/run")} == {".tar"}


def test_an_environments_error_does_not_quote_it(train, monkeypatch):
    monkeypatch.setenv("WORD", f"{SECRET[::-1]}")
    arguments = f"env.kwargs.password={SECRET}", "env.kwargs.word=${oc.env:WORD}"
    said = train("run", 32, f"env.name={HERE}:Leaky", *arguments, status=1)
    said += next(Path("run").glob("peers/*/peer.log")).read_text()
    assert "lost {" in said and SECRET not in said and SECRET[::-1] not in said


def test_a_variable_is_read_as_its_parameter_needs(train, monkeypatch):
    monkeypatch.setenv("PAY", "2.5")
    train("run", 32, RESTLESS, "env.kwargs.pay=${oc.env:PAY}")
    monkeypatch.delenv("PAY")
    assert load_agent("run").config.env.kwargs == {"pay": 2.5}


def test_ones_own_run_still_has_it(train):
    train("run", 32, RESTLESS, f"env.kwargs.password={SECRET}")
    env = elasticrl.load_run("run").agent.task.create_env()
    assert env.unwrapped.others == {"password": SECRET}


@pytest.mark.slow
def test_wandb(train, tmp_path):
    trackers = ("wandb=true", "wandb_artifact=true", "tracker_timeout=90")
    train("run", 32, RESTLESS, f"env.kwargs.password={SECRET}", *trackers, f"group={'g' * 150}a")
    (offline,) = wandb_runs(tmp_path / "run")
    assert offline.of_kind("artifact") and offline.config["env"]["name"]
    assert not holders("wandb-home")
    assert {path.parent.name for path in holders("run")} == {"run"}
    train("other", 32, *trackers, f"group={'g' * 150}b")
    groups = {each.run.run_group for each in wandb_runs(tmp_path)}
    assert len(groups) == 2 and max(map(len, groups)) <= 128


@pytest.mark.parametrize(
    "setting", ["env.kwargs.word=${oc.env:WORD}", "tasks=[{kwargs:{word:'${oc.env:WORD}'}}]"]
)
def test_a_variable_is_saved_as_written_and_read_again(train, cli, monkeypatch, setting):
    monkeypatch.setenv("WORD", SECRET)
    said = train("run", 32, RESTLESS, setting) + train("run", 64, RESTLESS, setting)
    said += cli("export", "run", "policy", "-n", 1) + cli("fork", "run", "fork", "total_steps=96")
    said += cli("sbatch", "--dry", "-cn", "debug", RESTLESS, setting)
    assert SECRET not in said and not holders(".")
    assert "${oc.env:WORD}" in Path("policy/config.json").read_text()
    monkeypatch.setenv("WORD", "new")
    for path in ("run", "policy", "fork"):
        config = load_agent(path).config
        assert (config.tasks[0]["kwargs"] if config.tasks else config.env.kwargs) == {"word": "new"}
    monkeypatch.delenv("WORD")
    assert "WORD" in cli("eval", "run", status=2)


def test_nor_does_a_replay_hold_its_value(cli, monkeypatch):
    monkeypatch.setenv("WORD", SECRET)
    command = f"""train -cn drq_pendulum env.name={HERE}:Smooth env.kwargs.word=${{oc.env:WORD}}
        savedir=run hidden_size=8 feature_dim=4 replay_warmup=100 batch_size=8 virtual_batch_size=8
        """.split()
    cli(*command, "total_steps=120")
    assert "Took up a replay" in cli(*command, "total_steps=200")
    assert not holders(".")
