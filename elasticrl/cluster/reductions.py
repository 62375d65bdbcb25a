"""`Group.all_reduce`: named reductions that complete once every member has called."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from elasticrl.cluster.membership.epoch import Rest
from elasticrl.cluster.membership.notices import View
from elasticrl.cluster.membership.shared_state import SharedState
from elasticrl.cluster.net import codec
from elasticrl.cluster.net.transport import SUMMABLE, Mesh

_CHANGED = "the group's membership changed before every member had called"


class Future:
    """The result of an `all_reduce`. Its `op` runs on the thread that asks for the result."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._settled = threading.Event()
        self._compute: Callable[[], Any] | None = None
        self._result: Any = None
        self._error: Exception | None = None

    def done(self) -> bool:
        """Whether it has succeeded or failed."""
        return self._settled.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it is done, after waiting up to `timeout` seconds for that."""
        return self._settled.wait(timeout)

    def exception(self) -> Exception | None:
        """Why it failed; None if it succeeded or is not done."""
        if self.done() and self._compute is not None:
            compute, self._compute = self._compute, None
            try:
                self._result = compute()
            except Exception as error:
                self._error = error
        return self._error

    def result(self, timeout: float | None = None) -> Any:
        """The combined value. Raises why it failed, or TimeoutError after `timeout` seconds."""
        if not self.wait(timeout):
            raise TimeoutError(f"all_reduce '{self._name}' still waits for other members.")
        if error := self.exception():
            raise error
        return self._result

    def cancel(self) -> None:
        """Stop waiting. The other members still get this one's value."""
        self.fail("it was cancelled")

    def fail(self, reason: str) -> None:
        if not self.done():
            self._error = RuntimeError(f"all_reduce '{self._name}' failed: {reason}.")
            self._settled.set()

    def succeed(self, compute: Callable[[], Any]) -> None:
        if not self.done():
            self._compute = compute
            self._settled.set()


class _Call(NamedTuple):
    future: Future
    #: Without `op`, a copy of the tensor to sum; with it, the value's frame.
    data: torch.Tensor
    op: Callable[[Any, Any], Any] | None
    device: torch.device | None

    def describe(self) -> str:
        return "an op" if self.op else f"a {self.data.dtype} tensor of shape {[*self.data.shape]}"


class Reductions:
    """A service of the status round. Calls with one name match in the order they were made."""

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._lock = threading.Lock()
        self._view: View | None = None
        self._calls: dict[str, list[_Call]] = {}
        self._classes: codec.Classes = {}

    def start(
        self, view: View | None, name: str, data: Any, op: Callable[[Any, Any], Any] | None
    ) -> Future:
        """Called by the main loop, with the view that it knows of."""
        if op is not None:
            call = _Call(Future(name), codec.encode(data, self._classes), op, None)
        elif isinstance(data, torch.Tensor):
            copy = data.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            call = _Call(Future(name), copy, None, data.device)
        else:
            raise TypeError(f"all_reduce needs a tensor, or an op to fold a {type(data)} with.")
        with self._lock:
            if view is None:
                call.future.fail("this peer is not in the group yet")
            elif view != self._view:
                call.future.fail(_CHANGED)
            elif len(view.members) == 1:
                self._deliver(call, [call.data])
            else:
                self._calls.setdefault(name, []).append(call)
                self._shared.bell.nudge()
        return call.future

    def enter(self, view: View | None, rank: int) -> None:
        with self._lock:
            calls, self._calls, self._view = self._calls, {}, view
        for queue in calls.values():
            for call in queue:
                call.future.fail(_CHANGED)

    def report(self, leaving: bool) -> dict[str, str]:
        with self._lock:
            return {name: queue[0].describe() for name, queue in self._calls.items()}

    def act(self, reports: Sequence[dict[str, str]], mesh: Mesh) -> None:
        for name in reports[0]:
            if not all(name in report for report in reports):
                continue
            call = self._calls[name][0]
            kinds = sorted({report[name] for report in reports})
            if len(kinds) > 1:  # Gloo would abort the process.
                call.future.fail(f"members gave {' and '.join(kinds)}")
            elif call.op is None:
                self._deliver(call, _summands(call.data, mesh))
            else:
                frames = mesh.gather(call.data.numpy().tobytes())
                self._deliver(call, [codec.frame_of(frame) for frame in frames])
            with self._lock:
                del self._calls[name][0]
                if self._calls[name]:
                    self._shared.bell.nudge()
                else:
                    del self._calls[name]
            self._shared.news.set()

    def rest(self) -> Rest:
        return Rest()

    def _deliver(self, call: _Call, parts: list[torch.Tensor]) -> None:
        op = call.op
        if op is None:
            call.future.succeed(lambda: functools.reduce(torch.add, parts).to(call.device))
            return
        assert self._view is not None
        order = [card.sort_order for card in self._view.members]
        ranks = sorted(range(len(parts)), key=order.__getitem__)
        values = (codec.decode(parts[rank], self._classes) for rank in ranks)
        call.future.succeed(lambda: functools.reduce(functools.partial(_fold, op), values))


def _summands(tensor: torch.Tensor, mesh: Mesh) -> list[torch.Tensor]:
    """Tensors whose sum is that of all members' tensors."""
    if tensor.dtype in SUMMABLE:
        mesh.all_reduce(tensor)
        return [tensor]
    frames = mesh.gather(codec.encode(tensor, {}).numpy().tobytes())
    return [codec.decode(codec.frame_of(frame), {}) for frame in frames]


def _fold(op: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    folded = op(left, right)
    return left if folded is None else folded  # An op may work in place.
