"""For programs that import these from where the first release had them."""

from elasticrl.run.folder import read_checkpoint

__all__ = ["read_checkpoint"]
