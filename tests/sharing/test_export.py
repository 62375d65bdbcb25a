import json
import shlex
import socket

import pytest
import torch
import yaml
from safetensors.torch import load_file

import elasticrl
from elasticrl.cli import main
from elasticrl.config import load_config
from elasticrl.errors import UserError
from elasticrl.run.folder import read_checkpoint, read_weights
from elasticrl.saved import load_agent
from elasticrl.sharing.flags import public_flags
from tests.sharing.policies import HERE, PAINTER, evaluated, refusal, untrained


def export(checkpoint, folder, *arguments):
    assert main(["export", str(checkpoint), str(folder), "-n", "3", *arguments]) == 0
    return folder


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def assert_same_weights(one, other):
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


@pytest.fixture
def exported(tmp_path):
    return export(untrained(tmp_path), tmp_path / "policy")


@pytest.mark.slow
def test_a_trained_policy_loads_wherever_a_checkpoint_does(solo, tmp_path, capsys):
    solo.train("total_steps=200", "use_lstm=true", "normalize_observations=true", "hidden_size=8")
    weights = solo.state()["model"]
    folder = export(solo.savedir, tmp_path / "policy")
    assert names_in(folder) == ["README.md", "config.json", "model.safetensors"]
    assert_same_weights(load_file(folder / "model.safetensors"), weights)
    assert_same_weights(elasticrl.load_model(folder).state_dict(), weights)
    assert_same_weights(read_weights(folder / "model.safetensors")[0], weights)
    scores = [evaluated(capsys, path, "-n", 4, "--seed", 1) for path in (folder, solo.savedir)]
    assert scores[0] == scores[1]

    solo.savedir, solo.checkpoint = tmp_path / "warm", tmp_path / "warm/checkpoint.tar"
    teacher = ("use_kickstarting=true", f"kickstarting_path={folder}")
    rows = solo.train(
        "total_steps=32", "adam_learning_rate=1e-12", f"warmstart_from_path={folder}", *teacher
    )
    learnt = {name for name, _ in elasticrl.load_model(folder).named_parameters()}
    for name in learnt:
        torch.testing.assert_close(solo.state()["model"][name], weights[name])
    assert any(row["global/kickstarting_loss"] is not None for row in rows)
    assert load_agent(export(solo.savedir, tmp_path / "student")).config.hidden_size == 8


def test_the_cards_command_gives_the_cards_score(tmp_path, capsys, monkeypatch):
    folder = export(untrained(tmp_path), tmp_path / "policy", "--license", "mit", "--seed", "7")
    _, header, body = (folder / "README.md").read_text().split("---\n", 2)
    metadata = yaml.safe_load(header)
    (command,) = (line for line in body.splitlines() if line.startswith("elasticrl eval"))
    monkeypatch.chdir(folder)
    score = evaluated(capsys, *shlex.split(command)[2:])["mean_return"]
    assert metadata["model-index"][0]["results"][0]["metrics"][0]["value"] == score
    assert metadata["license"] == "mit"
    assert f"**{score:.2f}**" in body
    assert "12,345 steps" in body


def test_nothing_of_the_authors_machine_is_exported(tmp_path, capsys):
    private = (
        *("connect=secret-host:4431", "advertise_host=secret-host", "entity=secret-team"),
        *("savedir=secret/run", "best_metric=secret"),
        *("use_kickstarting=true", "kickstarting_path=secret.tar", "device=cuda:3"),
        *("env.kwargs.levels=[/secret/a]", "env.kwargs.server='secret-host:80'"),
        *("env.kwargs.site='https://secret.invalid'", "env.kwargs.motto='a/b ``` c'"),
    )
    folder = export(untrained(tmp_path, PAINTER, *private), tmp_path / "policy")
    assert (
        "Left out, as secret or pointing into this machine: env.kwargs.levels"
        in capsys.readouterr().err
    )
    for file in folder.iterdir():
        for word in ("secret", str(tmp_path), socket.gethostname() + "-", "cuda:3"):
            assert word.encode() not in file.read_bytes(), file.name
    assert load_agent(folder).config.env.kwargs == {"motto": "a/b ``` c"}
    card = (folder / "README.md").read_text()
    assert f"Loading imports `{HERE}`" in card
    assert "````yaml" in card
    assert main(["eval", str(folder), "-n", "1"]) == 0
    assert "exported without env.kwargs.levels" in capsys.readouterr().err


