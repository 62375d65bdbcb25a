"""A device that computes on the CPU, refuses what a GPU would, and counts what it would cost.

Registering it cannot be undone, so it needs a process of its own.
"""

import threading
from collections import Counter
from functools import partial
from typing import ClassVar

import torch
from torch.optim.optimizer import _foreach_supported_types as optimizers_types
from torch.utils._foreach_utils import _foreach_supported_types as utilities_types
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import (
    _setup_privateuseone_for_python_backend,
)

from tests.stand_in.backend import Backend

aten = torch.ops.aten
NAME = "standin"
#: They launch no kernel, as views do not.
FREE = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
}
#: The host needs their values, or the size of their result.
READS = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.equal,
    aten._unique2,
    aten.bincount,
}
READS |= {aten.allclose, aten._linalg_check_errors}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Meter(threading.local):
    """What is done on each thread is charged to that thread's `account`."""

    account = "other"
    #: What has been launched since a graph's capture began, if one has.
    capture = None

    def __init__(self, operations, waits):
        self.operations, self.waits = operations, waits


class OnDevice(torch.Tensor):
    meter = Meter(Counter(), Counter())
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        return cls._make_wrapper_subclass(
            cls, inner.shape, **layout, dtype=inner.dtype, device=f"{NAME}:0"
        )

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return f"OnDevice({self.inner})"

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return (
            torch.nn.Parameter(copy, self.requires_grad)
            if isinstance(self, torch.nn.Parameter)
            else copy
        )

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["inner"])

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        self.inner = other.inner

    def new_tensor(self, data):
        return torch.tensor(data, dtype=self.dtype, device=self.device)

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, *args, **(kwargs or {}))


def _run(function, *args, **kwargs):
    kind, meter = function.overloadpacket, OnDevice.meter
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    on_host = [each for each in tensors if not isinstance(each, OnDevice)]
    leaves_device = (
        "device" in kwargs and kwargs["device"] is not None and kwargs["device"].type == "cpu"
    )
    if kind in (aten.copy_, aten._to_copy):
        is_download = leaves_device or (not isinstance(args[0], OnDevice) and kind is aten.copy_)
        is_async = kwargs.get("non_blocking") or args[2:] == (True,)
        waits = (is_download or bool(on_host)) and not is_async
    elif kind in INDEXING and isinstance(args[0], OnDevice):
        indices = [each for each in args[1] if each is not None]
        waits = any(not isinstance(each, OnDevice) or each.dtype == torch.bool for each in indices)
    elif any(each.ndim for each in on_host):
        raise RuntimeError(f"{function} was given tensors on the CPU and on {NAME}.")
    else:
        waits = kind in READS
    if kwargs.get("generator") and kwargs["generator"]._cdata not in Generator.on_device:
        raise RuntimeError(f"{function} on {NAME} was given the CPU's generator.")
    inner_args, inner_kwargs = tree_map(_unwrapped, (args, kwargs))
    compute = partial(_ONLY_ON_GPUS.get(kind, function), *inner_args, **inner_kwargs)
    launches = not (function.is_view or kind in FREE)
    if meter.capture is not None and (waits or (launches and any(each.ndim for each in on_host))):
        raise RuntimeError(f"{function} needs the host, which is not permitted during a capture.")
    result = compute()
    if launches and meter.capture is not None:
        meter.capture.append((compute, result))
    elif launches:
        meter.operations[meter.account, kind.__name__] += 1
    if waits:
        meter.waits[meter.account, kind.__name__] += 1
    if leaves_device or (kind is aten.copy_ and not isinstance(args[0], OnDevice)):
        return result
    result = tree_map(
        lambda each: OnDevice(each) if isinstance(each, torch.Tensor) else each, result
    )
    if result is None or not any(each.alias_info for each in function._schema.returns):
        return result
    return return_and_correct_aliasing(function, args, kwargs, result)


