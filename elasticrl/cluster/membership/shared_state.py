"""What a peer's main loop and its background thread tell each other about membership."""

import math
import threading
import time
from collections.abc import Callable

from elasticrl.cluster.membership.notices import View
from elasticrl.cluster.net.doorbell import Doorbell

#: Seconds after which a peer that asked to leave just hangs up.
LEAVE_TIMEOUT = 2.0
#: How much of that it may spend on handing its state to members that lack it.
_HAND_OVER = 1.5


class SharedState:
    """Each attribute has one writer, so there is no lock, and signal handlers may use it."""

    def __init__(self) -> None:
        #: Wakes the background thread.
        self.bell = Doorbell()
        #: Wakes the main loop.
        self.news = threading.Event()

        # Written by the main loop.
        self.polled = time.monotonic()
        self.leave_by = math.inf
        self.is_needed: Callable[[], bool] = lambda: False

        # Written by the background thread.
        self.view: View | None = None
        self.error: Exception | None = None
        self.finished = False
        #: It left at a round's end, so the last table is what all members saw.
        self.left_in_order = False

    def away(self) -> float:
        """Seconds since the main loop last polled."""
        return time.monotonic() - self.polled

    def request_leave(self) -> None:
        self.leave_by = min(self.leave_by, time.monotonic() + LEAVE_TIMEOUT)
        self.bell.nudge()

    def is_leaving(self) -> bool:
        left = self.leave_by - time.monotonic()
        return left < LEAVE_TIMEOUT - _HAND_OVER or (left < math.inf and not self.is_needed())

    def show(self, view: View | None) -> None:
        self.view = view
        self.news.set()

    def finish(self) -> None:
        self.finished = True
        self.show(None)
