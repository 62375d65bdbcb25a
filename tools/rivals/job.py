"""What a rival is asked to do. It travels to the rival's process as JSON."""

import json
import sys
from dataclasses import dataclass, field
from typing import Any

METRICS = "metrics.jsonl"


@dataclass(frozen=True)
class Job:
    # The work. But for solving CartPole, it is read from our own config.
    env: str
    envs: int
    unroll: int
    #: Samples in one gradient step.
    batch: int
    epochs: int = 1
    hidden: list[int] = field(default_factory=lambda: [64, 64])
    separate_baseline: bool = False
    #: Our whole config, for the environments and the model that are built by our code.
    flags: dict[str, Any] = field(default_factory=dict)

    # Learning, which costs the same at any value.
    learning_rate: float = 1e-4
    discount: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    entropy: float = 0.003
    #: Steps until the learning rate is 0.
    annealed_over: int = 10**10
    #: Of the gradient's norm. None is the rival's own.
    gradient_limit: float | None = None
    #: Pixels are `(value - pixel_mean) / pixel_scale`.
    pixel_mean: float = 0.0
    pixel_scale: float = 255.0
    #: Sample Factory's running mean and deviation of each pixel, which is its default.
    own_normaliser: bool = False

    # How the rival uses the machine.
    #: Threads for the learner's arithmetic.
    threads: int = 1
    #: Processes that step environments. With 0, one process does everything in turn.
    workers: int = 0
    #: Threads inside Atari's vector environment.
    env_threads: int = 1
    #: No rival offers this: it turns their convolutions' weights channels-last, as ours are.
    channels_last: bool = False
    #: PufferLib's own cart-pole, in place of Gymnasium's.
    in_c: bool = False

    @property
    def is_atari(self) -> bool:
        return self.env.startswith("ALE/")

    @property
    def is_nethack(self) -> bool:
        return self.flags.get("model") in ("CDGPT5", "Symbolic")

    @property
    def is_symbolic(self) -> bool:
        return self.flags.get("model") == "Symbolic"

    @property
    def cycle(self) -> int:
        """Steps in one round of acting and learning."""
        return max(self.envs * self.unroll, self.batch)

    @classmethod
    def from_command_line(cls) -> "Job":
        return cls(**json.loads(sys.argv[1]))
