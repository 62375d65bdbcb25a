"""Connects a peer to its broker, or hosts one."""

import logging
from contextlib import ExitStack, closing

from torch import nn

from elasticrl.cluster import Accumulator, Broker, Group, Rpc
from elasticrl.cluster.address import check_broker
from elasticrl.cluster.config import ClusterConfig
from elasticrl.reporting.config import ReportingConfig

log = logging.getLogger(__name__)


def open_group(
    stack: ExitStack, cluster: ClusterConfig, run: ReportingConfig, model: nn.Module
) -> tuple[Group, Accumulator]:
    """Nothing is sent until their first `update()`. `stack` closes them."""
    address = cluster.connect
    if address is None:
        broker = stack.enter_context(closing(Broker()))
        broker.listen("127.0.0.1:0", fresh=True)
        address = broker.address
        log.info("Hosting a broker. To add a peer, run the same command with connect=%s", address)
    else:
        check_broker(address, cluster.connect_timeout)

    rpc = stack.enter_context(closing(Rpc()))
    rpc.set_name(run.local_name)
    rpc.connect(address)
    name = "/".join(filter(None, (run.entity, run.project, run.group)))
    group = stack.enter_context(closing(Group(rpc, name)))
    group.configure(cluster)
    group.set_info({"savedir": run.savedir})
    accumulator = Accumulator("model", model.parameters(), model.buffers(), group=group)
    stack.enter_context(closing(accumulator)).configure(cluster)
    return group, accumulator


def announce_savedir(group: Group, accumulator: Accumulator, savedir: str) -> None:
    """Unrelated runs that share a group's name get mixed, and this is the only sign of it."""
    leader = accumulator.get_leader()
    theirs = group.member_info().get(leader, {}).get("savedir", savedir)
    if theirs != savedir:
        log.warning(
            "This group's checkpoints go to %s, the savedir of its leader %s; they go to %s only "
            "while this peer leads. If this was meant to be another run, give it another group.",
            *(theirs, leader, savedir),
        )
