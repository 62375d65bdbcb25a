"""How processes end: any signal from a scheduler or a user means save and leave."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

LEAVE_SIGNALS = (
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGXCPU,
)
# One Ctrl-C can arrive twice: from the terminal, and again from a wrapper that passes it on.
SAME_CTRL_C_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1


def _quit() -> None:
    os._exit(1)


def _interrupt() -> None:
    raise KeyboardInterrupt


class StopRequest:
    """Installs the handlers. Repeats change nothing, but a second Ctrl-C quits at once."""

    def __init__(
        self, signals: Iterable[int] = LEAVE_SIGNALS, quit: Callable[[], None] = _quit
    ) -> None:
        self.signal: signal.Signals | None = None
        self._is_requested = False
        self._first_ctrl_c: float | None = None
        self._quit = quit
        for number in signals:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, self._handle)

    def __bool__(self) -> bool:
        return self._is_requested or self.signal is not None

    def request(self) -> None:
        """Stop without a signal."""
        self._is_requested = True

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self.signal = self.signal or signal.Signals(number)
        if number != signal.SIGINT:
            return
        if self._first_ctrl_c is None:
            self._first_ctrl_c = time.monotonic()
        elif time.monotonic() - self._first_ctrl_c > SAME_CTRL_C_SECONDS:
            os.write(2, b"\nSecond Ctrl-C: quitting without saving.\n")
            self._quit()


@contextlib.contextmanager
def stop_request() -> Iterator[StopRequest]:
    """For a guest in another program's process. Only the main thread can take signals."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in LEAVE_SIGNALS if on_main_thread}
    # One that was installed from C could not be put back.
    restorable = {number: each for number, each in handlers.items() if each is not None}
    try:
        yield StopRequest(restorable, _interrupt)
    finally:
        for number, handler in restorable.items():
            signal.signal(number, handler)


def ignore_leave_signals() -> None:
    """For the way out, when Python drops its handlers and a repeat would change the status."""
    for number in LEAVE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def dying_with_this_process() -> Callable[[], None]:
    """For `Popen`'s `preexec_fn`: the kernel kills the child when the calling thread ends."""
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def in_the_child() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:  # it has died already
            os._exit(1)

    return in_the_child
