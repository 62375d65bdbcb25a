"""For programs that import these from where the first release had them."""

from elasticrl.training.launch import run_peer

__all__ = ["run_peer"]