def _unwrapped(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.inner if isinstance(value, OnDevice) else value


def _fused_lstm_cell(from_input, from_hidden, cell, *biases):
    gates = from_input + from_hidden + sum(each for each in biases if each is not None)
    enter, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


_ONLY_ON_GPUS = {aten._thnn_fused_lstm_cell: _fused_lstm_cell}


class _WholeRecurrence(torch.autograd.Function):
    """As cuDNN's: one operation forward and one backward, whatever the length."""

    @staticmethod
    def forward(ctx, run, *tensors):
        if not all(isinstance(each, OnDevice) for each in tensors):
            raise RuntimeError(f"A recurrent layer was given tensors on the CPU and on {NAME}.")
        if tensors[0].dtype == torch.float16:
            raise RuntimeError("An LSTM ran in float16, which overflows.")
        OnDevice.meter.operations[OnDevice.meter.account, "rnn"] += 1
        with torch.enable_grad():
            ctx.inputs = [each.inner.detach().requires_grad_() for each in tensors]
            ctx.outputs = run(*ctx.inputs)
        return tuple(OnDevice(each.detach()) for each in ctx.outputs)

    @staticmethod
    def backward(ctx, *grads):
        OnDevice.meter.operations[OnDevice.meter.account, "rnn_backward"] += 1
        found = torch.autograd.grad(ctx.outputs, ctx.inputs, [each.inner for each in grads])
        return None, *map(OnDevice, found)


def _lstm(data, state, weights, *options, sizes=()):
    def run(data, hidden, cell, *weights):
        return torch.lstm(data, *sizes, (hidden, cell), weights, *options)

    return _WholeRecurrence.apply(run, data, *state, *weights)


def _gru(data, state, weights, *options):
    def run(data, state, *weights):
        return torch.gru(data, state, weights, *options)

    return _WholeRecurrence.apply(run, data, state, *weights)


class Generator(torch.Generator):
    """torch can make none for a device that is written in Python."""

    #: By address, which is all that reaches an operation.
    on_device: ClassVar[dict] = {}

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        if torch.device(device).type == NAME:
            self.on_device[self._cdata] = self


def _through_the_cpu(make):
    """`torch.tensor` and its like do not reach a device that is written in Python."""

    def made(data, *args, device=None, **kwargs):
        tensor = make(data, *args, **kwargs)
        return tensor if device is None else tensor.to(device)

    return made


def _casting(function, dtype=None):
    """As CUDA's autocast."""

    def cast(value):
        is_float = isinstance(value, OnDevice) and value.is_floating_point()
        return value.to(dtype or torch.get_autocast_dtype(NAME)) if is_float else value

    def run(*args, **kwargs):
        with torch.autocast(NAME, enabled=False):
            return function(*tree_map(cast, args), **kwargs)

    return run


def register():
    """Returns the device, and libraries that must be kept for as long as it is used."""
    _setup_privateuseone_for_python_backend(NAME, Backend(OnDevice.meter))
    torch.autograd.set_multithreading_enabled(False)
    optimizers_types.append(OnDevice)
    utilities_types.append(OnDevice)
    torch.Generator = Generator
    torch.tensor, torch.as_tensor = map(_through_the_cpu, (torch.tensor, torch.as_tensor))
    fallback, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(_run, "PrivateUse1")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    library.impl("gru.input", _gru, "AutogradPrivateUse1")
    library.impl("lstm.input", _lstm, "AutogradPrivateUse1")
    library.impl(
        "lstm.data",
        lambda data, sizes, *rest: _lstm(data, *rest, sizes=[sizes]),
        "AutogradPrivateUse1",
    )
    for name in (
        "linear",
        "conv1d",
        "conv2d",
        "matmul",
        "addmm",
        "lstm_cell",
        "scaled_dot_product_attention",
    ):
        library.impl(name, _casting(getattr(aten, name)), "AutocastPrivateUse1")
    for name in ("input", "data"):  # as cuDNN's, whatever dtype was asked for
        library.impl(
            f"lstm.{name}", _casting(getattr(aten.lstm, name), torch.float16), "AutocastPrivateUse1"
        )
    return torch.device(NAME, 0), (fallback, library)
