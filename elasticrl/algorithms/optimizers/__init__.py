"""What turns the group's mean gradient into a step."""

from elasticrl.algorithms.optimizers.named import build_optimizer

__all__ = ["build_optimizer"]
