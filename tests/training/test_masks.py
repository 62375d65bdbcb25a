"""Action masks, from the environment to the loss."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from elasticrl.envs import EnvPool
from elasticrl.errors import UserError
from elasticrl.models.distributions import distribution_for
from elasticrl.saved import load_agent
from tests.sharing.policies import evaluated, untrained


class Gates(gymnasium.Env):
    """Shuts some gates at random, and counts the attempts on those. The last gate pays."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, where="info", sizes=(4,), fault=None, render_mode=None):
        self.where, self.sizes, self.fault, self.render_mode = where, sizes, fault, render_mode
        self.action_space = spaces.MultiDiscrete(sizes) if sizes[1:] else spaces.Discrete(sizes[0])
        self.observation_space = spaces.Box(0, 1, (2,))
        if where == "observation":
            mask = spaces.MultiBinary(sum(sizes))
            self.observation_space = spaces.Dict(state=self.observation_space, action_mask=mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.illegal = 0
        observation, info = self._show()
        return observation, {} if self.fault == "not at reset" else info

    def step(self, action):
        choices = np.atleast_1d(action)
        self.illegal += sum(not mask[each] for mask, each in zip(self.masks, choices, strict=True))
        self.t += 1
        observation, info = self._show()
        reward = float(choices[0] == self.sizes[0] - 1)
        return observation, reward, False, self.t == 5, info | {"illegal": self.illegal}

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)

    def _show(self):
        self.masks = [self.np_random.permutation(np.arange(n) < 2) for n in self.sizes]
        if self.t == 5 or (self.fault == "all shut" and self.t == 3):
            self.masks[-1][:] = False
        state, masks = np.ones(2, np.float32), [each.astype(np.int8) for each in self.masks]
        if self.fault == "additive":
            masks = [np.where(each, 0, -1e9) for each in masks]
        if self.fault == "short":
            masks = [each[1:] for each in masks]
        if self.where == "observation":
            return {"state": state, "action_mask": np.concatenate(masks)}, {}
        return state, {"action_mask": tuple(masks) if masks[1:] else masks[0]} if self.where else {}


gymnasium.register("Gates-v0", f"{__name__}:Gates")
GATES = "env.name=tests.training.test_masks:Gates-v0"


@pytest.mark.parametrize(
    "settings",
    [
        ["env.kwargs.where=observation"],
        ["env.kwargs.where=observation", "env.vectorized=true", "algorithm=impala"],
        ["algorithm=ppo", "use_lstm=true"],
        ["env.kwargs.sizes=[4,3]"],
        ["env.kwargs.sizes=[4,3]", "env.kwargs.where=observation", "algorithm=ppo"],
        ["env.vectorized=true"],
        ["num_actor_cpus=1", "first_ready=true", "model=examples.extensions:Linear"],
    ],
    ids=" ".join,
)
def test_no_illegal_action_is_taken_in_training_or_evaluation(solo, capsys, settings):
    last = solo.train(GATES, "total_steps=600", "log_interval=100", *settings)[-1]
    assert last["global/env/illegal"] == last["global/dropped_non_finite_gradients"] == 0
    choices = 1 + ("env.kwargs.sizes=[4,3]" in settings)
    assert 0 < last["global/max_entropy_value"] <= choices * np.log(2) + 1e-6
    for more in ([], ["--greedy"], ["--random"]):
        records = evaluated(capsys, solo.checkpoint, "num_actor_cpus=0", "-n", 8, *more)["records"]
        assert [each["illegal"] for each in records] == [0] * 8


def test_a_teacher_that_knows_no_masks_is_masked_too(solo, tmp_path):
    teacher = untrained(tmp_path, GATES, "env.kwargs.where=null")
    taught = ("use_kickstarting=true", f"kickstarting_path={teacher}", "log_interval=100")
    last = solo.train(GATES, "total_steps=200", *taught)[-1]
    assert last["global/dropped_non_finite_gradients"] == 0
    assert 0 <= last["global/kickstarting_loss"] < 0.1


