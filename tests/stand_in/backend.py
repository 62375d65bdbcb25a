"""The part of `torch.cuda` that the trainer uses, for the stand-in device."""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _DummyBackendModule


class Graph:
    """As CUDA's, it repeats the same operations on the same memory, and none of the Python."""

    def __init__(self, meter):
        self.meter, self.launches = meter, []

    def replay(self):
        self.meter.operations[self.meter.account, "replay"] += 1
        for compute, kept in self.launches:
            for target, value in zip(tree_leaves(kept), tree_leaves(compute()), strict=True):
                if target is not value:
                    target.copy_(value)


class Backend(_DummyBackendModule):
    """Its work is done at once, so its streams have nothing to wait for."""

    def __init__(self, meter):
        self.CUDAGraph = lambda: Graph(meter)
        self.Stream = self.current_stream = lambda *_, **__: SimpleNamespace(
            wait_stream=lambda _: None
        )
        self.stream = contextlib.nullcontext

    @contextlib.contextmanager
    def graph(self, graph, capture_error_mode):
        graph.meter.capture = graph.launches
        try:
            yield
        finally:
            graph.meter.capture = None
        for _, kept in graph.launches:  # a capture computes nothing
            for tensor in tree_leaves(kept):
                if isinstance(tensor, torch.Tensor):
                    tensor.zero_()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)
