"""Whether the models' fast path, which needs oneDNN and our compiled loops, can run."""

import functools
from typing import Any

import torch
from torch import Tensor

from elasticrl.errors import import_compiled


@functools.cache
def loops() -> Any:
    """The compiled module; or None, with one warning."""
    return import_compiled(
        "elasticrl._layers", "Models will run in plain torch, several times more slowly on a CPU"
    )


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
