"""A broker and peers in the test's own process, on real sockets."""

import sys
import time

import torch

from elasticrl.cluster import Accumulator, Broker, ClusterConfig, Group, Rpc
from tests.cluster.rig import PATIENCE


class Loop:
    """One peer's objects. `poll` is the top of a training loop."""

    def __init__(self, group, model, config):
        self.group, self.model = group, model
        self.acc = Accumulator("model", model.parameters(), model.buffers(), group)
        if config:
            self.acc.configure(ClusterConfig(**config))
        self.state = None

    def poll(self):
        self.group.update()
        self.acc.update()
        if self.acc.wants_state():
            self.acc.set_state(self.state)
        if self.acc.has_new_state():
            self.state = self.acc.state()

    def contribute(self, value, samples=1, **extras):
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter.grad = torch.full_like(parameter, value)
        return self.acc.reduce_gradients(samples, **extras)

    def grad(self):
        """The value that the whole gradient has."""
        (value,) = torch.cat([p.grad.flatten() for p in self.model.parameters()]).unique()
        return value.item()


class Bench:
    def __init__(self):
        self.broker = Broker()
        self.broker.listen("127.0.0.1:0")
        self.loops, self._rpcs = [], []
        self._switch_interval = sys.getswitchinterval()

    def group(self, name, group="group"):
        rpc = Rpc()
        rpc.set_name(name)
        rpc.connect(self.broker.address)
        self._rpcs.append(rpc)
        group = Group(rpc, group)
        group.set_timeout(PATIENCE)
        return group

    def loop(self, model=None, **config):
        model = torch.nn.Linear(3, 2) if model is None else model
        self.loops.append(Loop(self.group("abcdefgh"[len(self.loops)]), model, config))
        return self.loops[-1]

    def join(self, model=None, **config):
        loop = self.loop(model, **config)
        self.connect()
        return loop

    def connect(self):
        size = len(self.loops)
        self.until(
            lambda: all(p.acc.connected() and len(p.group.members()) == size for p in self.loops)
        )

    def until(self, condition, polled=None):
        deadline = time.monotonic() + PATIENCE
        while True:
            for loop in self.loops if polled is None else polled:
                loop.poll() if isinstance(loop, Loop) else loop.update()
            if condition():
                return
            assert time.monotonic() < deadline, "gave up waiting"
            time.sleep(0.002)

    def updated(self):
        self.until(lambda: all(loop.acc.has_gradients() for loop in self.loops))

    def close(self):
        for rpc in self._rpcs:
            rpc.close()
        self.broker.close()
        sys.setswitchinterval(self._switch_interval)
