"""The deep network of IMPALA (Espeholt et al. 2018), as moolib's Atari example has it."""

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from elasticrl.errors import UserError
from elasticrl.models.config import LstmConfig
from elasticrl.models.contract import Model, Policy, State, Tensors
from elasticrl.models.cores import EpisodicLSTM

STAGE_CHANNELS = (16, 32, 32)
WIDTH = 256


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _block(channels: int) -> nn.Sequential:
    first, second = _convolution(channels, channels), _convolution(channels, channels)
    return nn.Sequential(nn.ReLU(), first, nn.ReLU(inplace=True), second)


class ImpalaResNet(Model):
    """Reads a channels-first uint8 image, the clipped reward and the previous action."""

    Settings = LstmConfig
    observation_keys = ("state",)

    def __init__(self, observations: spaces.Dict, actions: spaces.Space, config: LstmConfig):
        super().__init__()
        shape = observations["state"].shape or ()
        if len(shape) != 3 or shape[0] > shape[2] or not isinstance(actions, spaces.Discrete):
            raise UserError(
                "ImpalaResNet needs a channels-first image and Discrete actions. Use model=auto."
            )
        self.num_actions = int(actions.n)
        self.feat_convs = nn.ModuleList(
            nn.Sequential(_convolution(inputs, outputs), nn.MaxPool2d(3, stride=2, padding=1))
            for inputs, outputs in zip((shape[0], *STAGE_CHANNELS), STAGE_CHANNELS, strict=False)
        )
        self.resnet1 = nn.ModuleList(map(_block, STAGE_CHANNELS))
        self.resnet2 = nn.ModuleList(map(_block, STAGE_CHANNELS))
        self.fc = nn.Linear(self._convolve(torch.zeros(1, *shape)).shape[1], WIDTH)
        width = WIDTH + 1 + self.num_actions
        self.core = EpisodicLSTM(width, WIDTH) if config.use_lstm else None
        width = WIDTH if config.use_lstm else width
        self.policy = nn.Linear(width, self.num_actions)
        self.baseline = nn.Linear(width, 1)

    def initial_state(self, batch_size: int) -> State:
        return () if self.core is None else self.core.initial_state(batch_size)

    def forward(self, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        seen = self.fc(self._convolve(inputs["state"].flatten(0, 1))).relu()
        parts = (
            seen.unflatten(0, inputs["done"].shape),
            inputs["reward"].clamp(-1, 1)[..., None],
            functional.one_hot(inputs["prev_action"], self.num_actions),
        )
        features = torch.cat([part.to(seen.dtype) for part in parts], -1)
        if self.core is not None:
            features, state = self.core.unroll(features, inputs["done"], state)
        baseline = self.baseline(features).squeeze(-1)
        return {"policy_logits": self.policy(features), "baseline": baseline}, state

    def for_acting(self) -> Policy:
        return self.forward

    def _convolve(self, pixels: Tensor) -> Tensor:
        maps = pixels.contiguous(memory_format=torch.channels_last) / 255
        for entry, first, second in zip(self.feat_convs, self.resnet1, self.resnet2, strict=True):
            maps = entry(maps)
            maps = maps + first(maps)
            maps = maps + second(maps)
        return maps.relu().flatten(1)
