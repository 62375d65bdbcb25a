"""The models whose memory is an LSTM."""

from typing import Any

import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

from elasticrl.models.contract import Model, State, Tensors
from elasticrl.models.cores import EpisodicLSTM
from elasticrl.nethack.models.encoders import BottomLinesEncoder, ScreenEncoder, TopLineEncoder
from elasticrl.nethack.models.screen import Screen


class CDGPT5(Model):
    """Three encoders, an LSTM, and policy and baseline heads."""

    observation_keys = ("tty_chars", "tty_colors", "tty_cursor")

    def __init__(self, observations: spaces.Dict, actions: spaces.Discrete, config: Any) -> None:
        super().__init__()
        self.screen = Screen(config)
        self.topline_encoder = TopLineEncoder()
        self.bottomline_encoder = BottomLinesEncoder()
        self.screen_encoder = ScreenEncoder(*self.screen.pixels)
        self.action_width = 128 * config.use_prev_action
        width = 1024 if config.cdgpt5_xxl_policy else 512
        self.core = EpisodicLSTM(768 + self.action_width, width)
        count = int(actions.n)
        self.policy: nn.Module = nn.Linear(width, count)
        if config.cdgpt5_xxl_decoder:
            self.policy = nn.Sequential(
                nn.Linear(width, 1024),
                nn.ELU(),
                nn.Linear(1024, 1024),
                nn.ELU(),
                nn.Linear(1024, count),
            )
        self.baseline = nn.Linear(width, 1)

    def initial_state(self, batch_size: int) -> State:
        return self.core.initial_state(batch_size)

    def forward(self, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        chars = inputs["tty_chars"].flatten(0, 1)
        parts = [
            self.topline_encoder(chars[:, 0]),
            self.bottomline_encoder(chars[:, -2:].flatten(1)),
            self.screen_encoder(self.screen.image(inputs)),
        ]
        if self.action_width:
            parts.append(functional.one_hot(inputs["prev_action"].flatten(), self.action_width))
        features = torch.cat(parts, 1).unflatten(0, inputs["done"].shape)
        hidden, state = self.core.unroll(features, inputs["done"], state)
        return {
            "policy_logits": self.policy(hidden),
            "baseline": self.baseline(hidden)[..., 0],
        }, state
