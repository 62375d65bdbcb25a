"""Elastic groups of peers that average gradients. Knows nothing of reinforcement learning.

`net` moves bytes, `membership` decides who is in a group, and `averaging` keeps the members'
models equal; docs/protocol.md describes the whole. Names are imported on first use, so that
`config` and `address` load without torch.
"""

from importlib import import_module
from types import MappingProxyType
from typing import Any

_HOMES = MappingProxyType(
    {
        "Accumulator": "accumulator",
        "Broker": "broker",
        "ClusterConfig": "config",
        "Dropped": "progress",
        "Group": "group",
        "Progress": "progress",
        "Rpc": "rpc",
        "Update": "progress",
        "check_broker": "directory",
        "create_uid": "uid",
        "format_address": "address",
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
