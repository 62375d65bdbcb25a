"""moolib's two logging switches. Everything is logged under `elasticrl.cluster`."""

import logging
from types import MappingProxyType
from typing import Any

from elasticrl.errors import UserError

_LEVELS = MappingProxyType(
    {
        "none": logging.CRITICAL + 1,
        "error": logging.ERROR,
        "warning": logging.WARNING,
        "info": logging.INFO,
        "verbose": logging.DEBUG,
        "debug": logging.DEBUG,
    }
)


class _Forward(logging.Handler):
    def __init__(self, target: Any) -> None:
        super().__init__()
        self._target = target

    def emit(self, record: logging.LogRecord) -> None:
        method = getattr(self._target, record.levelname.lower(), None) or self._target.error
        method(record.getMessage())


def set_log_level(name: str) -> None:
    """Log at the level of this `name` and above: none, error, warning, info, verbose or debug."""
    if name.lower() not in _LEVELS:
        raise UserError(f"'{name}' is not a log level. Choose from {', '.join(_LEVELS)}.")
    logger = logging.getLogger("elasticrl.cluster")
    logger.setLevel(_LEVELS[name.lower()])
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


def set_logging(module: Any) -> None:
    """Send messages to `module`'s `debug`, `info` and `error`; `logging` is the default."""
    logger = logging.getLogger("elasticrl.cluster")
    logger.handlers.clear()
    logger.propagate = module is logging or module is None
    if not logger.propagate:
        logger.addHandler(_Forward(module))
