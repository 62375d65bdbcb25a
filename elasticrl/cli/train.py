"""Train on this machine."""

from elasticrl.cli.peer import add_arguments, run

__all__ = ["add_arguments", "run"]
