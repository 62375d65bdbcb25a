"""An environment that keeps a run slow and idle until the test lets it finish."""

import os
import time

import gymnasium

from tests.toys import Toy

gymnasium.register("Gated-v0", f"{__name__}:Gated")


class Gated(Toy):
    def __init__(self, gate):
        self.gate = gate

    def advance(self, action):
        if not os.path.exists(self.gate):
            time.sleep(0.08)
        return float(action), self.t == 10


def settings(gate, total_steps=8000):
    """For the debug config: 12 steps a second for each peer, until the file `gate` exists."""
    return [
        f"env.name={__name__}:Gated-v0",
        f"env.kwargs.gate={gate}",
        f"total_steps={total_steps}",
        "log_interval=1",
        "peer_timeout=15",  # the test's many processes start at once, on few cores
    ]
