"""A small network that reads any observation."""

from gymnasium import spaces
from torch import Tensor, nn

from elasticrl.models.auto import Trunk
from elasticrl.models.config import AutoConfig
from elasticrl.models.contract import Tensors
from elasticrl.models.fast.paths import PlainPath
from elasticrl.models.initial import orthogonal


class Embedding(nn.Module):
    """Frames `[T, B, ...]` to features `[T, B, width]`."""

    def __init__(self, observations: spaces.Dict, width: int) -> None:
        super().__init__()
        self.trunk = Trunk(observations, AutoConfig(hidden_size=width, normalize_observations=True))
        self.head = orthogonal(nn.Linear(self.trunk.width, width), gain=1.0)
        # A policy's small embeddings would make an untrained network nearly constant.
        for module in self.trunk.modules():
            if isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight)

    def forward(self, frames: Tensors) -> Tensor:
        return self.head(self.trunk(frames, PlainPath())).view(*frames["done"].shape, -1)
