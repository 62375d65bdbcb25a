"""Playing whole episodes with a fixed policy: once, or periodically beside training."""

from elasticrl.evaluation.episodes import Played

__all__ = ["Played"]
