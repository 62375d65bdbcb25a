"""For programs that import these from where the first release had them."""

from elasticrl.training.assembly import assemble

__all__ = ["assemble"]
