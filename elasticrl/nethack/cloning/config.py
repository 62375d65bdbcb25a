"""Settings of the cloning losses."""

from dataclasses import dataclass

from elasticrl.errors import UserError, require_positive


@dataclass
class CloningConfig:
    #: Weight of the loss on recorded games. With 0, no games are read.
    supervised_loss: float = 0.0
    #: Weight, within that, of a hierarchical model's loss on the strategy labels.
    strategy_loss_coeff: float = 1.0
    #: Learn from the recorded games alone. Their frames then count toward `total_steps`.
    behavioural_clone: bool = False
    #: With `behavioural_clone`, environment steps for each gradient, taken only to log the
    #: agent's return. With 0, no environment runs.
    cloning_env_steps: int = 0
    #: Gradients between two batches of held-out games, on which accuracy is measured.
    holdout_interval: int = 10

    def check(self) -> None:
        require_positive(self, "holdout_interval")
        weights = ("supervised_loss", "strategy_loss_coeff")
        require_positive(self, *weights, "cloning_env_steps", or_zero=True)
        if self.behavioural_clone and not self.supervised_loss:
            raise UserError("behavioural_clone learns nothing with supervised_loss=0: set it to 1.")
