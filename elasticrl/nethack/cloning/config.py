"""Settings of the cloning losses."""

from dataclasses import dataclass
from typing import Any

from elasticrl.errors import UserError, require_positive
from elasticrl.nethack.config import GameConfig
from elasticrl.nethack.dataset.config import DatasetConfig
from elasticrl.settings import setting


@dataclass
class CloningConfig(DatasetConfig, GameConfig):
    #: Weight of the loss on recorded games. With 0, no games are read.
    supervised_loss: float = 0.0
    #: Weight, within that, of a hierarchical model's loss on the strategy labels.
    strategy_loss_coeff: float = 1.0
    #: Learn from the recorded games alone. Their frames then count toward `total_steps`.
    behavioural_clone: bool = False
    #: With `behavioural_clone`, environment steps for each gradient, taken only to log the
    #: agent's return. With 0, no environment runs.
    cloning_env_steps: int = setting(0, agree=False)
    #: Gradients between two batches of held-out games, on which accuracy is measured.
    holdout_interval: int = setting(10, agree=False)

    def check(self: Any) -> None:
        require_positive(self, "holdout_interval")
        weights = ("supervised_loss", "strategy_loss_coeff")
        require_positive(self, *weights, "cloning_env_steps", or_zero=True)
        if self.behavioural_clone and not self.supervised_loss:
            raise UserError("behavioural_clone learns nothing with supervised_loss=0: set it to 1.")
        if self.supervised_loss and self.repaired_actions:
            raise UserError("Recorded games hold keys, not commands: set repaired_actions=false.")
        others = {name for _, name in self.learning_components()} - {"cloning"}
        if self.behavioural_clone and (others or ":" in self.algorithm):
            raise UserError(
                "behavioural_clone learns from the games alone, and would pass over your algorithm "
                "or add-ons. Unset it to learn from both."
            )

    def implied_components(self) -> list[tuple[str, str]]:
        addons = [("addons", "cloning")] if self.supervised_loss else []
        return [("algorithms", "cloning"), *addons] if self.behavioural_clone else addons

    def also_agreed(self) -> list[str]:
        sizes = ["batch_size", "ttyrec_batch_size", "ttyrec_unroll_length", "dataset_holdout"]
        return sizes if self.supervised_loss else []
