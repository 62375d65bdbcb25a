"""Recurrent cores that forget at an episode's end."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from elasticrl.hardware.devices import passes, require_agreement
from elasticrl.models.contract import State
from elasticrl.models.fast.dense import Dense, Product
from elasticrl.models.fast.lstm import Recurrence
from elasticrl.models.fast.native import runs_fast
from elasticrl.models.fast.paths import FastPath
from elasticrl.models.fast.rows import DistinctRows
from elasticrl.models.stretches import unroll_stretches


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
        if _runs_in_stretches(features.device):
            return unroll_stretches(self, features, done.bool(), state)
        if not runs_fast(self.weight_hh_l0):
            return self.unroll_plainly(features, done, state)
        projected = Dense(self.weight_ih_l0, self.total_bias())(features.flatten(0, 1))
        return self.unroll_projected([DistinctRows.of(projected)], done, state, FastPath())

    def unroll_plainly(self, features: Tensor, done: Tensor, state: State) -> tuple[Tensor, State]:
        """`unroll` on any device and in any precision, by one call of `nn.LSTM` a frame."""
        if not features.is_cpu and torch.is_autocast_enabled(kind := features.device.type):
            with torch.autocast(kind, enabled=False):  # which would give cuDNN float16
                return self.unroll_plainly(features.float(), done, state)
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


def _runs_in_stretches(device: torch.device) -> bool:
    if device.type == "cpu" or torch.compiler.is_compiling():
        return False
    return _stretches_work(device, torch.is_autocast_enabled(device.type))


@functools.cache
def _stretches_work(device: torch.device, in_autocast: bool) -> bool:
    what = f"Running the LSTM over whole stretches{' in bfloat16' * in_autocast}"
    return passes(functools.partial(check_stretches, device), what)


def check_stretches(device: torch.device) -> None:
    """Raise unless outputs, states and gradients are the plain path's."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        lstm, done = EpisodicLSTM(16, 32).to(device), (torch.rand(9, 6) < 0.25).to(device)
        features, mixture = torch.randn(9, 6, 16).to(device), torch.randn(9, 6, 32).to(device)
        state = tuple(torch.randn(2, 1, 6, 32).to(device))
        results = []
        for unroll in (functools.partial(unroll_stretches, lstm), lstm.unroll_plainly):
            outputs, after = unroll(features, done, state)
            gradients = torch.autograd.grad((outputs * mixture).sum(), list(lstm.parameters()))
            with torch.no_grad():
                results.append((outputs, after, gradients, unroll(features[:1], done[:1], state)))
        require_agreement(results[0], results[1])
