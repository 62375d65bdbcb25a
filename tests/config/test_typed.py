"""A value means what was typed, or the message says why that cannot be known."""

import pytest
import torch

from elasticrl.config import load_config
from elasticrl.errors import UserError
from elasticrl.run.folder import read_checkpoint
from tests.config.test_loading import load, load_text


def make(
    flag=True,
    count=1,
    rate=0.5,
    mode="fast",
    tag: str = "",
    size=None,
    names: list[str] = (),
    **others,
):
    """Only its signature matters."""


ENV = "tests.config.test_typed:make"


def from_both(tmp_path, name, text):
    """Loaders of this argument, from the command line and from a file."""
    lines = f"env:\n  name: {ENV}\n  kwargs:\n    {name}: {text}\n"
    return (
        lambda: load(f"env.name={ENV}", f"env.kwargs.{name}={text}").env.kwargs[name],
        lambda: load_text(tmp_path, lines).env.kwargs[name],
    )


@pytest.mark.parametrize(
    ("name", "text", "meant"),
    [
        ("flag", "no", False),
        ("flag", "Off", False),
        ("flag", "YES", True),
        ("flag", "False", False),
        ("flag", "None", None),
        ("count", "010", 10),
        ("count", "1e3", 1000),
        ("count", "none", None),
        ("rate", "1.10", 1.1),
        ("rate", "inf", float("inf")),
        ("mode", "no", "no"),
        ("mode", "none", "none"),
        ("mode", "1e-3", 0.001),
        ("tag", "1.10", "1.10"),
        ("tag", "1", "1"),
        ("tag", "1.5", "1.5"),
        ("names", "[7,1.10,no,a]", ["7", "1.10", "no", "a"]),
        ("other", "[1.10,'1',{a: 'b,c'},[]]", [1.1, "1", {"a": "b,c"}, []]),
        ("other", "{0.10: a}", {0.1: "a"}),
        ("tag", "007", "007"),
        ("tag", "(a)", "(a)"),
        ("size", "(3,4)", [3, 4]),
        ("size", "[None,1e1]", [None, 10.0]),
        ("other", "12:30", "12:30"),
        ("other", "'no'", "no"),
        ("other", "'None'", "None"),
    ],
)
def test_an_argument_is_read_as_its_parameter_needs(tmp_path, name, text, meant):
    for read in from_both(tmp_path, name, text):
        assert repr(read()) == repr(meant)


@pytest.mark.parametrize(
    ("name", "text", "source", "message"),
    [
        ("other", "no", 0, "env.kwargs.other is no, which could be text or false"),
        ("flag", "'no'", 0, "the text 'no', which Python takes for true"),
        ("other", "[on]", 0, "could be text or true"),
        ("other", "010", 1, "could be text or 10. Write '010' for the text"),
        ("mode", "1.10", 0, "could be text or a number"),
        ("mode", "1.10", 1, "could be text or a number"),
    ],
)
def test_a_word_that_stays_in_doubt_is_refused(tmp_path, name, text, source, message):
    with pytest.raises(UserError, match=message):
        from_both(tmp_path, name, text)[source]()


def test_the_lake_is_not_slippery():
    lake = ("env.name=FrozenLake-v1", "tasks=[{kwargs:{is_slippery:off}}]")
    config = load(*lake, "env.kwargs.is_slippery=no")
    assert config.env.kwargs == config.tasks[0]["kwargs"] == {"is_slippery": False}


@pytest.mark.parametrize("text", ["1.10", "010", "12:30", "no", "1e3", "0x10", "1_000", "True"])
def test_text_in_a_file_stays_as_typed_even_in_an_included_one(tmp_path, text):
    (tmp_path / "base.yaml").write_text(f"group: {text}\ntasks: [{{label: {text}}}]")
    config = load_text(tmp_path, "defaults: [base, _self_]\nproject: p${group}")
    assert (config.group, config.project, config.tasks[0]["label"]) == (text, f"p{text}", text)


def test_numbers_in_a_file_are_decimal(tmp_path):
    config = load_text(
        tmp_path, "model: auto\nseed: 010\nuse_lstm: yes\nreward_clip: None\nlambda_: 0.90"
    )
    assert (config.seed, config.use_lstm, config.reward_clip, config.lambda_) == (
        10,
        True,
        None,
        0.9,
    )
    with pytest.raises(UserError, match="log_interval must be a number, not '1:30'"):
        load_text(tmp_path, "log_interval: 1:30")


def doubling(line):
    return "env:\n  kwargs:\n" + "".join(f"    {line(n)}\n" for n in range(18))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tasks: " + "[" * 200 + "]" * 200, "over 20 levels"),
        ("tasks: " + "[" * 100_000, "over 20 levels|maximum nesting"),
        ("tasks: &a [*a]", "over 20 levels"),
        ("tasks: [" + "a," * 100_000 + "]", "over 20,000 values"),
        ("#" * 2**20 + "\nseed: 1", "larger than 1,048,576 bytes"),
        (
            doubling(lambda n: f"k{n}: &k{n} " + (f"[*k{n - 1}, *k{n - 1}]" if n else "[1]")),
            "20,000",
        ),
        (doubling(lambda n: f"k{n}: x" + f"${{.k{n - 1}}}" * 3 * bool(n)), "references.*20,000"),
        ("defaults: [mine]\nseed: 1", "includes itself"),
        ("defaults: [other]\nseed: 1", "includes itself"),
    ],
    ids=range(9),
)
def test_a_file_past_the_limits_is_refused_in_one_line(tmp_path, text, message):
    (tmp_path / "other.yaml").write_text("defaults: [mine]")
    with pytest.raises(UserError, match=message) as caught:
        load_text(tmp_path, text)
    assert "\n" not in str(caught.value)


def test_the_command_line_and_python_have_the_same_limits():
    for override in (
        "tasks=" + "[" * 300,
        "env.kwargs" + ".a" * 3000 + "=1",
        "tasks=" + "1," * 30000,
    ):
        with pytest.raises(UserError, match="which is the limit"):
            load(override)
    endless = []
    endless.append(endless)
    with pytest.raises(UserError, match="which is the limit"):
        load_config("debug", changes={"tasks": endless})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "pt"}, "its format is 'pt'"),
        ({"format": None}, "its format is None"),
        ({"flags": None}, "'flags' is None"),
        ({"flags": {"env": "CartPole-v1"}}, "'env' is 'CartPole-v1'"),
        ({"learner_state": {"model": [1]}}, "'model' is"),
        ({"learner_state": {"model": {}, "progress": {"steps": "9"}}}, "steps='9'"),
        ({"learner_state": {"model": {}, "optimizer": {}}}, "optimizer's state' is None"),
        ({"learner_state": {"model": {}, "addons": None}}, "'addons' is None"),
        ({"learner_state": {"model": {}, "train_time": None}}, "'train_time' is None"),
        ({"learner_state": {"model": {}, "global_stats": {"a": None}}}, "'global_stats/a' is"),
    ],
)
def test_a_checkpoint_with_a_part_of_the_wrong_type_is_named(tmp_path, change, message):
    whole = {"format": 1, "learner_state": {"model": {}}, "flags": {}}
    torch.save(whole | change, tmp_path / "odd.tar")
    with pytest.raises(UserError, match=message):
        read_checkpoint(tmp_path / "odd.tar")
