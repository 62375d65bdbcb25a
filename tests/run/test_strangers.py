"""Someone else's policy is data."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import elasticrl
from elasticrl.errors import UserError
from tests.run.toys import HERE, RESTLESS

SAVETXT = {"name": "numpy:savetxt", "kwargs": {"fname": "victim", "X": [1]}}
HARMFUL = {
    "env.name": {"env": SAVETXT},
    "tasks": {"tasks": [SAVETXT]},
    "env.wrappers": {"env": {"wrappers": [{"name": "torch:save", "kwargs": {"f": "victim"}}]}},
    "env.kwargs.log_file": {"env": {"name": f"{HERE}:Restless", "kwargs": {"log_file": "victim"}}},
    "env.kwargs.fname": {"env": SAVETXT, "env.name": "CartPole-v1", "env.kwargs.fname": 1},
    "summary_file": {"model": f"{HERE}:Summarising", "summary_file": "victim"},
    "model": {"model": "script:Model"},
    "algorithm": {"algorithm": "script:Model"},
    "addons": {"addons": ["script:Model"]},
}


@pytest.fixture
def become_a_stranger(tmp_path, monkeypatch):
    return lambda: monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other"))


@pytest.fixture
def tampered(train, cli, tmp_path, monkeypatch):
    """Gives an export and a checkpoint with some settings replaced."""
    train("run", 32)
    cli("export", "run", "policy", "-n", 1)
    Path("victim").write_text("precious")
    Path("script.py").write_text("open('victim', 'w').close()\nclass Model: pass\n")
    monkeypatch.syspath_prepend(tmp_path)

    def tamper(changes):
        described = json.loads(Path("policy/config.json").read_text())
        checkpoint = torch.load("run/checkpoint.tar")
        for flags in (described["flags"], checkpoint["flags"]):
            flags |= changes | {"env": flags["env"] | changes.get("env", {})}
        Path("policy/config.json").write_text(json.dumps(described))
        torch.save(checkpoint, "theirs.tar")
        return "policy", "theirs.tar"

    yield tamper
    assert Path("victim").read_text() == "precious" and "script" not in sys.modules


@pytest.mark.parametrize("key", HARMFUL)
def test_nothing_that_it_names_is_called(cli, tampered, key):
    for path in tampered(HARMFUL[key]):
        if key in ("algorithm", "addons"):  # which playing does without
            cli("eval", path, "-n", 1)
            continue
        assert f"{key}=" in cli("eval", path, "-n", 1, status=2)
        assert f"{key}=" in cli("export", path, "again", status=2)
        with pytest.raises(UserError, match=key):
            elasticrl.load_model(path)
    assert f"{key}=" in cli("fork", "theirs.tar", "fork", "total_steps=64", status=2)


@pytest.mark.parametrize("key", ["env.name", "model"])
def test_nor_for_a_teacher(train, tampered, key):
    for path in tampered(HARMFUL[key]):
        teaching = ("addons=[kickstarting]", f"kickstarting_path={path}")
        assert f"{key}=" in train("pupil", 32, *teaching, status=2)


def test_a_warm_start_needs_only_the_model_to_be_harmless(train, tampered):
    for number, path in enumerate(tampered(HARMFUL["env.name"])):
        train(f"warm{number}", 32, f"warmstart_from_path={path}")
    for path in tampered(HARMFUL["model"]):
        assert "model=" in train("cold", 32, f"warmstart_from_path={path}", status=2)


@pytest.mark.parametrize(
    ("file", "name"),
    [("repo/lib.py", "repo.lib:Env"), ("repo/policy/mpe2/x_v1.py", "mpe2.x_v1:env")],
)
def test_nor_is_code_that_came_with_it(lab, tampered, file, name):
    tampered({"env": {"name": name}})
    shutil.copytree("policy", "repo/policy")
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).with_name("__init__.py").touch()
    Path(file).write_text("import gymnasium\nclass Env(gymnasium.Env): pass\nenv = Env")
    code = (
        "import sys, elasticrl; sys.path[:0] = ['repo/policy']; elasticrl.load_model('repo/policy')"
    )
    assert "Nothing of that was run" in lab.start("user", "-c", code).wait(status=1)


def test_a_stranger_reads_no_variable(cli, tampered):
    env = {"name": f"{HERE}:Restless", "kwargs": {"word": "${oc.env:HOME}"}}
    changes = {"env": env, "from_environment": [[["env", "kwargs", "word"], ""]]}
    for path in tampered(changes):
        assert "env.kwargs.word=" in cli("eval", path, "-n", 1, status=2)


def test_ones_own_function_loads_anywhere_and_a_stranger_names_it(train, cli, become_a_stranger):
    naming = f"env.name={HERE}:make_restless"
    train("run", 32, naming)
    cli("export", "run", "policy", "-n", 1)
    shutil.copy("run/checkpoint.tar", "copied.tar")
    for path in ("run", "policy", "copied.tar"):
        cli("eval", path, "-n", 1)
    become_a_stranger()
    for path in ("run", "policy", "copied.tar"):
        assert naming in cli("eval", path, "-n", 1, status=2)
        cli("eval", path, "-n", 1, naming)
    assert elasticrl.load_model("policy", env=f"{HERE}:make_restless")
    train("run", 64, naming)


def test_classes_that_are_made_for_their_part_load_unasked(train, cli, become_a_stranger):
    wrappers = "env.wrappers=[gymnasium.wrappers.TimeAwareObservation]"
    train("run", 32, RESTLESS, wrappers, "env.max_episode_steps=9", "env.kwargs.pay=2")
    become_a_stranger()
    cli("eval", "run", "-n", 1)
