"""A few numbers that depend on a model's code, and on neither its weights nor any seed."""

import contextlib
import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from elasticrl.envs.spaces.actions import action_format
from elasticrl.models.contract import Tensors, evaluation_view
from elasticrl.models.runner import Runner

FRAMES, LANES = 3, 2
#: A prime, so that no layer's rows repeat.
_PATTERN = 10_007


@torch.no_grad()
def probe_outputs(runner: Runner, observations: spaces.Dict) -> list[float]:
    """The baselines, and a mixture of each frame's logits, for made-up weights and inputs."""
    inputs = {key: runner.upload(_made_up(observations[key])) for key in runner.model_keys}
    gpus = [runner.device] if runner.device.type == "cuda" else []
    with _made_up_weights(runner.model), torch.random.fork_rng(gpus):
        torch.manual_seed(0)
        model: Any = evaluation_view(runner.model)
        outputs, _ = model(inputs | _about_steps(runner), model.initial_state(LANES))
    logits = outputs["policy_logits"].float().nan_to_num(0, 0, 0).cpu().flatten(0, 1)
    mixed = logits @ _noise(logits.shape[1:], 0) / math.sqrt(logits.shape[1])
    return [*mixed.tolist(), *outputs["baseline"].float().flatten().tolist()]


def differ(ours: list[float], theirs: list[float], tolerance: float) -> bool:
    """By more than this share of the largest."""
    one, other = np.nan_to_num(ours), np.nan_to_num(theirs)
    return one.shape != other.shape or abs(one - other).max() > tolerance * abs(other).max() + 1e-6


def _noise(shape: torch.Size | tuple[int, ...], start: int) -> Tensor:
    """Between -1 and 1, by integer arithmetic alone, which every machine and version does alike."""
    steps = torch.arange(start, start + _PATTERN)
    pattern = (steps * steps * 7919 + steps * 104_729).remainder(_PATTERN) * (2 / _PATTERN) - 1
    size = math.prod(shape)
    return pattern.repeat(-(-size // _PATTERN))[:size].view(shape)


def _made_up(space: Any) -> np.ndarray:
    """Near the low end of its range, where a symbol is likeliest to mean something."""
    low, high = getattr(space, "low", getattr(space, "start", 0)), getattr(space, "high", None)
    if high is None:
        high = low + np.asarray(getattr(space, "nvec", 2 if space.shape else space.n)) - 1
    low, high = np.asarray(low, float), np.asarray(high, float)
    low = np.where(low < -1, np.minimum(-1, high - 2).clip(min=low), low)
    shares = (_noise((FRAMES, LANES, *space.shape), 1).numpy() + 1) / 2
    values = low + shares * np.minimum(high - low, 2 if space.dtype.kind == "f" else 15)
    return (values if space.dtype.kind == "f" else values.round()).astype(space.dtype)


def _about_steps(runner: Runner) -> Tensors:
    shape, kind = action_format(runner.actions)
    dtype = torch.float32 if kind.kind == "f" else torch.int64
    steps = {
        "prev_action": torch.zeros(FRAMES, LANES, *shape, dtype=dtype),
        "reward": _noise((FRAMES, LANES), 2),
        "done": torch.tensor([[True, True], [False, False], [True, False]]),
    }
    return {key: values.to(runner.device) for key, values in steps.items()}


@contextlib.contextmanager
def _made_up_weights(model: nn.Module) -> Iterator[None]:
    """Buffers are made positive, since they may be variances."""
    tensors = [t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point()]
    real = [tensor.data for tensor in tensors]
    try:
        for index, tensor in enumerate(tensors):
            noise = _noise(tensor.shape, index)
            if isinstance(tensor, nn.Parameter):
                noise *= math.sqrt(3 / max(1, math.prod(tensor.shape[1:])))
            else:
                noise = 1 + noise / 2
            tensor.data = torch.empty_like(tensor).copy_(noise)
        yield
    finally:
        for tensor, data in zip(tensors, real, strict=True):
            tensor.data = data
