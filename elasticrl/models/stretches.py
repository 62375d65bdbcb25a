"""An LSTM on a GPU: one call over whole stretches between episode ends, or one cell for a frame."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from elasticrl.hardware.devices import on_host, upload_all
from elasticrl.models.contract import State


class Stretches(NamedTuple):
    """An unroll, cut where episodes end, as a packed sequence: the longest stretch comes first."""

    #: For each packed row, its frame's place in the flat unroll; and the other way round.
    order: np.ndarray
    back: np.ndarray
    #: For each stretch, the lane whose state it goes on from, or the number of lanes for none.
    origins: np.ndarray
    #: For each lane, the stretch that it ends with.
    finals: np.ndarray
    #: How many stretches reach each step.
    sizes: np.ndarray

    @classmethod
    def of(cls, done: np.ndarray) -> "Stretches":
        steps, count = done.shape
        lanes, starts = np.nonzero((done | (np.arange(steps) == 0)[:, None]).T)
        lengths = np.diff(lanes * steps + starts, append=count * steps)
        ranked = np.argsort(-lengths, kind="stable")
        lanes, starts, lengths = lanes[ranked], starts[ranked], lengths[ranked]
        times = np.arange(lengths[0])[:, None]
        order = ((starts + times) * count + lanes)[times < lengths]
        (last,) = np.nonzero(starts + lengths == steps)
        origins = np.where(done[starts, lanes], count, lanes)
        return cls(
            order, order.argsort(), origins, last[lanes[last].argsort()], (times < lengths).sum(1)
        )


def unroll_stretches(
    lstm: nn.LSTM, features: Tensor, done: Tensor, state: State
) -> tuple[Tensor, State]:
    """As `EpisodicLSTM.unroll`."""
    kind = features.device.type
    weights: list[Any] = list(lstm.parameters())
    if len(done) == 1 and not torch.is_grad_enabled():
        cleared = done.view(-1, 1)
        hidden, cell = torch.lstm_cell(
            features[0], [each[0].masked_fill(cleared, 0) for each in state], *weights
        )
        return hidden[None], (hidden[None], cell[None])

    *places, sizes = Stretches.of(on_host(done).numpy())
    order, back, origins, finals = upload_all(dict(enumerate(places)), features.device).values()
    first = nn.functional.pad(torch.cat(state), (0, 0, 0, 1)).index_select(1, origins)
    rows = features.flatten(0, 1).index_select(0, order)
    if torch.is_autocast_enabled(kind):
        # Left to autocast, cuDNN would run in float16, which overflows without loss scaling.
        dtype = torch.get_autocast_dtype(kind)
        rows, first, weights = rows.to(dtype), first.to(dtype), _side_by_side(weights, dtype)
    # With biases, one layer and no dropout, in one direction.
    options: Any = True, 1, 0.0, torch.is_grad_enabled(), False
    with torch.autocast(kind, enabled=False):
        outputs, *last = torch.lstm(
            rows, torch.from_numpy(sizes), first.split(1), weights, *options
        )
    after = tuple(each.index_select(1, finals) for each in last)
    return outputs.index_select(0, back).view(*done.shape, -1), after


def _side_by_side(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Any]:
    """In one buffer, or cuDNN would copy them into one, with a warning."""
    parts = (
        torch.cat([each.flatten() for each in weights])
        .to(dtype)
        .split([each.numel() for each in weights])
    )
    return [part.view(each.shape) for part, each in zip(parts, weights, strict=True)]
