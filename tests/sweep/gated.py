import os
import time

import gymnasium

from tests.toys import Toy


class Gate(Toy):
    """Slows to a crawl unless the file `gate` exists, so that a test decides when runs end."""

    age = 0

    def advance(self, action):
        self.age += 1
        if self.age > 8 and not os.path.exists("gate"):
            time.sleep(0.2 if self.age < 40 else 5)
        return float(action), self.t == 10


gymnasium.register("Gated-v0", f"{__name__}:Gate")
