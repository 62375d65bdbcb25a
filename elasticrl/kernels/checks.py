"""What the V-trace operation accepts. The kernels trust the shapes that pass here."""

import math

import torch
from torch import Tensor

from elasticrl.kernels.twin import Clipping, Steps

_ACTION_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def clipping(rho: float | None, pg_rho: float | None, c: float | None, lambda_: float) -> Clipping:
    """The settings of a call, with None as no bound."""
    if not 0 <= lambda_ <= 1:
        raise ValueError(f"lambda_ must be between 0 and 1, not {lambda_}.")
    return Clipping(
        _threshold("clip_rho_threshold", rho),
        _threshold("clip_pg_rho_threshold", pg_rho),
        _threshold("clip_c_threshold", c),
        float(lambda_),
    )


def _threshold(name: str, value: float | None) -> float:
    if value is None:
        return math.inf
    if not value >= 0:
        raise ValueError(f"{name} must be 0 or more, or None for no clipping, not {value}.")
    return float(value)


def policies(behavior_logits: Tensor, target_logits: Tensor, actions: Tensor) -> None:
    """Both policies are [T, B, A] with A > 0, and the actions [T, B] integers."""
    shape, device = target_logits.shape, target_logits.device
    if len(shape) != 3 or shape[2] == 0:
        raise ValueError(f"The logits must be [T, B, A] with A > 0, not {list(shape)}.")
    expect("The target logits", target_logits, shape, device)
    expect("The behavior logits", behavior_logits, shape, device)
    expect("actions", actions, (shape[0], shape[1]), device, _ACTION_DTYPES)


def steps(like: Tensor, given: Steps) -> None:
    """The transitions are [T, B] floats, as `like` is, and the bootstrap value is [B]."""
    discounts, rewards, values, bootstrap_value = given
    shape, device = like.shape, like.device
    if len(shape) != 2:
        raise ValueError(f"V-trace takes time-major [T, B] tensors, not {list(shape)}.")
    expect("discounts", discounts, shape, device)
    expect("rewards", rewards, shape, device)
    expect("values", values, shape, device)
    expect("bootstrap_value", bootstrap_value, (shape[1],), device)


def action_range(actions: Tensor, num_actions: int) -> None:
    """For the twin. Where looking would stall a GPU or break a graph, its `gather` objects."""
    if actions.is_cpu and not torch.compiler.is_compiling():
        wide = actions.long()
        if ((wide < 0) | (wide >= num_actions)).any():
            raise action_error(actions, num_actions)


def action_error(actions: Tensor, num_actions: int) -> IndexError:
    """The error for actions that the logits do not cover."""
    return IndexError(
        f"actions must be between 0 and {num_actions - 1} for these logits, "
        f"but range from {int(actions.min())} to {int(actions.max())}."
    )


def expect(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...],
    device: torch.device,
    dtypes: tuple[torch.dtype, ...] = _FLOAT_DTYPES,
) -> None:
    """Raise unless the tensor has this shape and device, and one of these dtypes."""
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}.")
    if tensor.dtype not in dtypes:
        allowed = ", ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must have one of the dtypes {allowed}, not {tensor.dtype}.")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the other inputs, not {tensor.device}.")
