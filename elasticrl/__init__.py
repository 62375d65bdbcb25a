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
        "Addon": "elasticrl.algorithms.addons",
        "Batcher": "elasticrl.batcher",
        "Broker": "elasticrl.cluster",
        "Distribution": "elasticrl.models.distributions",
        "EnvPool": "elasticrl.envs",
        "Family": "elasticrl.envs.family",
        "Group": "elasticrl.cluster",
        "Model": "elasticrl.models.contract",
        "Replay": "elasticrl.algorithms.replay",
        "Rpc": "elasticrl.cluster",
        "Run": "elasticrl.runs",
        "create_uid": "elasticrl.cluster",
        "load_model": "elasticrl.saved",
        "load_run": "elasticrl.runs",
        "load_runs": "elasticrl.runs",
        "set_log_level": "elasticrl.cluster",
        "set_logging": "elasticrl.cluster",
        "setting": "elasticrl.settings",
        "train": "elasticrl.runs",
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
