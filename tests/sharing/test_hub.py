"""The real client, always in a process of its own, since it reads its endpoint once on import."""

import subprocess
import sys

import pytest

import elasticrl
from tests.integration.lab import ROOT
from tests.sharing.policies import untrained
from tests.sharing.stand_in_hub import StandInHub

PUSH = """
import pathlib, sys
from elasticrl.cli import exit_status_of
from elasticrl.sharing.hub import Repository

for name in sys.argv[1:]:
    def push():
        names = ["model.safetensors", "README.md", "replay.gif"]
        print(Repository(name, private="private" in name).push(pathlib.Path("policy"), names))
    print(exit_status_of(push), flush=True)
"""


@pytest.fixture
def hub():
    with StandInHub() as hub:
        yield hub


@pytest.fixture
def python(hub, tmp_path):
    (tmp_path / "policy").mkdir()
    for name in ("model.safetensors", "README.md", "private-notes.txt"):
        (tmp_path / "policy" / name).write_text(f"new {name}")

    def run(*arguments, **options):
        env = hub.environment(tmp_path / "home", **options) | {"PYTHONPATH": str(ROOT)}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def test_a_push_is_one_commit_of_the_exports_own_files(hub, python):
    old = {"replay.gif": b"old", "README.md": b"old", "LICENSE": b"theirs"}
    hub.repositories["lab/old"] = {"private": False, "files": old, "commits": 0}
    hub.repositories["lab/not-private"] = {"private": False, "files": {}, "commits": 0}
    done = python("-c", PUSH, "private-new", "lab/old", "lab/not-private", "a/b/c")

    sent = {"model.safetensors": b"new model.safetensors", "README.md": b"new README.md"}
    assert hub.repositories == {
        "tester/private-new": {"private": True, "files": sent, "commits": 1},
        "lab/old": {"private": False, "files": sent | {"LICENSE": b"theirs"}, "commits": 1},
        "lab/not-private": {"private": False, "files": {}, "commits": 0},
    }, done.stderr
    assert done.stdout.split()[0] == f"{hub.url}/tester/private-new"
    assert done.stdout.split()[-2:] == ["2", "2"]
    assert "exists and is public" in done.stderr
    assert "'a/b/c' cannot name a repository" in done.stderr


@pytest.mark.slow
def test_a_refused_token_is_explained_and_not_shown(hub, python):
    done = python("-c", PUSH, "lab/new", token="hf_wrong")
    (line,) = done.stderr.splitlines()
    assert (done.stdout, hub.repositories) == ("2\n", {})
    assert "Invalid credentials" in line
    assert "hf auth login" in line
    assert "hf_wrong" not in line


@pytest.mark.slow
def test_a_hub_that_is_down_is_explained(hub, python):
    hub.shutdown()
    hub.server_close()
    done = python("-c", PUSH, "lab/new")
    (line,) = done.stderr.splitlines()
    assert done.stdout == "1\n"
    assert f"Cannot push to lab/new at {hub.url}" in line
    assert "The export is in policy" in line


def test_a_missing_login_shows_before_the_checkpoint_is_read(python):
    done = python("-m", "elasticrl", "export", "absent.tar", "out", "--push", "lab/new", token="")
    assert done.returncode == 2
    assert "not logged in" in done.stderr


@pytest.mark.slow
def test_what_export_pushes_loads_elsewhere(hub, python, tmp_path):
    options = ("-n", "2", "--video", "mp4", "--push", "lab/pole")
    done = python("-m", "elasticrl", "export", untrained(tmp_path), "out", *options)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(f"Pushed to {hub.url}/lab/pole\n")
    files = hub.repositories["lab/pole"]["files"]
    assert sorted(files) == ["README.md", "config.json", "model.safetensors", "replay.mp4"]
    (fetched := tmp_path / "fetched").mkdir()
    for name, data in files.items():
        (fetched / name).write_bytes(data)
    assert elasticrl.load_model(fetched).state_dict()
