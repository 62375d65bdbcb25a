import numpy as np
import pytest
import torch
from gymnasium import spaces

from elasticrl.atari.models import ImpalaResNet
from elasticrl.envs.spaces.text import Words
from elasticrl.errors import UserError
from elasticrl.models.auto import AutoModel, is_outdated
from elasticrl.models.config import AutoConfig
from elasticrl.models.fast.native import runs_fast
from elasticrl.models.nature import is_repetitive
from elasticrl.models.normalising import normalisers_of
from elasticrl.models.runner import Runner
from elasticrl.stats import Statistics

MIXED = spaces.Dict(
    {
        "stack": spaces.Box(0, 255, (4, 44, 40), np.uint8),
        "game": spaces.Box(0, 255, (4, 84, 84), np.uint8),
        "photo": spaces.Box(0, 255, (36, 40, 3), np.uint8),
        "map": spaces.Box(0, 255, (3, 3), np.uint8),
        "type": spaces.Discrete(5, start=2),
        "x.y": spaces.Box(-1, 1, (2,), np.float64),
        "film": spaces.Box(-3, 200, (2, 36, 40, 3), np.float32),
        "depth": spaces.Box(1000, 1100, (36, 36), np.float64),
        "cells": spaces.Box(0, 255, (3, 3, 2), np.uint8),
        "icon": spaces.Box(0, 255, (2, 12, 14, 3), np.uint8),
        "mission": Words.of(spaces.Text(5)),
    }
)
VECTORS = spaces.Dict({key: MIXED[key] for key in ("x.y", "type")})
ATARI = spaces.Dict(state=spaces.Box(0, 255, (4, 84, 84), np.uint8))
ACTIONS = spaces.Discrete(18)


def inputs_for(observations):
    observations.seed(0)
    inputs = {
        key: torch.tensor(np.array([space.sample() for _ in range(6)])).unflatten(0, (3, 2))
        for key, space in observations.items()
    }
    if "game" in inputs:  # a plain background, with a patch that changes
        background = torch.full_like(inputs["game"], 87)
        background[..., 30:39, 41:47] = inputs["game"][..., 30:39, 41:47]
        inputs["game"] = background
        assert is_repetitive(background.flatten(0, 1))
        assert not is_repetitive(inputs["stack"].flatten(0, 1))
    done = torch.tensor([[False, False], [True, False], [False, False]])
    return inputs | {"done": done, "reward": torch.randn(3, 2), "prev_action": done.long()}


