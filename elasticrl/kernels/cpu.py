"""The vectorised CPU kernel of csrc/vtrace/cpu.cpp."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from elasticrl.kernels import checks
from elasticrl.kernels.base import Kernel
from elasticrl.kernels.twin import Clipping


class CpuKernel(Kernel):
    """The kernel as compiled for one instruction set."""

    def __init__(self, instruction_set: str, variant: Any) -> None:
        self.description = f"fused CPU kernel ({instruction_set})"
        self._variant = variant

    def _readable(self, logits: Tensor) -> Tensor:
        return logits.float().contiguous()

    def _forward(self, tensors: list[Tensor], shape: torch.Size, clipping: Clipping) -> None:
        if not self._variant.forward(*map(Tensor.data_ptr, tensors), *shape, *clipping):
            raise checks.action_error(tensors[2], shape[2])

    def _backward(self, tensors: list[Tensor], shape: torch.Size) -> None:
        self._variant.backward(*map(Tensor.data_ptr, tensors), *shape)

    def _targets(self, tensors: list[Tensor], shape: torch.Size, clipping: Clipping) -> None:
        self._variant.targets(*map(Tensor.data_ptr, tensors), *shape, *clipping)


def available() -> dict[str, CpuKernel]:
    """A kernel for each instruction set that this CPU has, fastest first."""
    variants = import_module("elasticrl._vtrace").variants()
    return {name: CpuKernel(name, variant) for name, variant in variants.items()}
