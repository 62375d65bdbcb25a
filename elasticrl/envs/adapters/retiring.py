"""Lets a pool go on stepping without paying for environments that are no longer needed."""

from collections.abc import Callable
from typing import Any


class Retiring:
    """A Gymnasium environment that, after `retire()`, stays at its episode's first frame."""

    def __init__(self, create_env: Callable[[], Any]) -> None:
        self.env = create_env()
        self.action_space = self.env.action_space
        self._is_retired = False

    @property
    def observation_space(self) -> Any:
        return getattr(self.env, "observation_space", None)

    def retire(self) -> None:
        """Call it between a reset and the next step."""
        self._is_retired = True

    def reset(self, **options: Any) -> tuple[Any, Any]:
        self._first = self.env.reset(**options)
        return self._first

    def step(self, action: Any) -> tuple:
        if self._is_retired:
            return self._first[0], 0.0, False, False, self._first[1]
        return self.env.step(action)

    def close(self) -> None:
        self.env.close()