@pytest.mark.parametrize(
    ("observations", "options"),
    [
        (MIXED, {"normalize_observations": True}),
        (MIXED, {"use_lstm": True, "separate_baseline": True}),
        (VECTORS, {}),
        (VECTORS, {"separate_baseline": True}),
        (VECTORS, {"hidden_size": 300}),
    ],
)
def test_the_fast_path_agrees_with_the_plain_one(observations, options, monkeypatch):
    torch.manual_seed(0)
    model = AutoModel(observations, ACTIONS, AutoConfig(**options))
    inputs = inputs_for(observations)
    for normaliser in normalisers_of(model):
        normaliser.mean += 3
    for layer in model.trunk.mlp:
        torch.nn.init.normal_(layer.bias)
    results = []
    for fast in (True, False):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", fast)
        assert runs_fast(model.policy.weight) == fast
        outputs, _ = model(inputs, model.initial_state(2))
        loss = sum(value.sin().sum() for value in outputs.values())
        results.append((outputs, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("use_lstm", [False, True])
@pytest.mark.parametrize(("kind", "observations"), [(AutoModel, MIXED), (ImpalaResNet, ATARI)])
@torch.no_grad()
def test_acting_agrees_with_learning(kind, observations, use_lstm):
    model = kind(observations, ACTIONS, AutoConfig(use_lstm=use_lstm))
    inputs, state, policy = inputs_for(observations), model.initial_state(2), model.for_acting()
    whole, _ = model(inputs, state)
    for t in range(3):
        outputs, state = policy({key: value[t : t + 1] for key, value in inputs.items()}, state)
        expected = {key: value[t : t + 1] for key, value in whole.items()}
        torch.testing.assert_close(outputs, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("actions", [ACTIONS, spaces.Box(-1, 1, (3,))])
@pytest.mark.parametrize("separate_baseline", [False, True])
@pytest.mark.parametrize("keys", ["a", "ab", "cd"])
@torch.no_grad()
def test_acting_on_arrays_agrees_with_the_plain_model(
    keys, separate_baseline, actions, monkeypatch
):
    kinds = {"a": spaces.Box(-30, 30, (2, 3), np.float64), "b": spaces.MultiBinary(4)}
    kinds |= {
        "c": spaces.Box(0, 90, (600,), np.float64),
        "d": spaces.Box(-np.inf, np.inf, (600,), np.float64),
    }
    observations = spaces.Dict({key: kinds[key] for key in keys})
    config = AutoConfig(normalize_observations="a" in keys, separate_baseline=separate_baseline)
    model = AutoModel(observations, actions, config)
    for tensor in (each for each in model.state_dict().values() if each.ndim):
        tensor.uniform_(-0.5, 0.5)  # or the biases would be zero, and the normalisers idle
    frame = {key: value[:1] for key, value in inputs_for(observations).items()}
    fast = model.for_acting()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.testing.assert_close(fast(frame, ()), model(frame, ()), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("layers", "width", "is_compiled"), [(2, 512, True), (2, 513, False), (1, 2000, True)]
)
@torch.no_grad()
def test_a_wide_mlp_acts_as_the_plain_one(layers, width, is_compiled, monkeypatch):
    observations = spaces.Dict(state=spaces.Box(-1, 1, (5,)))
    model = AutoModel(observations, ACTIONS, AutoConfig(hidden_size=width, hidden_layers=layers))
    assert (model.on_arrays() is not None) == is_compiled
    frame = {key: value[:1] for key, value in inputs_for(observations).items()}
    fast = model.for_acting()(frame, ())
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.testing.assert_close(fast, model(frame, ()), atol=1e-5, rtol=1e-4)


def test_normalising_takes_the_background_off_an_image_and_clips_nothing():
    model = AutoModel(ATARI, ACTIONS, AutoConfig(normalize_observations=True))
    (normaliser,), statistics = normalisers_of(model), Statistics()
    frames = torch.full((3, 2, 4, 84, 84), 87, dtype=torch.uint8)
    frames[..., :8, :] = 236
    for name, samples in normaliser.named(normaliser.samples(frames)).items():
        statistics.record_many(name, samples.flatten().tolist())
    normaliser.follow(statistics)
    levels = normaliser.scaled(torch.tensor([87, 236, 0])).tolist()
    assert levels == pytest.approx([0, 149 / 25.5, -87 / 25.5])


def test_an_earlier_checkpoints_image_is_not_normalised():
    config = AutoConfig(normalize_observations=True, auto_version=2)
    assert not list(normalisers_of(model := AutoModel(ATARI, ACTIONS, config)))
    assert is_outdated(model)


def test_channels_with_bounds_of_their_own_keep_them():
    high = np.broadcast_to(np.float32([1000, 1])[:, None, None], (2, 40, 40))
    observations = spaces.Dict(state=spaces.Box(0 * high, high.copy()))
    model = AutoModel(observations, ACTIONS, AutoConfig(normalize_observations=True))
    assert not list(normalisers_of(model))


def test_heads_of_ones_own_are_called():
    model, inputs = AutoModel(VECTORS, ACTIONS, AutoConfig()), inputs_for(VECTORS)
    torch.nn.utils.spectral_norm(model.baseline)
    model(inputs, ())[0]["baseline"].sum().backward()
    assert model.baseline.weight_orig.grad.any()
    model.baseline = torch.nn.Linear(64, 1, bias=False)
    assert model(inputs, ())[0]["baseline"].shape == (3, 2)


def test_compiling_changes_nothing(monkeypatch):
    observations = spaces.Dict(state=MIXED["x.y"])
    model, inputs = AutoModel(observations, ACTIONS, AutoConfig()), inputs_for(observations)
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda m: compile_(m, backend="eager", fullgraph=True))
    runner = Runner(model, observations, ACTIONS, torch.device("cpu"), compiled=True)
    torch.testing.assert_close(runner.forward(inputs, ()), model(inputs, ()))


@pytest.mark.parametrize(("use_lstm", "count"), [(False, 1_094_476), (True, 1_639_907)])
def test_the_resnet_has_the_size_of_moolibs(use_lstm, count):
    model = ImpalaResNet(ATARI, ACTIONS, AutoConfig(use_lstm=use_lstm))
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_an_unsupported_action_space_is_refused_by_name():
    with pytest.raises(UserError, match="Text"):
        AutoModel(MIXED, spaces.Text(3), AutoConfig())
