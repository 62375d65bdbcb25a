"""The CUDA kernel of csrc/vtrace/vtrace.cu, compiled by NVRTC and launched through cuda-core."""

import functools
from abc import abstractmethod
from pathlib import Path
from types import MappingProxyType
from typing import Any, TextIO

import torch
from torch import Tensor

from elasticrl.errors import import_extra
from elasticrl.kernels.base import Kernel
from elasticrl.kernels.twin import Clipping

SOURCE = Path(__file__).parents[1] / "csrc" / "vtrace" / "vtrace.cu"
ENTRY_POINTS = ("vtrace_forward", "vtrace_backward", "vtrace_targets")
THREADS = 512
#: Unrolls to a block. Eight floats fill one 32-byte memory transaction.
COLUMNS = 8
MACROS = (f"THREADS={THREADS}", f"COLUMNS={COLUMNS}")
_WARP = 32
_FORMATS = MappingProxyType({torch.float32: 0, torch.bfloat16: 1, torch.float16: 2})


class GridKernel(Kernel):
    """The grids and arguments that vtrace.cu expects, whatever runs it."""

    def _readable(self, logits: Tensor) -> Tensor:
        return (logits if logits.dtype in _FORMATS else logits.float()).contiguous()

    def _forward(self, tensors: list[Tensor], shape: torch.Size, clipping: Clipping) -> None:
        formats = [_FORMATS[logits.dtype] for logits in tensors[:2]]
        scalars = (*shape, *map(float, clipping), *formats, _team_width(shape[2]))
        self._launch("vtrace_forward", _blocks(shape[1], COLUMNS), tensors, scalars)

    def _backward(self, tensors: list[Tensor], shape: torch.Size) -> None:
        width = _team_width(shape[2])
        blocks = _blocks(shape[0] * shape[1], THREADS // width)
        scalars = (*shape, _FORMATS[tensors[0].dtype], width)
        self._launch("vtrace_backward", blocks, tensors, scalars)

    def _targets(self, tensors: list[Tensor], shape: torch.Size, clipping: Clipping) -> None:
        scalars = (*shape, *map(float, clipping))
        self._launch("vtrace_targets", _blocks(shape[1], COLUMNS), tensors, scalars)

    @abstractmethod
    def _launch(
        self, name: str, blocks: int, tensors: list[Tensor], scalars: tuple[int | float, ...]
    ) -> None:
        """Run blocks of THREADS threads, passing ints as 64-bit integers and floats as doubles."""


class CudaKernel(GridKernel):
    """The kernel on one GPU."""

    def __init__(self, index: int) -> None:
        self._core = import_extra("cuda.core", "cuda")
        self._index = index
        self._device = self._core.Device(index)
        self._wrap_stream = functools.cache(self._core.Stream.from_handle)
        architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(index))
        self.description = f"fused CUDA kernel ({architecture})"
        with torch.cuda.device(index):
            self._device.set_current()
            code = _compiled(architecture)
            self._functions = {name: code.get_kernel(name) for name in ENTRY_POINTS}

    def _launch(
        self, name: str, blocks: int, tensors: list[Tensor], scalars: tuple[int | float, ...]
    ) -> None:
        config = self._core.LaunchConfig(grid=blocks, block=THREADS)
        addresses = map(Tensor.data_ptr, tensors)
        with torch.cuda.device(self._index):
            # Autograd's threads may have no context yet, and the driver does not make one.
            self._device.set_current()
            stream = self._wrap_stream(torch.cuda.current_stream(self._index).cuda_stream)
            self._core.launch(stream, config, self._functions[name], *addresses, *scalars)


def compile_source(architecture: str, report: TextIO | None = None) -> Any:
    """Machine code for, say, "sm_80"; needs no GPU. `report` gets the use of registers."""
    core = import_extra("cuda.core", "cuda")
    options = core.ProgramOptions(
        name=SOURCE.name,
        arch=architecture,
        std="c++17",
        define_macro=list(MACROS),
        # A hit in the driver's cache would report nothing.
        **({} if report is None else {"ptxas_options": "-v", "no_cache": True}),
    )
    return core.Program(SOURCE.read_text(), "c++", options).compile("cubin", logs=report)


_compiled = functools.cache(compile_source)


def _team_width(num_actions: int) -> int:
    """The lanes that share a row: a power of two, so that a warp holds whole teams."""
    return min(_WARP, 1 << (num_actions - 1).bit_length())


def _blocks(items: int, per_block: int) -> int:
    return (items + per_block - 1) // per_block
