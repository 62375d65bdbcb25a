"""Whether the models' fast path, which needs oneDNN and our compiled loops, can run."""

import functools
import importlib
import logging
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger(__name__)


@functools.cache
def loops() -> Any:
    """The compiled module; or None, with one warning."""
    try:
        return importlib.import_module("elasticrl._layers")
    except ImportError as error:
        logger.warning(
            "Models will run in plain torch, several times more slowly on a CPU (%s). "
            "Reinstall elasticrl with a C++ compiler at hand.",
            error,
        )
        return None


def runs_fast(weight: Tensor) -> bool:
    """Whether the layer that owns `weight` is running eagerly, in float32, on a CPU with oneDNN."""
    return (
        not torch.compiler.is_compiling()
        and weight.is_cpu
        and weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch.jit.is_tracing()
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and loops() is not None
    )
