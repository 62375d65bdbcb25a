"""Random network distillation (Burda et al. 2018, arXiv 1810.12894), with one value head."""

from typing import Any

from gymnasium import spaces
from torch import Tensor

from elasticrl.addons.config import RndConfig
from elasticrl.addons.features import Embedding
from elasticrl.algorithms.addons import Addon
from elasticrl.models.contract import State, Tensors

ERROR = "rnd_error"
SMALLEST_ERROR = 1e-8


class Rnd(Addon):
    """Pays for frames on which a trained network fails to predict a fixed, random one."""

    Settings = RndConfig

    def __init__(self, observations: spaces.Dict, actions: spaces.Space, config: Any) -> None:
        super().__init__()
        self.config = config
        self.target = Embedding(observations, config.rnd_size).requires_grad_(False)
        self.predictor = Embedding(observations, config.rnd_size)

    def errors(self, frames: Tensors) -> Tensor:
        return (self.predictor(frames) - self.target(frames)).square().mean(-1)

    def watch(self, frame: Tensors, state: State) -> tuple[Tensors, State]:
        return {ERROR: self.errors(frame)}, state

    def rewards(self, frames: Tensors) -> Tensor:
        errors, known = frames[ERROR][1:], self.statistics[ERROR]
        # These count too, so that the run's first rewards have a scale.
        usual = (errors.sum() + known.n * known.mean) / (errors.numel() + known.n)
        novelty = errors / usual.clamp(min=SMALLEST_ERROR)
        return self.config.rnd_reward * novelty * ~frames["done"][1:]

    def losses(self, frames: Tensors, outputs: Tensors) -> Tensors:
        return {"rnd_loss": self.config.rnd_cost * self.errors(frames)[1:]}
