"""Plain data, tensors and dataclasses of them as bytes. Decoding imports and calls nothing.

A frame is the length of its outline, the outline in msgpack, and then the tensors' bytes.
"""

import dataclasses
import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgpack
import numpy as np
import torch

from elasticrl.files import Spool

Classes = dict[str, type]

_PLAIN = (type(None), bool, int, float, str, bytes)
_ALIGN = 16
_PIECE = 4 << 20


def pack(plain: Any) -> bytes:
    """Small plain data. Floats stay float64; tuples and NumPy's arrays become lists."""
    return msgpack.packb(plain, default=_to_plain)


def pack_checked(plain: Any) -> bytes:
    """`pack` for users' data: what its readers would fail on fails here, in the sender."""
    data = pack(plain)
    try:
        unpack(data)
    except TypeError:
        raise TypeError(
            "Tuples cannot be sent to other peers as the keys of a dict here."
        ) from None
    return data


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, strict_map_key=False)


def unpack_all(data: bytes) -> list[Any]:
    """The values of several results of `pack`, joined."""
    unpacker = msgpack.Unpacker(strict_map_key=False)
    unpacker.feed(data)
    return list(unpacker)


def _to_plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"Only plain data can be sent to other peers here, not {type(value)}.")


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's values as uint8, in logical order whatever its strides."""
    dense = tensor.detach().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def frame_of(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


def encode(value: Any, classes: Classes) -> torch.Tensor:
    """`spooled`, as a tensor of bytes."""
    return frame_of(b"".join(spooled(value, classes).pieces()))


def spooled(value: Any, classes: Classes, shared: Sequence[torch.Tensor] = ()) -> Spool:
    """Copy `value` into a frame. Its dataclasses are noted in `classes`, for `decode`.

    The reader may have counterparts of the `shared` tensors, and needs no room for those.
    """
    places = {id(tensor): [place, len(shared)] for place, tensor in enumerate(shared)}
    tensors: list[tuple[int, torch.Tensor]] = []
    size = 0

    def outline(item: Any) -> Any:
        nonlocal size
        if isinstance(item, torch.Tensor):
            tensors.append((size, item))
            size += _aligned(item.nbytes)
            kind = str(item.dtype).removeprefix("torch.")
            return ["tensor", tensors[-1][0], kind, [*item.shape], places.get(id(item))]
        if isinstance(item, np.ndarray):
            return ["array", outline(torch.from_numpy(item.copy()))]
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, int) and item.bit_length() > 63:  # As in NumPy's random states.
            return ["int", hex(item)]
        if isinstance(item, _PLAIN):
            return item
        if isinstance(item, dict):
            return ["dict", *([outline(key), outline(entry)] for key, entry in item.items())]
        if isinstance(item, list | tuple):
            return ["list" if isinstance(item, list) else "tuple", *map(outline, item)]
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            name = f"{type(item).__module__}:{type(item).__qualname__}"
            classes[name] = type(item)
            fields = {f.name: outline(getattr(item, f.name)) for f in dataclasses.fields(item)}
            return ["dataclass", name, fields]
        raise TypeError(
            f"Cannot send {type(item)} to other peers: nothing is pickled. "
            "Use plain data, tensors, and dataclasses of them."
        )

    header = pack(outline(value))
    outline = None  # type: ignore[assignment]  # it refers to itself, and would keep the tensors until a garbage collection
    header = len(header).to_bytes(8, "little") + header
    spool = Spool(size)
    views = (bytes_of(tensor).cpu().numpy().data for _, tensor in tensors)
    for part in chain([memoryview(header)], views):
        spool.file.write(part)
        spool.file.write(bytes(-len(part) % _ALIGN))
    spool.file.flush()
    return spool


def decode(
    frame: torch.Tensor | Spool, classes: Classes, shared: Sequence[torch.Tensor] = ()
) -> Any:
    """The value in a frame. Its tensors are new and on the CPU, or are of `shared`, overwritten."""
    source = (
        frame if isinstance(frame, Spool) else Spool.of(lambda file: file.write(frame.numpy().data))
    )
    end = 8 + int.from_bytes(source.read(0, 8), "little")

    def build(item: Any) -> Any:
        match item:
            case ["tensor", offset, kind, shape, place]:
                tensor = torch.empty(shape, dtype=vars(torch)[kind])
                own = shared[place[0]] if place and place[1] == len(shared) else tensor
                fits = (own.shape, own.dtype) == (tensor.shape, tensor.dtype)
                if fits and own.is_cpu and own.is_contiguous():
                    tensor = own
                fill(tensor, source, _aligned(end) + offset)
                if fits and own is not tensor:
                    return own.copy_(tensor)
                torch.autograd.graph.increment_version(tensor)
                return tensor
            case ["int", digits]:
                return int(digits, 16)
            case ["array", tensor]:
                return build(tensor).numpy()
            case ["dict", *pairs]:
                return {build(key): build(entry) for key, entry in pairs}
            case ["list", *entries]:
                return [build(entry) for entry in entries]
            case ["tuple", *entries]:
                return tuple(build(entry) for entry in entries)
            case ["dataclass", name, fields]:
                instance: Any = object.__new__(classes.get(name) or _loaded_dataclass(name))
                for field in dataclasses.fields(instance):
                    object.__setattr__(instance, field.name, build(fields[field.name]))
                return instance
        return item

    try:
        return build(unpack(source.read(8, end - 8)))
    finally:
        build = None  # type: ignore[assignment]  # it refers to itself, and would keep the frame until a garbage collection


def fill(tensor: torch.Tensor, source: Spool, offset: int = 0) -> None:
    """A contiguous tensor on the CPU."""
    array = bytes_of(tensor).numpy()
    for start in range(0, len(array), _PIECE):
        part = array[start : start + _PIECE]
        part[:] = np.frombuffer(source.read(offset + start, len(part)), np.uint8)


def _aligned(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


def _loaded_dataclass(name: str) -> type:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not (isinstance(found, type) and dataclasses.is_dataclass(found)):
        raise TypeError(
            f"Another peer sent a {name}, which is not a dataclass that this program has "
            "imported. Define it at the top level of a module that every peer imports."
        )
    return found
