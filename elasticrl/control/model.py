"""DrQ-v2's model: everything that the peers must agree on, the target critics included."""

import contextlib
import copy
import math
from collections.abc import Iterator

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from elasticrl.algorithms.ring import Layout
from elasticrl.control.config import DrqModelConfig
from elasticrl.control.networks import (
    Augmentation,
    Critics,
    Encoder,
    Features,
    PolicyHead,
    is_image,
)
from elasticrl.errors import UserError
from elasticrl.models.contract import Model, Policy, State, Tensors


class DrqModel(Model):
    """Its state is the latest frames, so environments send, and the replay keeps, each one once.

    The policy is the actor's action plus Gaussian noise. There is no state value: `baseline` is 0.
    """

    Settings = DrqModelConfig
    _middle: Tensor
    _half_range: Tensor

    def __init__(
        self, observations: spaces.Dict, actions: spaces.Space, config: DrqModelConfig
    ) -> None:
        super().__init__()
        if not (isinstance(actions, spaces.Box) and actions.is_bounded()):
            raise UserError(
                f"DrQ-v2 needs Box actions with finite bounds, and the environment has {actions}. "
                "For others, use algorithm=ppo or algorithm=appo."
            )
        low, high = (torch.tensor(each).float().reshape(-1) for each in (actions.low, actions.high))
        self.register_buffer("_middle", (high + low) / 2, persistent=False)
        self.register_buffer("_half_range", ((high - low) / 2).clamp(min=1e-12), persistent=False)

        num_actions = math.prod(actions.shape)
        self.encoder = Encoder(observations, num_actions, config)
        self.actor = PolicyHead(self.encoder, num_actions, config)
        self.critics = Critics(self.encoder, num_actions, config)
        # Frozen parameters travel with the others, and count in the checksum.
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        #: The deviation of the exploration noise, for actions between -1 and 1.
        self.noise = nn.Parameter(torch.ones(()), requires_grad=False)

        single = np.dtype(np.float32)
        self.layout: Layout = {
            key: (space.shape or (), np.dtype(np.uint8) if is_image(space) else single)
            for key, space in observations.items()
        } | {"prev_action": (actions.shape, single), "reward": ((), single)}
        self.history = self.encoder.history
        self._remembered = [key for key, length in self.history.items() if length > 1]

    def initial_state(self, batch_size: int) -> State:
        """Whether there has been a frame, then the earlier values of each remembered input."""
        state = [np.zeros((1, batch_size), bool)]
        for key in self._remembered:
            shape, dtype = self.layout[key]
            state.append(np.zeros((self.history[key] - 1, batch_size, *shape), dtype))
        return tuple(torch.from_numpy(part).to(self.noise.device) for part in state)

    def forward(self, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        windows = []
        for t in range(len(inputs["done"])):
            frame = {key: inputs[key][t] for key in self.history}
            window, state = self._advance(frame, inputs["done"][t], state)
            windows.append(window)
        joined = {key: torch.cat([window[key] for window in windows]) for key in self.history}
        mean = self._middle + self._half_range * self.actor(self.encode(joined))
        logits = torch.cat([mean, (self.noise * self._half_range).log().expand_as(mean)], -1)
        shape = inputs["done"].shape
        return {"policy_logits": logits.view(*shape, -1), "baseline": mean.new_zeros(shape)}, state

    def for_acting(self) -> Policy:
        return self.forward  # no layer here depends on the training mode

    @contextlib.contextmanager
    def exploring(self, noise: float) -> Iterator[None]:
        """With another deviation of the noise, for a while."""
        usual = self.noise.item()
        self.noise.fill_(noise)
        try:
            yield
        finally:
            self.noise.fill_(usual)

    def encode(self, window: Tensors, augment: Augmentation | None = None) -> Features:
        """`window` is as `Ring.windows` gives it."""
        return self.encoder(self._with_unit_actions(window), augment)

    def context(self, window: Tensors) -> Tensor:
        return self.encoder.context(self._with_unit_actions(window))

    def unit_actions(self, actions: Tensor, leading: int = 1) -> Tensor:
        """Flat, clipped as the pool clips them, and scaled to between -1 and 1."""
        flat = actions.reshape(*actions.shape[:leading], -1)
        return ((flat - self._middle) / self._half_range).clamp_(-1, 1)

    @torch.no_grad()
    def move_targets(self, tau: float) -> None:
        """Not `lerp`, which rounds once or twice depending on the processor."""
        targets: list[Tensor] = list(self.target_critics.parameters())
        gaps = torch._foreach_sub(list(self.critics.parameters()), targets)
        torch._foreach_mul_(gaps, tau)
        torch._foreach_add_(targets, gaps)

    def _with_unit_actions(self, window: Tensors) -> Tensors:
        if "prev_action" not in window:
            return window
        return window | {"prev_action": self.unit_actions(window["prev_action"], leading=2)}

    def _advance(self, frame: Tensors, done: Tensor, state: State) -> tuple[Tensors, State]:
        """The windows that end with this frame: those that the replay will give for it."""
        started, *memories = state
        first = done | ~started[0]
        earlier = dict(zip(self._remembered, memories, strict=True))
        steps = {}
        for key, value in frame.items():
            is_first = first.view(-1, *[1] * (value.dim() - 1))
            if key in ("prev_action", "reward"):
                value = value.masked_fill(is_first, 0)  # they belong to the episode before
            steps[key] = value[None]
            if key in earlier:
                value = value.to(earlier[key].dtype)
                steps[key] = torch.cat([torch.where(is_first, value, earlier[key]), value[None]])
        after = (torch.ones_like(started), *(steps[key][1:] for key in self._remembered))
        return {key: values.transpose(0, 1) for key, values in steps.items()}, after
