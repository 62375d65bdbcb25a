"""The `env.*` settings."""

from dataclasses import dataclass, field
from typing import Any

from elasticrl.errors import UserError

DEFAULT_STEP_TIMEOUT = 60.0


@dataclass
class EnvConfig:
    #: A NetHack task (challenge, score, ...) or any Gymnasium id, `module:Id` included.
    name: str = "challenge"
    #: Keyword arguments for the environment, set as `env.kwargs.NAME=VALUE`.
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: Steps after which an episode is truncated; null keeps the environment's own limit.
    max_episode_steps: int | None = None
    #: Seconds that one environment may spend on a step before its worker is replaced.
    step_timeout: float = DEFAULT_STEP_TIMEOUT
    #: Step the environment's own vector version instead of one environment per slot.
    vectorized: bool = False

    def check(self) -> None:
        if not self.name:
            raise UserError("env.name is empty. Give a NetHack task or a Gymnasium id.")
        if self.max_episode_steps is not None and self.max_episode_steps < 1:
            raise UserError(
                f"env.max_episode_steps is {self.max_episode_steps}. "
                "Give 1 or more, or null for the environment's own limit."
            )
        if not self.step_timeout > 0:
            raise UserError(f"env.step_timeout is {self.step_timeout}. Give seconds above 0.")
