"""In a game of several agents, the frames of an absent one count in no loss and no statistic."""

import math

import torch
from torch import Tensor

from elasticrl.models.contract import Tensors

#: In the frames of such a game: whether the row's agent is in it, and so acts on this frame.
PRESENT = "agent_present"


def presence(frames: Tensors, times: slice = slice(None)) -> Tensor | None:
    """None if every frame counts."""
    return frames[PRESENT][times] if PRESENT in frames else None


def counted(values: Tensor, present: Tensor | None, otherwise: float = math.nan) -> Tensor:
    """`values` where the agent is present; statistics leave out what is not finite.

    `present` may have one more frame than `values`. Values of another shape stay as they are.
    """
    if present is None or not _are_per_frame(values, present):
        return values
    mask = present[: len(values)].view(*values.shape[:2], *[1] * (values.ndim - 2))
    return torch.where(mask, values, otherwise)


def all_counted(measurements: Tensors, present: Tensor | None) -> Tensors:
    if present is None:
        return measurements
    return {name: counted(values.detach(), present) for name, values in measurements.items()}


def mean(values: Tensor, present: Tensor | None) -> Tensor:
    """0 if no agent is present."""
    if present is None or not _are_per_frame(values, present):
        return values.float().mean()
    count = present[: len(values)].sum() * math.prod(values.shape[2:])
    return counted(values.float(), present, 0.0).sum() / count.clamp(min=1)


def _are_per_frame(values: Tensor, present: Tensor) -> bool:
    frames, lanes = present.shape
    return values.shape[:2] in ((frames, lanes), (frames - 1, lanes))
