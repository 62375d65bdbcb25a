"""What is left of a run when all who held it stall, leave or go wrong at once."""

import math

import pytest
import torch
from torch import nn

from elasticrl.cluster import ClusterConfig, read_directory
from elasticrl.errors import UserError


def train(bench, until, loops=None):
    """Steps that leave the weights alone. The buffers follow the weights, as BatchNorm's do."""

    def step():
        for loop in loops or bench.loops:
            if loop.acc.has_gradients():
                loop.acc.zero_gradients()
            elif loop.acc.wants_gradients():
                for buffer in loop.model.buffers():
                    buffer.add_(0 * loop.model.weight.detach().sum().to(buffer.dtype))
                loop.contribute(1.0, steps=1)
        return until()

    bench.until(step, loops)


def test_a_run_that_was_stalled_outlasts_one_begun_meanwhile(bench):
    old = [bench.loop(), bench.loop()]
    for loop in old:
        loop.group.configure(ClusterConfig(stall_timeout=1.0))
    bench.connect()
    first = old[0].acc
    train(bench, lambda: first.model_version() > 0)
    bench.until(lambda: not any(loop.acc.connected() for loop in old), [])
    new = bench.loop()

    def listed_runs():
        peers = read_directory(bench.broker.address, 60)["groups"]["group"]
        return {peer["run_id"] for peer in peers} - {""}

    train(bench, lambda: len(listed_runs()) == 2, [new])
    with pytest.raises(UserError, match=f"another run .{first.progress().run_id}"):
        train(bench, lambda: False)
    version = first.model_version()
    train(bench, lambda: first.model_version() > version, old)


def test_a_joiner_says_so_if_the_state_left_before_it_was_handed_over(bench, caplog):
    holder = bench.join()
    train(bench, lambda: holder.acc.model_version() >= 3 and not holder.acc.has_gradients())
    joiner = bench.loop()
    bench.until(lambda: joiner.acc.get_leader() == "a", [joiner])
    holder.acc.close()
    bench.until(lambda: "this peer goes on from version 0" in caplog.text, [joiner])


def test_a_leader_with_ruined_weights_does_not_spread_its_buffers(bench, caplog):
    leader, *_ = (bench.join(nn.BatchNorm1d(2)) for _ in range(3))
    leader.model.weight.data.fill_(math.nan)
    leader.model.running_mean.fill_(math.nan)
    train(bench, lambda: leader.model.weight.isfinite().all())
    assert "The weights of a differ" in caplog.text
    for loop in bench.loops:
        assert torch.equal(loop.model.running_mean, torch.zeros(2))


def test_a_peer_says_so_if_it_is_left_alone_with_weights_that_lost_an_audit(bench, caplog):
    sound, damaged = bench.join(), bench.join()
    damaged.model.weight.data += 1
    sound.acc.set_state = lambda state: None
    train(bench, lambda: not damaged.acc.connected())
    sound.acc.close()
    bench.until(lambda: "goes on from weights that lost an audit" in caplog.text, [damaged])
