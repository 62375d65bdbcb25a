import pytest
import yaml

from elasticrl.config import load_config, shipped_configs, yaml_files
from elasticrl.errors import UserError
from tests.shared_data import reference

CLEAN = """\
model: auto
total_steps: 1000000000
adam_learning_rate: 0.0003
use_lstm: true
connect: "[::1]:4431"
savedir: HOME/my runs
env:
  name: CartPole-v1
"""


def load(*overrides):
    return load_config("debug", None, overrides)


def load_text(folder, text, *overrides, encoding="utf-8"):
    (folder / "mine.yaml").write_bytes(text.encode(encoding))
    return load_config("mine", str(folder), ["local_name=peer", *overrides])


@pytest.mark.parametrize("path", sorted(shipped_configs().glob("*.yaml")), ids=lambda p: p.stem)
def test_shipped_configs_load_into_a_folder_of_their_own(path):
    assert load_config(path.stem).savedir.endswith(f"/runs/elasticrl/{path.stem}")


def test_the_default_config_is_the_defaults():
    assert load_config(overrides=["local_name=peer"]) == load_config(
        None, None, ["local_name=peer"]
    )


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("total_steps=1e9", 10**9),
        ("total_steps=10_000", 10_000),
        ("connect=[::1]:4431", "[::1]:4431"),
        ("connect=null", None),
        ("use_lstm=True", True),
        ("+separate_baseline=true", True),
        ("appo_clip_policy=null", None),
        ("num_actor_cpus=auto", "auto"),
        ("group=@", "@"),
        ("group=007", "007"),
        ("group=a b,c=(d) é;$HOME", "a b,c=(d) é;$HOME"),
        ("group='quoted, as Hydra likes'", "quoted, as Hydra likes"),
        ("group=${project}-1", "elasticrl-1"),
    ],
)
def test_overrides(override, value):
    actual = getattr(load(override), override.partition("=")[0].lstrip("+"))
    assert (actual, type(actual)) == (value, type(value))


def test_environment_arguments_need_no_plus():
    config = load("env.kwargs.size=3", "env.kwargs.keys=[a,b]", "env.kwargs.deep.rate=1e-2")
    assert config.env.kwargs == {"size": 3, "keys": ["a", "b"], "deep": {"rate": 0.01}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("batchsize=3", "Unknown key 'batchsize'. Did you mean 'batch_size'?"),
        ("env.nmae=x", "Did you mean 'env.name'?"),
        ("env=CartPole-v1", "env.name=CartPole-v1"),
        ("batch_size=0", "batch_size must be above 0"),
        ("batch_size=1.5", "batch_size must be a whole number"),
        ("batch_size=true", "batch_size must be a whole number"),
        ("batch_size=4,8", "--multirun"),
        ("discounting=nan", "discounting must be a number"),
        ("discounting=1.5", "between 0 and 1"),
        ("num_actor_cpus=many", "a whole number or auto"),
        ("num_actor_cpus=9", "actor_batch_size"),
        ("virtual_batch_exact=true virtual_batch_size=6", "multiple of batch_size"),
        ("connect=nowhere", "nowhere"),
        ("device=gpu", "device must be"),
        ("savedir=${nothing}", "savedir"),
        ("cartpole", "key=value"),
        ("behavioural_clone=true", "supervised_loss"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(overrides, message):
    with pytest.raises(UserError) as caught:
        load(*overrides.split())
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_an_unknown_config_gets_the_nearest_name():
    with pytest.raises(UserError, match="Did you mean 'cartpole'"):
        load_config("cartpol")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("model:", "\ufeffmodel:"),
        ("1000000000", "1e9"),
        ("1000000000", "1_000_000_000"),
        ("0.0003", "3e-4"),
        ("true", "True"),
        ("HOME", "~"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_run(tmp_path, monkeypatch, old, new):
    monkeypatch.setenv("HOME", str(tmp_path))
    clean = load_text(tmp_path, CLEAN.replace("HOME", str(tmp_path)))
    assert load_text(tmp_path, CLEAN.replace(old, new).replace("HOME", str(tmp_path))) == clean


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("batchsize: 3", "utf-8", "Did you mean 'batch_size'"),
        ("env:\n\tname: x", "utf-8", "line 2"),
        ("seed: 1\nseed: 2", "utf-8", "duplicate key seed"),
        ("connect: [::1]:4431", "utf-8", "line 1"),
        ("seed: 1", "utf-16", "UTF-8"),
        ("", "utf-8", "holds no settings"),
        ("- seed", "utf-8", "mine.yaml"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, encoding, message):
    with pytest.raises(UserError, match=message):
        load_text(tmp_path, text, encoding=encoding)


def test_a_file_can_build_on_a_shipped_config(tmp_path):
    config = load_text(tmp_path, "defaults: [debug, _self_]\nunroll_length: 3")
    assert (config.hidden_size, config.unroll_length, config.group) == (16, 3, "mine")


def test_hihacks_own_file_loads(tmp_path):
    flags = reference("checkpoint_layout")["checkpoint"]["flags"] | {"savedir": None}
    flags["hydra"] = {
        "run": {"dir": "${localdir}"},
        "job_logging": {"formatters": {"simple": {"format": "${log_fmt}"}}},
    }
    config = load_text(tmp_path, yaml.safe_dump(flags), "connect=null", "rms_alpha=0.5")
    assert config.localdir.endswith("/hihack_test/hihack_test/peers/peer")
    assert config.log_fmt.startswith("[%(levelname)s:peer ")
    assert config.keys_set_in_vain() == ["rms_alpha"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "a: ???\nb: ${c}\nc: '1.10'\nd: 1.10\ne: [no, null, {1: 2}]\nf: {}\n",
        "a: &first {b: 1e3}\nc: {<<: *first, d: '\\${e}'}\n",
        "# @package env\nname: CartPole-v1\n",
        "hydra: {job: {name: mine}}\nseed: 1\n",
        "defaults: [debug, _self_]\nseed: 1\n",
    ],
)
def test_a_file_reads_the_same_when_hydra_is_spared(tmp_path, monkeypatch, text):
    (file := tmp_path / "mine.yaml").write_text(text)
    spared = yaml_files.composed(file)
    monkeypatch.setattr(yaml_files, "_needs_hydra", lambda *_: True)
    assert spared == yaml_files.composed(file)
