"""How processes end: any signal from a scheduler or a user means save and leave."""

import ctypes
import os
import signal
import time
from collections.abc import Callable
from types import FrameType

LEAVE_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP)
# One Ctrl-C can arrive twice: from the terminal, and again from a wrapper that passes it on.
SAME_CTRL_C_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1


class StopRequest:
    """Installs the handlers. Repeats change nothing, but a second Ctrl-C quits at once."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._first_ctrl_c: float | None = None
        for number in LEAVE_SIGNALS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, self._handle)

    def __bool__(self) -> bool:
        return self.signal is not None

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self.signal = self.signal or signal.Signals(number)
        if number != signal.SIGINT:
            return
        if self._first_ctrl_c is None:
            self._first_ctrl_c = time.monotonic()
        elif time.monotonic() - self._first_ctrl_c > SAME_CTRL_C_SECONDS:
            os.write(2, b"\nSecond Ctrl-C: quitting without saving.\n")
            os._exit(1)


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
