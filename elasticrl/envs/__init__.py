"""The environment pool. Names are imported on first use, so `envs.config` stays light."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elasticrl.envs.pool.env_pool import EnvPool, StepFuture, StepResult

__all__ = ["EnvPool", "StepFuture", "StepResult"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("elasticrl.envs.pool.env_pool"), name)
    raise AttributeError(f"module 'elasticrl.envs' has no attribute {name!r}")
