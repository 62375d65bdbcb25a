"""An LSTM's recurrence, with a fused cell."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from elasticrl.models.fast.dense import Product, weight_gradient
from elasticrl.models.fast.native import loops
from elasticrl.models.fast.rows import DistinctRows, gather, scatter


class Recurrence(torch.autograd.Function):
    """The LSTM's steps. Only the state's own projection is left inside the loops over time."""

    @staticmethod
    def forward(
        ctx: Any,
        recur: Product,
        indices: tuple[np.ndarray, ...],
        done: Tensor,
        weight: Tensor,
        first_hidden: Tensor,
        first_cell: Tensor,
        *tables: Tensor,
    ) -> tuple[Tensor, Tensor]:
        steps, lanes = done.shape
        gates = gather([*map(DistinctRows, tables, indices)]).view(steps, lanes, -1)
        hiddens = gates.new_empty(steps, lanes, weight.shape[1])
        cells = gates.new_empty(steps + 1, lanes, weight.shape[1])
        cells[:1] = first_cell
        g, c, h, ends = (each.numpy() for each in (gates, cells, hiddens, done.contiguous()))
        for t in range(steps):
            recurrent = recur(hiddens[t - 1] if t else first_hidden[0]).numpy()
            loops().lstm_cell(g[t], recurrent, c[t], ends[t], c[t + 1], h[t])
        ctx.save_for_backward(done, weight, first_hidden, gates, hiddens, cells)
        ctx.tables = [(index, len(table)) for index, table in zip(indices, tables, strict=True)]
        return hiddens, cells[-1:].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_hiddens: Tensor, d_last_cell: Tensor) -> tuple[Tensor | None, ...]:
        done, weight, first_hidden, gates, hiddens, cells = ctx.saved_tensors
        _, _, _, needs_weight, needs_hidden, _, *needs_tables = ctx.needs_input_grad
        recur = Product(weight.t(), reused=len(done) > 1)
        cleared = done[..., None]
        d_gates = torch.empty_like(gates)
        d_cell = d_last_cell.clone(memory_format=torch.contiguous_format)
        d_hidden = torch.zeros_like(hiddens[0])
        g, c, ends, d_g, d_c = (
            each.numpy() for each in (gates, cells, done.contiguous(), d_gates, d_cell[0])
        )
        for t in reversed(range(len(done))):
            d_h = d_hidden.add_(d_hiddens[t]).numpy()
            loops().lstm_cell_backward(g[t], c[t], c[t + 1], ends[t], d_h, d_c, d_g[t])
            if t or needs_hidden:
                d_hidden = recur(d_gates[t])
                d_hidden.numpy()[ends[t]] = 0

        d_gates, d_weight = d_gates.flatten(0, 1), None
        if needs_weight:
            earlier = torch.cat([first_hidden, hiddens[:-1]]).masked_fill_(cleared, 0)
            d_weight = weight_gradient(d_gates, earlier.flatten(0, 1))
        d_tables = [
            scatter(d_gates, *table) if needed else None
            for table, needed in zip(ctx.tables, needs_tables, strict=True)
        ]
        d_first_hidden = d_hidden[None] if needs_hidden else None
        return None, None, None, d_weight, d_first_hidden, d_cell, *d_tables
