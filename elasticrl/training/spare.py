"""A copy of the state from before an update, for when someone's optimizer raises half way."""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch

from elasticrl.nest import map_leaves

#: A copy that takes longer than this is not made for every update,
QUICK_SECONDS = 0.01
#: but only as often as fits into this share of the time.
MOST_TIME = 0.05


class Spare:
    def __init__(self) -> None:
        self.state: dict[str, Any] | None = None
        self._due_at = 0.0

    def renew(self, state: Callable[[], dict[str, Any]]) -> None:
        if time.monotonic() >= self._due_at:
            began = time.thread_time()  # which a busy machine does not stretch
            self.state = map_leaves(_copied, state())
            cost = time.thread_time() - began
            self._due_at = time.monotonic() + cost / MOST_TIME if cost > QUICK_SECONDS else 0.0


def _copied(leaf: Any) -> Any:
    return leaf.detach().clone() if torch.is_tensor(leaf) else copy.copy(leaf)
