"""Recurrent cores that forget at an episode's end."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from elasticrl.models.contract import State
from elasticrl.models.fast.dense import Dense, Product
from elasticrl.models.fast.lstm import Recurrence
from elasticrl.models.fast.native import runs_fast
from elasticrl.models.fast.paths import FastPath
from elasticrl.models.fast.rows import DistinctRows


class EpisodicLSTM(nn.LSTM):
    """One LSTM layer, with `nn.LSTM`'s parameters, whose state is zeroed where `done` is set."""

    weight_ih_l0: nn.Parameter
    weight_hh_l0: nn.Parameter
    bias_ih_l0: nn.Parameter
    bias_hh_l0: nn.Parameter

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)

    def initial_state(self, batch_size: int) -> State:
        return tuple(self.weight_hh_l0.new_zeros(1, batch_size, self.hidden_size) for _ in "hc")

    def unroll(self, features: Tensor, done: Tensor, state: State) -> tuple[Tensor, State]:
        """Features `[T, B, F]` to outputs `[T, B, H]`; `done[t]` clears the state before t."""
        if not runs_fast(self.weight_hh_l0):
            return self.unroll_plainly(features, done, state)
        projected = Dense(self.weight_ih_l0, self.total_bias())(features.flatten(0, 1))
        return self.unroll_projected([DistinctRows.of(projected)], done, state, FastPath())

    def unroll_plainly(self, features: Tensor, done: Tensor, state: State) -> tuple[Tensor, State]:
        """`unroll` on any device and in any precision, by one call of `nn.LSTM` a frame."""
        outputs = []
        for frame, alive in zip(features, done.logical_not(), strict=True):
            hidden, cell = (part * alive.view(1, -1, 1) for part in state)
            output, state = self(frame[None], (hidden, cell))
            outputs.append(output)
        return torch.cat(outputs), state

    def total_bias(self) -> Tensor:
        return self.bias_ih_l0 + self.bias_hh_l0

    def unroll_projected(
        self, parts: Sequence[DistinctRows], done: Tensor, state: State, path: FastPath
    ) -> tuple[Tensor, State]:
        """`unroll`, from parts `[T * B, 4 * H]` that sum to the projected input and both biases."""
        weight = self.weight_hh_l0
        recur = path.once(self, lambda: Product(weight, reused=path.reused or len(done) > 1))
        tables, indices = zip(*parts, strict=True)
        hidden, cell = Recurrence.apply(recur, indices, done.bool(), weight, *state, *tables)
        return hidden, (hidden[-1:].clone(), cell)
