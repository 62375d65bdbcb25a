"""Plain data, tensors and dataclasses of them as bytes. Decoding imports and calls nothing.

A frame is the length of its outline, the outline in msgpack, and then the tensors' bytes.
"""

import dataclasses
import math
import sys
from typing import Any

import msgpack
import numpy as np
import torch

Classes = dict[str, type]

_PLAIN = (type(None), bool, int, float, str, bytes)
_ALIGN = 16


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
    """Copy `value` into a frame. Its dataclasses are noted in `classes`, for `decode`."""
    tensors: list[tuple[int, torch.Tensor]] = []
    size = 0

    def outline(item: Any) -> Any:
        nonlocal size
        if isinstance(item, torch.Tensor):
            tensors.append((size, item))
            size += _aligned(item.nbytes)
            return ["tensor", tensors[-1][0], str(item.dtype).removeprefix("torch."), [*item.shape]]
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
    header = len(header).to_bytes(8, "little") + header
    start = _aligned(len(header))
    frame = torch.zeros(start + size, dtype=torch.uint8)
    frame.numpy()[: len(header)] = np.frombuffer(header, np.uint8)
    for offset, tensor in tensors:
        frame[start + offset :][: tensor.nbytes].copy_(bytes_of(tensor))
    return frame


def decode(frame: torch.Tensor, classes: Classes) -> Any:
    """The value in a frame, with its tensors on the CPU."""
    raw = frame.numpy()
    end = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    body = frame[_aligned(end) :]

    def build(item: Any) -> Any:
        match item:
            case ["tensor", offset, dtype_name, shape]:
                dtype = vars(torch)[dtype_name]
                data = body[offset : offset + math.prod(shape) * dtype.itemsize]
                return data.clone().view(dtype).reshape(shape)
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

    return build(unpack(raw[8:end].tobytes()))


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
