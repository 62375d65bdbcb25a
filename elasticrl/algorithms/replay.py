"""A replay for algorithms of your own."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from elasticrl.algorithms.contract import Frame, Parts
from elasticrl.algorithms.ring import Arrays, Ring, frame_bytes, require_memory
from elasticrl.envs.spaces.actions import action_format
from elasticrl.envs.spaces.masks import MASK_KEY
from elasticrl.errors import UserError
from elasticrl.hardware.devices import on_host, upload_all
from elasticrl.models.contract import Tensors


class Sample(NamedTuple):
    """Transitions, as `[1, N, ...]` on the model's device."""

    #: What the model was shown, for `runner.forward(inputs, ())`.
    inputs: Tensors
    #: The action that was then drawn, in the environment's units and before any clipping.
    action: Tensor
    #: The discounted sum of the environment's unscaled rewards, from `inputs` to `next_inputs`.
    reward: Tensor
    #: The weight of the value of `next_inputs`: 0 after a terminal state, but not at a time limit.
    discount: Tensor
    #: What followed, `nstep` steps later or where the episode ended.
    next_inputs: Tensors


class Replay:
    """This peer's latest frames, each stored once. It is in memory, and begins empty on a resume.

    Its `len` is the number of transitions that it holds.

    Args:
        parts: the algorithm's.
        capacity: the most frames that it holds. The oldest go first.
    """

    def __init__(self, parts: Parts, capacity: int) -> None:
        if capacity < 4 * parts.num_envs:
            raise UserError(
                f"A replay of {capacity} frames cannot serve {parts.num_envs} environments."
            )
        runner, self._device = parts.runner, parts.runner.device
        spaces = {key: runner.observations[key] for key in runner.observation_keys}
        layout = {key: (space.shape or (), np.dtype(space.dtype)) for key, space in spaces.items()}
        shape, kind = action_format(runner.actions)
        dtype = np.dtype(np.float32 if kind.kind == "f" else np.int64)
        layout |= {"prev_action": (shape, dtype), "reward": ((), np.dtype(np.float32))}
        require_memory(capacity * frame_bytes(layout), "its capacity")
        self._ring = Ring(layout, capacity, parts.num_envs)
        self._actions = np.zeros((parts.num_envs, *shape), dtype)
        self._random = np.random.default_rng()

    def __len__(self) -> int:
        return self._ring.num_transitions

    def seed(self, seed: list[int]) -> None:
        """So that a run repeats, give it the `seed` that `Algorithm.start` gets."""
        self._random = np.random.default_rng(seed)

    def add(self, frame: Frame) -> int:
        """Store a `frame`. Returns how many environment steps it completes."""
        env_ids = frame.result.env_ids
        steps = self._ring.add(frame.result, self._actions[env_ids])
        self._actions[env_ids] = on_host(frame.data["action"]).numpy()[0]
        return steps

    def sample(self, count: int, discounting: float, nstep: int = 1) -> Sample:
        """`count` transitions of up to `nstep` steps, drawn uniformly, under this `discounting`."""
        ring, history = self._ring, dict.fromkeys(self._ring.layout, 1)
        numbers = ring.draw(count, 1, self._random)
        drawn = ring.transitions(numbers, history, nstep, discounting)
        if MASK_KEY in history:  # a terminal state has no legal action, and 0 x -inf is no 0
            masks = drawn.next_window[MASK_KEY]
            masks[~masks.reshape(count, -1).any(1)] = 1
        rest = upload_all({n: each[None] for n, each in enumerate(drawn[1:4])}, self._device)
        now = self._inputs(drawn.window, ring.are_first(numbers))
        later = self._inputs(drawn.next_window)
        return Sample(now, rest[0], rest[1], rest[2], later)

    def _inputs(self, window: Arrays, is_first: np.ndarray | bool = False) -> Tensors:
        arrays = {key: each[None, :, 0] for key, each in window.items()}
        arrays["done"] = np.zeros(arrays["reward"].shape, bool) | is_first
        return upload_all(arrays, self._device)
