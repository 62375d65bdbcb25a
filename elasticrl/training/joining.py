"""Connects a peer to its broker, or hosts one."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial

from torch import nn

from elasticrl.cluster import Accumulator, Broker, Group, Rpc, read_directory
from elasticrl.cluster.address import format_address, resolve_address
from elasticrl.cluster.config import ClusterConfig
from elasticrl.errors import UserError
from elasticrl.reporting.config import ReportingConfig, group_name

log = logging.getLogger(__name__)

#: Seconds within which a peer that is listed must have been heard.
_RECENTLY = 5.0


def open_group(
    stack: ExitStack, cluster: ClusterConfig, run: ReportingConfig, model: nn.Module
) -> tuple[Group, Accumulator]:
    """Nothing is sent until their first `update()`. `stack` closes them."""
    address = _find_broker(stack, cluster)
    rpc = stack.enter_context(closing(Rpc()))
    rpc.set_name(run.local_name)
    rpc.connect(address)
    group = stack.enter_context(closing(Group(rpc, group_name(run))))
    group.configure(cluster)
    group.set_info({"savedir": run.savedir})
    accumulator = Accumulator("model", model.parameters(), model.buffers(), group=group)
    stack.enter_context(closing(accumulator)).configure(cluster)
    return group, accumulator


def _find_broker(stack: ExitStack, cluster: ClusterConfig) -> str | Callable[[], str | None]:
    if cluster.connect is None:
        broker = stack.enter_context(closing(Broker()))
        broker.listen("127.0.0.1:0")
        log.info("Hosting a broker. To add a peer, repeat this with connect=%s", broker.address)
        return str(broker.address)
    if cluster.connect.startswith("@"):
        # The broker may be a job that is still queued, so it is waited for without limit.
        log.info("Looking for the broker's address in %s", cluster.connect[1:])
        return partial(_announced_address, cluster.connect)
    return cluster.connect


def _announced_address(connect: str) -> str | None:
    try:
        return resolve_address(connect)
    except UserError:
        return None


def names_at_broker(group: Group) -> list[str]:
    """Of the other peers that have this one's broker and group, members or not."""
    own, names = group.rpc.get_name(), Counter(group.members())
    with suppress(UserError):  # the broker may have just died
        if address := group.rpc.broker_address():
            listed = read_directory(format_address(*address))["groups"].get(group.name(), ())
            names |= Counter(peer["name"] for peer in listed if peer["last_heard"] < _RECENTLY)
    return list(names - Counter([own]))


def announce_savedir(group: Group, accumulator: Accumulator, savedir: str) -> None:
    """A second run with the same settings and no seed cannot be told from a further peer."""
    leader = accumulator.get_leader()
    theirs = group.member_info().get(leader, {}).get("savedir", savedir)
    if theirs != savedir:
        log.warning(
            "This group's checkpoints go to %s, the savedir of its leader %s, and this peer keeps "
            "a copy in %s. If this was meant to be another run, give it another group.",
            *(theirs, leader, savedir),
        )
