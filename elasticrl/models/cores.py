"""Recurrent cores that forget at an episode's end."""

import torch
from torch import Tensor, nn

from elasticrl.models.contract import State


class EpisodicLSTM(nn.LSTM):
    """One LSTM layer, with `nn.LSTM`'s parameters, whose state is zeroed where `done` is set."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)

    def initial_state(self, batch_size: int) -> State:
        return tuple(self.weight_hh_l0.new_zeros(1, batch_size, self.hidden_size) for _ in "hc")

    def unroll(self, features: Tensor, done: Tensor, state: State) -> tuple[Tensor, State]:
        """Features `[T, B, F]` to outputs `[T, B, H]`; `done[t]` clears the state before frame t."""
        outputs = []
        for frame, alive in zip(features, ~done, strict=True):
            hidden, cell = (part * alive.view(1, -1, 1) for part in state)
            output, state = self(frame[None], (hidden, cell))
            outputs.append(output)
        return torch.cat(outputs), state
