"""The models that attend to a window of recent frames."""

import logging
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from elasticrl.errors import UserError
from elasticrl.models.attention import EpisodicTransformer, PositionCode
from elasticrl.models.contract import State, Tensors
from elasticrl.models.cores import EpisodicLSTM
from elasticrl.models.fast.paths import PlainPath
from elasticrl.nethack.model_config import MAX_POSITIONS
from elasticrl.nethack.models import heads
from elasticrl.nethack.models.base import EncodingModel, HierarchicalModel

logger = logging.getLogger(__name__)


def _transformer(width: int, config: Any, activation: str, norm_first: bool) -> EpisodicTransformer:
    if width % config.num_attention_heads:
        raise UserError(
            f"num_attention_heads={config.num_attention_heads} must divide this model's width, "
            f"{width}. Try 8 or 16."
        )
    length = config.inference_unroll_length or min(config.unroll_length, MAX_POSITIONS)
    if length == 1:
        logger.warning(
            "A window of 1 switches attention off, in learning as in acting: each frame sees only "
            "itself. Set inference_unroll_length=null for a window of unroll_length."
        )
    sizes = width, config.num_attention_heads, config.num_transformer_layers, length
    return EpisodicTransformer(*sizes, activation=activation, norm_first=norm_first)


class FlatTransformer(EncodingModel):
    """Encoders and a transformer, with no memory beyond its window."""

    def __init__(self, observations: spaces.Dict, actions: spaces.Space, config: Any) -> None:
        super().__init__(observations, actions, config)
        width = self.feature_width
        self.core = _transformer(width, config, "relu", norm_first=False)
        self.positional_encoder = PositionCode(width, MAX_POSITIONS)
        self.policy = heads.mlp(width, 1024, 1024, self.num_actions)
        self.baseline = nn.Linear(width, 1)
        self.initialise(config.initialisation)

    def initial_state(self, batch_size: int) -> State:
        return self.core.initial_state(batch_size)

    def trunk(self, inputs: Tensors, state: State, path: PlainPath) -> tuple[Tensor, State]:
        tokens, done = self.features(inputs, path), inputs["done"]
        return self.core.unroll(tokens, done, state, self.positional_encoder, path)


class TransformerLSTMModel(EncodingModel):
    """A transformer over a second set of encoders and an LSTM's output, to put heads on.

    The state is the transformer's, then the LSTM's.
    """

    def __init__(self, observations: spaces.Dict, actions: spaces.Space, config: Any) -> None:
        super().__init__(observations, actions, config)
        self.add_encoders("2")
        self.core = EpisodicLSTM(self.feature_width, 512)
        self.width = self.feature_width + 512
        self.core_trnsfrmr = _transformer(self.width, config, "gelu", norm_first=True)
        self.positional_encoder = PositionCode(self.width, MAX_POSITIONS)

    def initial_state(self, batch_size: int) -> State:
        return self.core_trnsfrmr.initial_state(batch_size) + self.core.initial_state(batch_size)

    def trunk(self, inputs: Tensors, state: State, path: PlainPath) -> tuple[Tensor, State]:
        memory, recurrent = self.remember(self.core, inputs, state[-2:], path)
        tokens = torch.cat([self.features(inputs, path, "2"), memory], -1)
        hidden, window = self.core_trnsfrmr.unroll(
            tokens, inputs["done"], state[:-2], self.positional_encoder, path
        )
        return hidden, window + tuple(recurrent)


class TransformerLSTM(TransformerLSTMModel):
    """One policy head and a baseline."""

    def __init__(self, observations: spaces.Dict, actions: spaces.Space, config: Any) -> None:
        super().__init__(observations, actions, config)
        self.policy = nn.Linear(self.width, self.num_actions)
        self.baseline = nn.Linear(self.width, 1)
        self.initialise(config.initialisation)


class HierarchicalTransformerLSTM(TransformerLSTMModel, HierarchicalModel):
    """A choice among 20 strategies, of which the first 13 have labels, each with a policy head."""

    def __init__(self, observations: spaces.Dict, actions: spaces.Space, config: Any) -> None:
        super().__init__(observations, actions, config)
        self.strategy_encoder = nn.Linear(self.width, 20)
        self.policies = heads.strategy_policies(self.width, 20, self.num_actions)
        self.baseline = nn.Linear(self.width, 1)
        self.initialise(config.initialisation)
