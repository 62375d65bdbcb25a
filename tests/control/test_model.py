import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces

from elasticrl.algorithms.ring import Ring
from elasticrl.control import networks
from elasticrl.control.augmentation import plain_shift, random_shift, shift
from elasticrl.control.losses import drq_losses
from tests.control.helpers import PIXELS, VECTOR, result, small_model

INPUTS = {
    "vector": {"state": VECTOR},
    "image": {"pixels": PIXELS},
    "both": {"pixels": PIXELS, "state": VECTOR},
    "planes": {
        "first": spaces.Box(0, 255, (2, 12, 14), np.uint8),
        "grey": spaces.Box(0, 255, (12, 9), np.uint8),
    },
}


def played(model, parts):
    """Seven frames of two environments: as a model's inputs, and in a replay."""
    space, random = spaces.Dict(parts, seed=0), np.random.default_rng(0)
    replay, frames, newest = Ring(model.layout, 100, 2), [], []
    for ends in ("--", "--", "t-", "c-", "--", "-t", "--"):
        samples = space.sample(), space.sample()
        shown = {key: np.stack([sample[key] for sample in samples]) for key in parts}
        step = result(shown, random.normal(size=2), ends=ends)
        action = np.float32(3 * random.normal(size=(2, 2)))
        replay.add(step, action)
        newest += [replay.end - 2, replay.end - 1]
        frames.append(shown | {"prev_action": action, "reward": step.reward, "done": step.done})
    inputs = {key: torch.tensor(np.stack([frame[key] for frame in frames])) for key in frames[0]}
    return inputs, replay, np.array(newest)


def losses(model, config, replay):
    numbers = replay.draw(16, 1, np.random.default_rng(0))
    batch = replay.transitions(numbers, model.history, 2, 0.9)
    return drq_losses(model, batch, config, torch.Generator().manual_seed(0)), batch


@pytest.mark.parametrize("shape", [(1, 5, 7, 3), (3, 6, 4, 1)])
def test_the_gather_agrees_with_padding_and_cropping_at_every_offset(shape):
    offsets = torch.tensor(list(itertools.product(range(-4, 5), repeat=2)))
    images = torch.randint(256, (len(offsets), *shape), dtype=torch.uint8)
    assert torch.equal(shift(images, offsets, 4), plain_shift(images, offsets, 4))


def test_every_shift_is_drawn():
    images = torch.arange(25, dtype=torch.uint8).view(1, 1, 5, 5, 1).expand(600, -1, -1, -1, -1)
    shifted = random_shift(images, 2, torch.Generator().manual_seed(0))
    assert shifted[:, 0, 2, 2, 0].unique().tolist() == list(range(25))


@pytest.mark.parametrize("context_length", [0, 4])
@pytest.mark.parametrize("kind", INPUTS)
@torch.no_grad()
def test_stepping_unrolling_and_the_replay_give_the_same_actions(kind, context_length):
    model, _ = small_model(INPUTS[kind], context_length=context_length)
    inputs, replay, newest = played(model, INPUTS[kind])
    unrolled = model(inputs, model.initial_state(2))[0]["policy_logits"]
    state = model.initial_state(2)
    for t, logits in enumerate(unrolled):
        outputs, state = model({key: value[t : t + 1] for key, value in inputs.items()}, state)
        torch.testing.assert_close(outputs["policy_logits"][0], logits)
    windows = replay.windows(newest, model.history)
    replayed = model.actor(model.encode({k: torch.from_numpy(v) for k, v in windows.items()}))
    torch.testing.assert_close(model.unit_actions(unrolled[..., :2].flatten(0, 1)), replayed)
    torch.testing.assert_close(unrolled[..., 2:].exp(), torch.full((7, 2, 2), 2.0))


@pytest.mark.parametrize(
    ("term", "reached"), [("critic_loss", {"encoder", "critics"}), ("policy_loss", {"actor"})]
)
def test_each_loss_reaches_all_of_its_own_parameters_and_no_other(term, reached):
    model, config = small_model(INPUTS["both"], context_length=2)
    losses(model, config, played(model, INPUTS["both"])[1])[0][term].mean().backward()
    for name, parameter in model.named_parameters():
        has_gradient = parameter.grad is not None and bool(parameter.grad.any())
        assert has_gradient == (name.partition(".")[0] in reached), name


def test_the_target_is_the_return_plus_the_smaller_target_value():
    model, config = small_model(INPUTS["vector"], reward_scale=2.0)
    for head, value in zip(model.target_critics.heads, (5, 3), strict=True):
        head.layers[-1].weight.zero_()
        head.layers[-1].bias.fill_(value)
    terms, batch = losses(model, config, played(model, INPUTS["vector"])[1])
    np.testing.assert_allclose(terms["target_q"], 2 * batch.reward + 3 * batch.discount, 1e-6)


def test_target_critics_move_their_share_of_the_way():
    model, _ = small_model(INPUTS["image"])
    for parameter in model.target_critics.parameters():
        parameter.zero_()
    model.move_targets(0.25)
    pairs = zip(model.target_critics.parameters(), model.critics.parameters(), strict=True)
    assert all(torch.equal(target, critic / 4) for target, critic in pairs)


def test_onednn_layers_give_the_plain_gradients(monkeypatch):
    gradients = []
    for threshold in (0, 2**62):
        monkeypatch.setattr(networks, "SMALL_PRODUCT", threshold)
        monkeypatch.setattr("elasticrl.models.fast.dense.SMALL_PRODUCT", threshold)
        model, config = small_model(INPUTS["both"])
        losses(model, config, played(model, INPUTS["both"])[1])[0]["total_loss"].mean().backward()
        gradients.append([each.grad for each in model.parameters() if each.requires_grad])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
