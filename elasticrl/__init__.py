"""Peer-to-peer elastic reinforcement learning, with moolib's interface.

Names are imported on first use, so that environment workers and `--help` never load torch.
"""

from importlib import import_module
from types import MappingProxyType
from typing import Any

__version__ = "0.1.0"

_HOMES = MappingProxyType(
    {
        "Accumulator": "elasticrl.cluster",
        "Batcher": "elasticrl.batcher",
        "Broker": "elasticrl.cluster",
        "EnvPool": "elasticrl.envs",
        "Group": "elasticrl.cluster",
        "Rpc": "elasticrl.cluster",
        "create_uid": "elasticrl.cluster",
        "load_model": "elasticrl.saved",
        "set_log_level": "elasticrl.cluster",
        "set_logging": "elasticrl.cluster",
    }
)
__all__ = [*_HOMES, "vtrace"]


def __getattr__(name: str) -> Any:
    if name == "vtrace":
        return import_module("elasticrl.vtrace")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'elasticrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
