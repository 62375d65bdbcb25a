"""Settings of checkpoints, and of the evaluations that pick the best one."""

from dataclasses import dataclass

from elasticrl.errors import UserError, require_positive
from elasticrl.settings import LOCAL

EVAL_RETURN = "eval_return"


@dataclass
class CheckpointConfig:
    default_role = LOCAL

    #: Seconds between the leader's writes of `checkpoint.tar`.
    checkpoint_interval: float = 300.0
    #: Seconds of training between the `checkpoint_v<N>.tar` files that are kept beside it.
    checkpoint_history_interval: float = 600.0
    #: How many of those are kept. They are what a damaged `checkpoint.tar` falls back on.
    checkpoint_history_keep: int = 5
    #: The global statistic whose highest value over a log interval earns `best_checkpoint.tar`.
    #: With `eval_return`, it is the score of the periodic evaluation.
    best_metric: str = "mean_episode_return"
    #: Trained steps between evaluations, which run beside training. The end of the run gets one
    #: too. Null is never.
    eval_interval: int | None = None
    #: Episodes in each of those.
    eval_episodes: int = 32
    #: How many snapshots may wait on disk for their evaluation. Further intervals get none.
    eval_backlog: int = 32

    def check(self) -> None:
        require_positive(self, "checkpoint_interval", "checkpoint_history_interval")
        require_positive(self, "checkpoint_history_keep", or_zero=True)
        require_positive(self, "eval_interval", "eval_episodes", "eval_backlog")
        if self.best_metric == EVAL_RETURN and not self.eval_interval:
            raise UserError(f"best_metric={EVAL_RETURN} needs evaluations: set eval_interval.")
