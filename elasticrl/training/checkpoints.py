"""For programs that import these from where the first release had them."""

from elasticrl.checkpoint.folder import load_newest

__all__ = ["load_newest"]
