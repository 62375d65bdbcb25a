"""What NetHack's models share: their inputs, their encoders and the choice of path."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from elasticrl.errors import UserError
from elasticrl.models.contract import Model, Policy, State, Tensors
from elasticrl.models.cores import EpisodicLSTM
from elasticrl.models.fast.native import runs_fast
from elasticrl.models.fast.paths import FastPath, PlainPath
from elasticrl.models.fast.rows import DistinctRows
from elasticrl.nethack.model_config import HihackConfig, ScreenModelConfig
from elasticrl.nethack.models import heads
from elasticrl.nethack.models.encoders import (
    BottomLinesEncoder,
    Layer,
    ScreenEncoder,
    TopLineEncoder,
)
from elasticrl.nethack.models.screen import Screen

ENCODER_NAMES = ("topline_encoder", "bottomline_encoder", "screen_encoder")
ENCODER_WIDTHS = (TopLineEncoder.width, BottomLinesEncoder.width, ScreenEncoder.width)


class NetHackModel(Model):
    """A model of the terminal. Subclasses write `run`, on whichever path they are given."""

    Settings = HihackConfig
    observation_keys: tuple[str, ...] = ("tty_chars", "tty_colors", "tty_cursor")

    def __init__(self, observations: spaces.Dict, actions: spaces.Space, config: Any) -> None:
        super().__init__()
        ScreenModelConfig.check(config)
        missing = [key for key in self.observation_keys if key not in observations.spaces]
        if missing or not isinstance(actions, spaces.Discrete):
            raise UserError(
                f"{type(self).__name__} needs discrete actions and NetHack's terminal "
                f"({', '.join(self.observation_keys)}). For this environment, set model=auto."
            )
        self.num_actions = int(actions.n)
        self.plain = config.plain_model

    def run(self, inputs: Tensors, state: State, path: PlainPath) -> tuple[Tensors, State]:
        raise NotImplementedError

    def forward(self, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        return self.run(inputs, state, FastPath() if self._is_fast() else PlainPath())

    def for_acting(self) -> Policy:
        if type(self).forward is not NetHackModel.forward:
            return super().for_acting()
        path, plain = FastPath(reused=True), PlainPath()

        @torch.no_grad()
        def policy(inputs: Tensors, state: State) -> tuple[Tensors, State]:
            path.begin_frames(inputs["done"].numel())
            return self.run(inputs, state, path if self._is_fast() else plain)

        return policy

    def _is_fast(self) -> bool:
        return not self.plain and runs_fast(next(self.parameters()))


class EncodingModel(NetHackModel):
    """A model with sets of encoders of its own. Each set gives `feature_width` values a frame."""

    policy: nn.Module
    baseline: nn.Module

    def __init__(
        self,
        observations: spaces.Dict,
        actions: spaces.Space,
        config: Any,
        action_width: int | None = 128,
    ) -> None:
        """The previous action's one-hot code is `action_width` wide; None for one per action."""
        super().__init__(observations, actions, config)
        self.action_width = (action_width or self.num_actions) if config.use_prev_action else 0
        if 0 < self.action_width < self.num_actions:
            raise UserError(
                f"{type(self).__name__} has room for {action_width} previous actions, not "
                f"{self.num_actions}. Set use_prev_action=false."
            )
        self.feature_width = sum(ENCODER_WIDTHS) + self.action_width
        self.screen = Screen(config)
        self.add_encoders()

    def trunk(self, inputs: Tensors, state: State, path: PlainPath) -> tuple[Tensor, State]:
        """What the heads read, `[T, B, H]`, and the state after."""
        raise NotImplementedError

    def run(self, inputs: Tensors, state: State, path: PlainPath) -> tuple[Tensors, State]:
        hidden, state = self.trunk(inputs, state, path)
        logits = path.mlp(self.policy, hidden)
        return {"policy_logits": logits, "baseline": self.baseline(hidden).squeeze(-1)}, state

    def add_encoders(self, suffix: str = "") -> None:
        top, bottom = TopLineEncoder(one_hot=self.plain), BottomLinesEncoder()
        encoders = top, bottom, ScreenEncoder(*self.screen.pixels)
        for name, encoder in zip(ENCODER_NAMES, encoders, strict=True):
            self.add_module(name + suffix, encoder)

    def initialise(self, scheme: str) -> None:
        """As hihack does, whose scheme misses the status and screen encoders and the cores."""
        fill: dict[str, Layer] = {
            "orthogonal": nn.init.orthogonal_,
            "xavier_uniform": nn.init.xavier_uniform_,
        }
        for name, module in self.named_modules():
            if isinstance(bias := getattr(module, "bias", None), Tensor):
                nn.init.zeros_(bias)
            missed = name.startswith(ENCODER_NAMES[1:])
            if scheme in fill and type(module) is nn.Linear and not missed:
                fill[scheme](module.weight)

    def features(self, inputs: Tensors, path: PlainPath, suffix: str = "") -> Tensor:
        """`[T, B, feature_width]`: the message, the status, the screen, the previous action."""
        if isinstance(path, FastPath):
            unchanged: list[Layer] = [lambda rows: rows] * 3
            parts = [rows.summed() for rows in self._encode(inputs, path, suffix, unchanged)]
        else:
            top, bottom, screen = self._encoders(suffix)
            message, status = _text(inputs)
            image = self.screen.image(inputs, path)
            parts = [top(message, path), bottom(status, path), screen(image)]
        if self.action_width:
            codes = path.once(
                (self, "actions"), lambda: parts[0].new_ones(self.action_width).diag()
            )
            parts.append(codes.index_select(0, inputs["prev_action"].flatten().long()))
        return torch.cat(parts, 1).unflatten(0, inputs["done"].shape)

    def remember(
        self, core: EpisodicLSTM, inputs: Tensors, state: State, path: PlainPath
    ) -> tuple[Tensor, State]:
        """The first encoders' features through `core`: `[T, B, H]`, and the state after."""
        if not isinstance(path, FastPath):
            unroll = core.unroll_plainly if self.plain or core.bias_hh_l0.is_cpu else core.unroll
            return unroll(self.features(inputs, path), inputs["done"], state)

        # The core's input projection is a sum over encoders, so each projects its distinct rows.
        def split_projection() -> tuple[list[Layer], Tensor]:
            *weights, action = core.weight_ih_l0.split([*ENCODER_WIDTHS, self.action_width], 1)
            biases = (core.total_bias(), None, None)
            layers = map(path.dense, map(Tensor.contiguous, weights), biases)
            return list(layers), action.t().contiguous()

        projections, action_table = path.once((core, "input"), split_projection)
        parts = self._encode(inputs, path, "", projections)
        if self.action_width:
            parts.append(
                DistinctRows(action_table, inputs["prev_action"].numpy().astype(np.int32).ravel())
            )
        return core.unroll_projected(parts, inputs["done"], state, path)

    def _encoders(self, suffix: str) -> list[Any]:
        return [getattr(self, name + suffix) for name in ENCODER_NAMES]

    def _encode(
        self, inputs: Tensors, path: FastPath, suffix: str, then: list[Layer]
    ) -> list[DistinctRows]:
        top, bottom, screen = self._encoders(suffix)
        message, status = _text(inputs)
        atlas = self.screen.atlas
        if "screen_image" in inputs or atlas.shape[-1] != screen.tile_size:
            seen = DistinctRows.of(then[2](screen(self.screen.image(inputs))))
        else:
            seen = screen.rows(self.screen.tiles(inputs), atlas, path, then[2])
        return [top.rows(message, path, then[0]), bottom.rows(status, path, then[1]), seen]


class HierarchicalModel(EncodingModel):
    """With a choice among strategies, and a policy head for each, in place of `policy`."""

    strategy_encoder: nn.Module
    policies: nn.ModuleList

    def run(self, inputs: Tensors, state: State, path: PlainPath) -> tuple[Tensors, State]:
        hidden, state = self.trunk(inputs, state, path)
        strategy, value = self.strategy_encoder(hidden), self.baseline(hidden)
        return heads.hierarchical_outputs(strategy, self.policies, hidden, value, path), state


def _text(inputs: Tensors) -> tuple[Tensor, Tensor]:
    """Each frame's message line and its status lines."""
    chars = inputs["tty_chars"].flatten(0, 1)
    return chars[:, 0], chars[:, -2:].flatten(1)
