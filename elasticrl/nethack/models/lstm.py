"""The models whose memory is an LSTM."""

from typing import Any

from gymnasium import spaces
from torch import Tensor, nn

from elasticrl.models.contract import State, Tensors
from elasticrl.models.cores import EpisodicLSTM
from elasticrl.models.fast.paths import PlainPath
from elasticrl.nethack.models import heads
from elasticrl.nethack.models.base import EncodingModel, HierarchicalModel


class LSTMModel(EncodingModel):
    """Encoders and an LSTM, for subclasses to put heads on."""

    core: EpisodicLSTM

    def initial_state(self, batch_size: int) -> State:
        return self.core.initial_state(batch_size)

    def trunk(self, inputs: Tensors, state: State, path: PlainPath) -> tuple[Tensor, State]:
        return self.remember(self.core, inputs, state, path)


class CDGPT5(LSTMModel):
    """The Chaotic Dwarven GPT-5 architecture: one policy head and a baseline."""

    def __init__(self, observations: spaces.Dict, actions: spaces.Space, config: Any) -> None:
        super().__init__(observations, actions, config)
        width = 1024 if config.cdgpt5_xxl_policy else 512
        self.core = EpisodicLSTM(self.feature_width, width)
        self.policy = (
            heads.mlp(width, 1024, 1024, self.num_actions)
            if config.cdgpt5_xxl_decoder
            else nn.Linear(width, self.num_actions)
        )
        self.baseline = nn.Linear(width, 1)
        self.initialise(config.initialisation)


class HierarchicalLSTM(LSTMModel, HierarchicalModel):
    """A choice among 13 strategies, each with a policy head of its own."""

    def __init__(self, observations: spaces.Dict, actions: spaces.Space, config: Any) -> None:
        super().__init__(observations, actions, config, action_width=None)
        self.strategy_encoder = nn.Linear(512, 13)
        self.core = EpisodicLSTM(self.feature_width, 512)
        self.policies = heads.strategy_policies(512, 13, self.num_actions)
        self.baseline = nn.Linear(512, 1)
        self.initialise(config.initialisation)
