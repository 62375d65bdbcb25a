"""A CUDA stream for acting, so that a step waits for its own work and not for a gradient's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from elasticrl.hardware.devices import passes, require_agreement


class ActingStream:
    """All acting allocates and runs on it, and only within `apart`.

    Each stream waits for the other at the ends of `apart`. So neither sees half of the other's
    work, nor is given memory that the other still uses.
    """

    def __init__(self, device: torch.device, is_wanted: bool) -> None:
        self._device = device
        self._backend: Any = torch.get_device_module(device)
        self._stream: Any = None
        if is_wanted and device.type != "cpu" and not passes(self._check, "A stream for acting"):
            self._stream = None

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """On the main thread, around acting and whatever overlaps it."""
        if self._stream is None:
            yield
            return
        main = self._backend.current_stream(self._device)
        self._stream.wait_stream(main)
        try:
            yield
        finally:
            main.wait_stream(self._stream)

    def entered(self) -> contextlib.AbstractContextManager:
        """On the thread that acts."""
        return (
            contextlib.nullcontext() if self._stream is None else self._backend.stream(self._stream)
        )

    def _check(self) -> None:
        """Work that is passed back and forth must give what it does on one stream."""
        self._stream = self._backend.Stream(self._device, priority=-1)
        plain = torch.arange(1 << 20, device=self._device) % 97
        crossed = plain.clone()
        for _ in range(4):
            plain = (plain.cumsum(0) % 97).cumsum(0) % 89
            crossed = crossed.cumsum(0) % 97
            with self.apart(), self.entered():
                crossed = crossed.cumsum(0) % 89
        require_agreement(crossed, plain)
