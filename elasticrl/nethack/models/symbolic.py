"""A small model of the compact observations, for training on a CPU."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from elasticrl.models.contract import Model, State, Tensors
from elasticrl.models.cores import EpisodicLSTM
from elasticrl.models.fast.native import runs_fast
from elasticrl.models.fast.rows import DistinctRows
from elasticrl.models.initial import orthogonal
from elasticrl.nethack.actions import Intent, actions_of
from elasticrl.nethack.model_config import SymbolicConfig

DIRECTION_WIDTH = 32
#: Moving, running and kicking.
DIRECTED_VERBS = Intent.ANY_KICK // 8


class Fields(nn.Module):
    """Whole numbers `[N, fields]` to `[N, width]`: the sum of a learned row for each value."""

    offsets: Tensor

    def __init__(self, sizes: np.ndarray, width: int, *, shared: bool = False) -> None:
        """With `shared`, all fields use one table, so that their order does not matter."""
        super().__init__()
        sizes = sizes.ravel().astype(np.int32)
        offsets = np.zeros_like(sizes) if shared else sizes.cumsum(dtype=np.int32) - sizes
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)
        self.table = nn.Parameter(0.1 * torch.randn(int(offsets[-1] + sizes[-1]), width))
        # A step of Adam moves every row in use, so the sum of many would swamp that of few.
        self.scale = min(1.0, 4 / len(sizes) ** 0.5)

    def forward(self, values: Tensor, fast: bool) -> Tensor:
        rows = values.reshape(-1, len(self.offsets)) + self.offsets
        if fast:
            return DistinctRows(self.table, rows.int().numpy()).summed() * self.scale
        return functional.embedding_bag(rows, self.table, mode="sum") * self.scale


class Symbolic(Model):
    """One network scores all eight directions, so what it learns of one holds for the others."""

    Settings = SymbolicConfig
    observation_keys = ("crop", "directions", "status", "words", "inventory")
    directed: Tensor

    def __init__(self, observations: Any, actions: spaces.Discrete, config: Any) -> None:
        super().__init__()
        self.plain = config.plain_model
        self.use_prev_action = config.use_prev_action
        count, width = int(actions.n), config.hidden_size
        sizes = {key: observations[key].nvec for key in self.observation_keys}
        own = np.concatenate([sizes["status"], sizes["inventory"], [count]])
        self.hero = Fields(own, 64)
        self.crop = Fields(sizes["crop"], 32)
        self.words = Fields(sizes["words"], 16, shared=True)
        self.directions = Fields(sizes["directions"][0], DIRECTION_WIDTH)
        features = 64 + 32 + 16 + DIRECTION_WIDTH
        self.trunk = nn.Sequential(
            nn.LayerNorm(features), orthogonal(nn.Linear(features, width), 2**0.5), nn.ReLU()
        )
        self.blocks = nn.ModuleList(
            orthogonal(nn.Linear(width, width), 1.0) for _ in range(config.hidden_layers - 1)
        )
        self.core = EpisodicLSTM(width, width) if config.use_lstm else None
        self.policy = orthogonal(nn.Linear(width, count), 0.01)
        self.baseline = orthogonal(nn.Linear(width, 1), 0.1)
        self.situation = orthogonal(nn.Linear(width, DIRECTION_WIDTH), 0.3)
        self.verbs = orthogonal(nn.Linear(DIRECTION_WIDTH, DIRECTED_VERBS), 0.3)

        # Adds the score of each verb in each direction to the logit of its action, if it has one.
        directed = torch.zeros(8, DIRECTED_VERBS, count)
        known = actions_of(config.env.name, config.env.kwargs, repaired=config.repaired_actions)
        for index, action in enumerate(known):
            if action.intent < Intent.ANY_KICK:
                directed[action.intent % 8, action.intent // 8, index] = 1
        self.register_buffer("directed", directed.flatten(0, 1), persistent=False)

    def initial_state(self, batch_size: int) -> State:
        return () if self.core is None else self.core.initial_state(batch_size)

    def for_acting(self) -> Any:
        return self.forward  # no layer here depends on the training mode

    def forward(self, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        done, fast = inputs["done"], not self.plain and runs_fast(self.policy.weight)
        previous = inputs["prev_action"][..., None].short() * self.use_prev_action
        own = torch.cat([inputs["status"], inputs["inventory"], previous], -1)
        ways = self.directions(inputs["directions"], fast).view(-1, 8, DIRECTION_WIDTH)
        parts = [
            self.hero(own, fast),
            self.crop(inputs["crop"], fast),
            self.words(inputs["words"], fast),
            ways.relu().sum(1) * 0.25,
        ]
        hidden = self.trunk(torch.cat(parts, 1))
        for block in self.blocks:
            hidden = hidden + block(hidden).relu()
        if self.core is not None:
            unroll = self.core.unroll_plainly if self.plain else self.core.unroll
            remembered, state = unroll(hidden.view(*done.shape, -1), done, state)
            hidden = hidden + remembered.flatten(0, 1)
        scores = self.verbs((ways + self.situation(hidden)[:, None]).relu())
        logits = torch.addmm(self.policy(hidden), scores.flatten(1), self.directed)
        baseline = self.baseline(hidden).view_as(done)
        return {"policy_logits": logits.view(*done.shape, -1), "baseline": baseline}, state