def test_nor_are_nethacks_files():
    private = "dataset_path=secret db_filename=secret.db pt_lstm_hs=true pt_lstm_hs_path=secret.tar"
    flags, _ = public_flags(load_config(overrides=[*private.split(), "atlas_path=secret.npy"]))
    assert "crop_dim" in flags and "secret" not in str(flags)


def test_a_task_list_is_exported_unless_it_points_into_the_machine(tmp_path):
    tasks = [{"name": f"{HERE}:Paint-v0", "kwargs": {"level": "a"}}]
    checkpoint = untrained(tmp_path, f"tasks=[{{name:'{HERE}:Paint-v0',kwargs:{{level:a}}}}]")
    folder = export(checkpoint, tmp_path / "policy")
    assert load_agent(folder).config.tasks == tasks
    assert f"Loading imports `{HERE}`" in (folder / "README.md").read_text()

    checkpoint = untrained(tmp_path, PAINTER, "tasks=[{kwargs:{level:/secret/a}}]")
    described = (export(checkpoint, tmp_path / "private") / "config.json").read_text()
    assert json.loads(described)["withheld"] == ["tasks"]
    assert "secret" not in described


def test_numbers_as_keys_and_tuples_reach_an_exports_environment(solo, tmp_path):
    solo.train(
        "env.name=tests.puzzles:Tariff", "env.kwargs={prices:{0:5},shape:[]}", "total_steps=1"
    )
    assert load_agent(export(solo.savedir, tmp_path / "policy")).evaluate(2) == [5, 5]


def test_tied_weights_are_exported(tmp_path):
    checkpoint = untrained(tmp_path, f"model={HERE}:Tied")
    model = elasticrl.load_model(export(checkpoint, tmp_path / "policy"))
    assert_same_weights(model.state_dict(), read_weights(checkpoint)[0])


@pytest.mark.slow
def test_a_nethack_model_keeps_its_shape_and_its_atlas(tmp_path):
    settings = ("crop_dim=17", "cdgpt5_xxl_decoder=false", "num_actor_cpus=0")
    checkpoint = untrained(tmp_path, *settings, "env.max_episode_steps=3", config="nethack")
    model = elasticrl.load_model(export(checkpoint, tmp_path / "policy"))
    assert "screen.atlas" in model.state_dict()
    assert_same_weights(model.state_dict(), read_weights(checkpoint)[0])


def test_only_overwrite_replaces_files_and_only_its_own(tmp_path, capsys):
    checkpoint = untrained(tmp_path, PAINTER)
    folder = export(checkpoint, tmp_path / "policy", "--video", "gif")
    assert "(replay.gif)" in (folder / "README.md").read_text()
    (folder / "notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    assert "--overwrite" in refusal(capsys, "export", checkpoint, folder)
    failing = ("--overwrite", "--video=gif", "env.kwargs.broken=true")
    assert "out of paint" in refusal(capsys, "export", checkpoint, folder, *failing, status=1)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    export(folder, folder, "--overwrite")
    assert names_in(folder) == ["README.md", "config.json", "model.safetensors", "notes.txt"]


def test_places_that_will_not_do_are_refused(tmp_path, capsys):
    checkpoint = untrained(tmp_path, PAINTER).rename(tmp_path / "checkpoint.tar")
    assert "a run's own folder" in refusal(capsys, "export", checkpoint, tmp_path)
    assert "Cannot write to" in refusal(capsys, "export", checkpoint, checkpoint / "policy")
    assert "--push" in refusal(capsys, "export", checkpoint, tmp_path / "policy", "--private")
    failing = ("--video=gif", "env.kwargs.broken=true")
    refusal(capsys, "export", checkpoint, tmp_path / "policy", *failing, status=1)
    assert names_in(tmp_path) == ["checkpoint.tar"]


def described(**changes):
    return lambda data: json.dumps(json.loads(data) | changes).encode()


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("model.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com", "git lfs pull"),
        ("model.safetensors", None, "model.safetensors: No such file"),
        ("config.json", None, "config.json: No such file"),
        ("config.json", lambda data: data[:50], "not JSON"),
        ("config.json", lambda _: b'{"model_type": "bert"}', "not written by"),
        ("config.json", described(elasticrl_export_format=2), "format 2.*Upgrade"),
        ("config.json", described(flags=None), "lacks 'flags'"),
    ],
)
def test_a_spoilt_export_is_explained(exported, name, spoil, message):
    file = exported / name
    if spoil:
        file.write_bytes(spoil(file.read_bytes()))
    else:
        file.unlink()
    with pytest.raises(UserError, match=message):
        read_checkpoint(exported)