def test_a_mask_in_info_is_no_input_so_earlier_checkpoints_fit(tmp_path, capsys):
    checkpoint = untrained(tmp_path, GATES, "env.kwargs.where=null")
    options = ("-n", 20, "--seed", 0, "--video", tmp_path / "a.gif")
    unmasked = evaluated(capsys, checkpoint, *options)
    masked = evaluated(capsys, checkpoint, "env.kwargs.where=info", *options)
    assert sum(each["illegal"] for each in unmasked["records"]) > 0
    assert sum(each["illegal"] for each in masked["records"]) == 0

    play = load_agent(checkpoint, ["env.kwargs.where=info"]).player(seed=0)
    state = {"state": np.ones(2, np.float32)}
    with pytest.warns(UserWarning, match="illegal actions"):
        assert {play(state, 0.0, True) for _ in range(50)} == {0, 1, 2, 3}
    assert {play(state, 0.0, True, {"action_mask": np.eye(4)[1]}) for _ in range(9)} == {1}
    assert {play(state | {"action_mask": [0, 0, 1, 0]}, 0.0, True) for _ in range(9)} == {2}


def test_a_pool_adds_the_mask_only_when_asked():
    with EnvPool(Gates, 0, 2, 1) as pool:
        assert list(pool.step(0).arrays().observation) == ["state"]
    with EnvPool(Gates, 0, 2, 1, observation_keys=["state", "action_mask"]) as pool:
        masks = pool.step(0).arrays().observation["action_mask"]
        assert (masks == np.concatenate(pool.call("masks"))).all()


@pytest.mark.parametrize(
    ("fault", "more", "words"),
    [
        ("all shut", [], r"Gates-v0 \(environment 0\) leaves no legal action"),
        ("all shut", ["env.kwargs.sizes=[4,3]"], "leaves no legal action"),
        ("additive", [], r"holds other values than 1 \(legal\) and 0"),
        ("short", [], "Gates-v0 has 3 entries, and there are 4 actions"),
    ],
)
def test_a_bad_mask_is_an_error_that_names_the_environment(solo, fault, more, words):
    with pytest.raises(UserError, match=words):
        solo.train(GATES, f"env.kwargs.fault='{fault}'", *more)


def test_a_mask_that_reset_lacks_is_not_passed_over_in_silence(solo, capfd):
    solo.train(GATES, "env.kwargs.fault='not at reset'", "total_steps=200")
    assert "reset() must give one too" in capfd.readouterr().err


@pytest.mark.parametrize("space", [spaces.Discrete(6), spaces.MultiDiscrete([6])], ids=str)
def test_masking_is_the_same_as_leaving_actions_out(space):
    torch.manual_seed(0)
    kept, distribution = [0, 2, 5], distribution_for(space)
    logits, other = torch.randn(2, 4, 5, 6)
    picks, returns = torch.randint(3, (4, 5)), [*torch.rand(3, 4, 5), torch.rand(5)]
    mask = torch.zeros(4, 5, 6, dtype=torch.bool).index_fill(2, torch.tensor(kept), True)

    def terms(ours, narrow, actions):
        leaf = logits.clone().requires_grad_()
        found = ours.vtrace(narrow(other), narrow(leaf), actions, *returns)
        values = [
            found.target_action_log_probs,
            found.entropy,
            ours.kl(narrow(other), narrow(leaf)),
        ]
        torch.stack(values).sum().backward()
        return [*values, found.vs, found.pg_advantages, leaf.grad]

    actions = torch.tensor(kept)[picks].view(4, 5, *space.shape)
    torch.testing.assert_close(
        terms(distribution, lambda each: distribution.masked(each, mask), actions),
        terms(distribution_for(spaces.Discrete(3)), lambda each: each[..., kept], picks),
    )
