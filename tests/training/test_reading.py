"""Ordinary environments that are easily misread, each trained to its right value."""

import statistics

import pytest
import torch

from elasticrl.errors import RunError, UserError
from elasticrl.saved import load_agent

SIZES = ("unroll_length=4", "actor_batch_size=32", "batch_size=32", "virtual_batch_size=32")


def score(solo, puzzle, *settings, steps=4000, rate=1e-2):
    more = (f"total_steps={steps}", f"adam_learning_rate={rate}")
    solo.train(*SIZES, f"env.name=tests.puzzles:{puzzle}", *more, *settings)
    return statistics.fmean(load_agent(solo.checkpoint).evaluate(200, seed=1))


@pytest.mark.parametrize(
    ("low", "high"), [(10, 20), (-0.002, 0.001), (-5000, 5000), (2.4e9, 2.5e9)]
)
@pytest.mark.slow
def test_a_continuous_policy_works_at_the_scale_of_its_bounds(solo, low, high):
    bounds = f"env.kwargs={{low:{low},high:{high}}}"
    assert score(solo, "Dial", bounds, steps=16000, rate=5e-3) > 0.9
    at_random = load_agent(solo.checkpoint).at_random().evaluate(1000, seed=1)
    assert statistics.fmean(at_random) == pytest.approx(1 - 0.4**2 - 0.6**2, abs=0.03)


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ("shape:[2,36,36,3],height_axis:1", "an image of 2 x 36 x 36 x 3, divided by 255"),
        ("shape:[36,36],dtype:float32", "an image of 36 x 36, divided by 255"),
        ("shape:[36,36],dtype:uint16,low:9000,high:9900", "scaled by the bounds"),
        ("shape:[36,36],dtype:float32,declared:false", "normalised as a whole"),
        ("shape:[16,16,3]", "each as a symbol and as a level"),
        ("shape:[16,16,3],dtype:float32", "a small image, scaled by the bounds"),
        ("shape:[28,28]", "a small image"),
    ],
)
@pytest.mark.slow
def test_an_image_is_read_by_its_shape_and_bounds(solo, kwargs, words, capsys):
    assert score(solo, "Photo", f"env.kwargs={{{kwargs}}}", steps=8000, rate=5e-4) > 0.8
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_wide_numbers_are_normalised_before_they_are_narrowed(solo, dtype):
    assert score(solo, "Faint", f"env.kwargs.dtype={dtype}") > 0.95


@pytest.mark.parametrize(
    ("kwargs", "more"),
    [
        ("low:0,high:1e-4,step:1e-4,dtype:float32", ()),
        ("low:1,high:2,step:1e-9", ["normalize_observations=true"]),
        ("low:-1e9,high:1e9,step:1,wild_at:3", ()),
    ],
)
def test_neither_a_small_scale_nor_a_wild_start_hides_a_cue(solo, kwargs, more):
    assert score(solo, "Slight", f"env.kwargs={{{kwargs}}}", *more) > 0.9


def test_the_order_of_words_is_read(solo):
    assert score(solo, "Sentence") > 0.95


@pytest.mark.parametrize("algorithm", ["appo", "ppo"])
@pytest.mark.slow
def test_a_mixed_action_is_learned_under_a_mask_for_one_part(solo, algorithm):
    assert 0.95 < score(solo, "Panel", f"algorithm={algorithm}", steps=8000) <= 1
    player = load_agent(solo.checkpoint).player(greedy=True)
    action = player(({"side": 6},), 0.0, True, {"action_mask": {"others": ([1, 0, 0], None)}})
    assert action["others"] == (-1, 1) and 150 < action["knob"][0] <= 200


def test_a_faint_signal_is_read_through_a_wrappers_statistics_or_our_own(solo, tmp_path):
    assert score(solo, "normalised", f"savedir={solo.savedir}") > 0.95
    solo.savedir = solo.checkpoint = tmp_path / "ours"
    ours = ("env.kwargs={base:1000,dtype:float32}", "normalize_observations=true")
    assert score(solo, "Faint", *ours) > 0.95


def test_info_of_mixed_types_has_its_true_mean(solo):
    import gymnasium

    gymnasium.registry.get("OddInfo-v0") or gymnasium.register(
        "OddInfo-v0", "tests.puzzles:OddInfo"
    )
    rows = solo.train(*SIZES, "env.name=OddInfo-v0", "env.vectorized=true", "log_interval=99")
    assert rows[-1]["global/env/share"] == pytest.approx(0.75, abs=0.02)


def test_an_environment_that_exits_leaves_a_checkpoint_and_an_error(solo):
    with pytest.raises(RunError, match=r"called sys.exit\(0\)"):
        solo.train("env.name=tests.puzzles:Quitting")
    assert solo.state()["progress"]["steps"] == 4 * 48


def test_a_symbol_outside_its_space_names_its_key(solo):
    from tests.puzzles import Panel

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="'state/0/side'"):
        patch.setattr(Panel, "look", lambda self: ({"side": 7},))
        solo.train("env.name=tests.puzzles:Panel")


def glitch(**kwargs):
    arguments = ",".join(f"{key}:{value}" for key, value in kwargs.items())
    return f"env.wrappers=[{{name:tests.puzzles:Glitching,kwargs:{{{arguments}}}}}]"


def scales(solo, tmp_path, name, *settings):
    """Of the reward, and of each observation, after 1,000 steps of each of four environments."""
    solo.savedir = tmp_path / name
    solo.checkpoint = solo.savedir / "checkpoint.tar"
    solo.train("normalize_observations=true", "total_steps=4000", "adam_learning_rate=0", *settings)
    state = solo.state()
    reward = state["global_stats"]["mean_square_discounted_running_reward"]["mu"] ** 0.5
    return {
        "reward": torch.tensor(reward),
        "observation": 1 / state["model"]["trunk.encoders.0.scale"],
    }


@pytest.mark.parametrize("start", [3, 500])
@pytest.mark.parametrize("what", ["reward", "observation"])
@pytest.mark.slow
def test_one_wild_value_is_named_and_does_no_lasting_harm(solo, tmp_path, capsys, what, start):
    usual = scales(solo, tmp_path, "usual")[what]
    assert "far beyond" not in capsys.readouterr().err
    spiked = scales(solo, tmp_path, "spiked", glitch(what=what, factor=1e9, start=start))[what]
    torch.testing.assert_close(spiked, usual, rtol=0.2, atol=0)
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "far beyond" in line]
    assert "Environment " in warning and what in warning


@pytest.mark.parametrize("what", ["reward", "observation"])
def test_a_real_change_of_scale_is_followed(solo, tmp_path, what):
    usual = scales(solo, tmp_path, "usual")[what]
    change = glitch(what=what, factor=1000, start=500, steps=1000, every=1)
    # Half of the samples are a thousand times as large.
    changed = scales(solo, tmp_path, "changed", change)[what]
    torch.testing.assert_close(changed, usual * 1000 * 0.5**0.5, rtol=0.25, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("what", ["reward", "observation"])
def test_cartpole_is_solved_despite_a_spike(solo, what):
    solo.train(glitch(what=what, factor=1e6, start=80, every=64), config="cartpole")
    assert statistics.fmean(load_agent(solo.checkpoint).evaluate(32, seed=1)) >= 475
