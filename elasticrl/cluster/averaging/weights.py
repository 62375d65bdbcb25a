"""A model's tensors as a whole: described, hashed, copied out and overwritten."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import xxhash

from elasticrl.cluster.averaging.gradients import all_finite
from elasticrl.cluster.net import codec
from elasticrl.files import Spool


class Weights:
    """For the main loop's thread only."""

    def __init__(self, parameters: Iterable[torch.Tensor], buffers: Iterable[torch.Tensor]) -> None:
        self.parameters, self.buffers = list(parameters), list(buffers)
        #: What the checksum covers beside the parameters.
        self.extra: Callable[[], Iterable[torch.Tensor]] = tuple
        self._classes: codec.Classes = {}

    def terms(self) -> dict[str, str]:
        frozen = [i for i, parameter in enumerate(self.parameters) if not parameter.requires_grad]
        terms = {"parameters": _describe(self.parameters), "buffers": _describe(self.buffers)}
        if frozen:
            terms["frozen parameters"] = " ".join(map(str, frozen))
        return terms

    def checksum(self) -> str:
        digest = xxhash.xxh3_64()
        for part in _on_cpu([codec.bytes_of(each) for each in (*self.parameters, *self.extra())]):
            digest.update(part.numpy().data)
        return digest.hexdigest()

    def finite(self) -> bool:
        return all_finite([tensor.detach() for tensor in (*self.parameters, *self.extra())])

    def pack_state(self, state: Any) -> Spool:
        value = self.parameters, self.buffers, state
        return codec.spooled(value, self._classes, self._replicated())

    @torch.no_grad()
    def load_state(self, frame: Spool) -> Any:
        """Overwrite parameters and buffers in place; returns what was packed with them."""
        parameters, buffers, state = codec.decode(frame, self._classes, self._replicated())
        _overwrite(self.parameters + self.buffers, parameters + buffers)
        return state

    def pack_buffers(self) -> torch.Tensor:
        return codec.encode(self.buffers, self._classes)

    @torch.no_grad()
    def load_buffers(self, frame: torch.Tensor) -> None:
        _overwrite(self.buffers, codec.decode(frame, self._classes))

    def _replicated(self) -> list[torch.Tensor]:
        return [*self.parameters, *self.buffers, *self.extra()]


def _on_cpu(parts: list[torch.Tensor]) -> list[torch.Tensor]:
    """With one wait for a GPU, however many there are."""
    elsewhere = [part for part in parts if not part.is_cpu]
    if not elsewhere:
        return parts
    joined = torch.cat([part.to(elsewhere[0].device) for part in elsewhere]).cpu()
    fetched = iter(joined.split([len(part) for part in elsewhere]))
    return [part if part.is_cpu else next(fetched) for part in parts]


def _overwrite(targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        if value is not target:
            target.copy_(value)


def _describe(tensors: Sequence[torch.Tensor]) -> str:
    layout = repr([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
    numbers = sum(tensor.numel() for tensor in tensors)
    digest = xxhash.xxh32_hexdigest(layout.encode())
    return f"{numbers:,} numbers in {len(tensors)} tensors (shapes and types {digest})"
