"""Elastic groups of peers that average gradients. Knows nothing of reinforcement learning.

`net` moves bytes, `membership` decides who is in a group, and `averaging` keeps the members'
models equal; docs/protocol.md describes the whole. Names are imported on first use, so that
`config` and `address` load without torch.
"""

from importlib import import_module
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elasticrl.cluster.accumulator import Accumulator as Accumulator
    from elasticrl.cluster.address import parse_address as parse_address
    from elasticrl.cluster.broker import Broker as Broker
    from elasticrl.cluster.config import ClusterConfig as ClusterConfig
    from elasticrl.cluster.directory import check_broker as check_broker
    from elasticrl.cluster.directory import read_directory as read_directory
    from elasticrl.cluster.group import Group as Group
    from elasticrl.cluster.logs import set_log_level as set_log_level
    from elasticrl.cluster.logs import set_logging as set_logging
    from elasticrl.cluster.progress import Progress as Progress
    from elasticrl.cluster.progress import Update as Update
    from elasticrl.cluster.rpc import Rpc as Rpc
    from elasticrl.cluster.uid import create_uid as create_uid

_HOMES = MappingProxyType(
    {
        "Accumulator": "accumulator",
        "Broker": "broker",
        "ClusterConfig": "config",
        "Group": "group",
        "Progress": "progress",
        "Rpc": "rpc",
        "Update": "progress",
        "check_broker": "directory",
        "create_uid": "uid",
        "parse_address": "address",
        "read_directory": "directory",
        "set_log_level": "logs",
        "set_logging": "logs",
    }
)
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
