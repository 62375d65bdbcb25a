"""For programs that import these from where the first release had them."""

from elasticrl.checkpoint.format import read_checkpoint

__all__ = ["read_checkpoint"]
