"""Group, Rpc and Broker as a loop written for moolib uses them."""

import dataclasses
import logging
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import elasticrl as moolib
from elasticrl.cluster import check_broker, parse_address
from elasticrl.errors import UserError
from tests.cluster.rig import ROOT


@dataclasses.dataclass
class StatMean:
    total: float = 0.0
    count: int = 0


def add_stats(into, other):
    for key, stat in other.items():
        into[key].total += stat.total
        into[key].count += stat.count
    return into


def meet(bench, *groups):
    bench.until(lambda: all(len(group.members()) == len(groups) for group in groups), groups)
    return groups


def test_moolibs_polled_order_with_statistics_under_op(bench):
    def peer(name, reward):
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        group = bench.group(name)
        acc = moolib.Accumulator("model", model.parameters(), model.buffers(), group=group)
        acc.set_virtual_batch_size(2)
        future = stats = None
        while True:
            yield model, acc.model_version(), stats
            bench.broker.update()
            group.update()
            acc.update()
            if acc.wants_state():
                acc.set_state(optimizer.state_dict())
            if acc.has_new_state():
                optimizer.load_state_dict(acc.state())
            if not acc.connected():
                continue
            if future is None or future.exception():
                future = group.all_reduce("stats", {"r": StatMean(reward, 1)}, op=add_stats)
            elif future.done() and (stats := future.result())["r"].count < 2:
                future = None
            if acc.has_gradients():
                optimizer.step()
                acc.zero_gradients()
            elif acc.wants_gradients() and acc.model_version() < (20 if stats else 0):
                model(torch.randn(4, 2)).square().mean().backward()
                acc.reduce_gradients(1)
            elif acc.wants_gradients():
                acc.skip_gradients()

    loops, seen = [peer("a", 1.0), peer("b", 4.0)], []

    def finished():
        seen[:] = map(next, loops)
        return all(v == 20 and stats == {"r": StatMean(5.0, 2)} for _, v, stats in seen)

    bench.until(finished, [])
    assert torch.equal(seen[0][0].weight, seen[1][0].weight)


def test_members_and_all_reduce(bench):
    a, b = bench.group("a"), bench.group("b")
    assert not a.active() and a.name() == "group" and a.sync_id() == 0
    assert "not in the group" in str(a.all_reduce("x", torch.ones(1)).exception())
    a.set_sort_order(2)
    bench.until(a.active, [a])
    assert a.all_reduce("x", torch.ones(1)).result().item() == 1
    meet(bench, a, b)
    assert a.members() == b.members() == ["b", "a"] and a.sync_id() == b.sync_id() != 0
    assert not a.update()

    def join(left, right):
        return left + right

    matrix = torch.arange(6).view(2, 3)
    sums = [a.all_reduce("sum", matrix.t()), a.all_reduce("sum", torch.ones(1))]
    words = a.all_reduce("words", "A" * 1000, join)
    with pytest.raises(TimeoutError):
        words.result(timeout=0.01)
    assert b.all_reduce("words", "B", op=join).result(60) == words.result(60) == "B" + "A" * 1000
    b.all_reduce("sum", matrix.t())
    b.all_reduce("sum", torch.ones(1))
    assert torch.equal(sums[0].result(60), 2 * matrix.t()) and sums[1].result(60).item() == 2


@pytest.mark.parametrize("dtype", [torch.int16, torch.complex64, torch.bfloat16, torch.uint8])
def test_a_sum_takes_dtypes_that_gloo_does_not(bench, dtype):
    a, b = meet(bench, bench.group("a"), bench.group("b"))
    values = torch.arange(6).view(2, 3).to(dtype)
    for future in [each.all_reduce("x", values.t()) for each in (a, b)]:
        torch.testing.assert_close(future.result(60), 2 * values.t())


def test_a_reduction_fails_on_unlike_tensors_cancellation_or_a_change_of_members(bench):
    a, b = meet(bench, bench.group("a"), bench.group("b"))
    a.all_reduce("x", torch.ones(2))
    with pytest.raises(RuntimeError, match=r"shape \[2\] and .* shape \[3\]"):
        b.all_reduce("x", torch.ones(3)).result(60)

    cancelled = a.all_reduce("y", torch.ones(1))
    cancelled.cancel()
    assert cancelled.done() and "cancelled" in str(cancelled.exception())
    assert b.all_reduce("y", torch.ones(1)).result(60).item() == 2

    orphan = a.all_reduce("z", torch.ones(1))
    b.close()
    with pytest.raises(RuntimeError, match="membership changed"):
        orphan.result(60)
    with pytest.raises(TypeError, match="needs a tensor"):
        a.all_reduce("z", {})


def test_rpc_has_no_remote_calls():
    for name in ("define", "async_", "define_queue"):
        with pytest.raises(NotImplementedError, match="general-purpose RPC"):
            getattr(moolib.Rpc(), name)
    assert moolib.create_uid() != moolib.create_uid()


def test_a_port_in_use_is_explained_and_a_closed_broker_frees_it(bench):
    address, second = bench.broker.address, moolib.Broker()
    check_broker(address, 60)
    with pytest.raises(UserError, match="the port is in use"):
        second.listen(address)
    bench.broker.close()
    with pytest.raises(UserError, match=r"No broker answered.*python -m elasticrl\.broker"):
        check_broker(address, 0.3)
    second.listen(address)
    check_broker(address, 60)
    second.close()


def test_check_broker_tells_another_token_and_another_service(bench, monkeypatch):
    monkeypatch.setenv("ELASTICRL_TOKEN", "another")
    with pytest.raises(UserError, match="has another token"):
        check_broker(bench.broker.address, 60)
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(UserError, match="not an"):
        check_broker(f"127.0.0.1:{mute.getsockname()[1]}", 0.3)


def test_a_broker_listens_only_where_it_is_told(bench):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", parse_address(bench.broker.address)[1]))


def test_logging_can_be_redirected(monkeypatch):
    logger, lines = logging.getLogger("elasticrl.cluster"), []
    for name, value in {"handlers": [], "propagate": True}.items():
        monkeypatch.setattr(logger, name, value)
    moolib.set_logging(SimpleNamespace(info=lines.append, error=lines.append))
    moolib.set_log_level("info")
    for level in (logging.DEBUG, logging.INFO, logging.WARNING):
        logger.getChild("x").log(level, "at %d", level)
    logger.setLevel(logging.NOTSET)
    assert lines == ["at 20", "at 30"]
    with pytest.raises(UserError, match="Choose from"):
        moolib.set_log_level("loud")


def test_config_and_address_load_without_torch():
    code = "import sys, elasticrl.cluster.config; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
