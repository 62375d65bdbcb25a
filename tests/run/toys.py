"""Components that fail, or pay, to order."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from gymnasium import spaces

import elasticrl
from elasticrl.algorithms.impala import Impala
from elasticrl.models.auto import AutoModel
from tests.toys import Toy

HERE = __name__
RESTLESS = f"env.name={HERE}:Restless"


class Restless(Toy):
    """Pays `pay` for each of five steps that takes action 1. Its sleep leaves the cores free."""

    def __init__(self, pay: float = 1.0, seconds: float = 0.0003, **others):
        self.pay, self.seconds, self.others = pay, seconds, others

    def advance(self, action):
        time.sleep(self.seconds)
        return self.pay * float(action), self.t == 5


class Smooth(Restless):
    action_space = spaces.Box(-1, 1, (1,))

    def advance(self, action):
        return super().advance(action[0])


def make_restless():
    return Restless()


class Leaky(Restless):
    def advance(self, action):
        raise ConnectionError(f"lost {self.others}")


class Summarising(AutoModel):
    @dataclass
    class Settings:
        summary_file: str = ""

    def __init__(self, observations, actions, config):
        super().__init__(observations, actions, config)
        if config.summary_file:
            Path(config.summary_file).write_text(repr(self))


class Tripwire(elasticrl.Addon):
    """Ends the process once a file exists."""

    @dataclass
    class Settings:
        tripwire: str = elasticrl.setting("", agree=False)

    def __init__(self, observations, actions, config):
        super().__init__()
        self.file = config.tripwire

    def rewards(self, frames):
        if os.path.exists(self.file):
            raise SystemExit(3)
        return 0 * frames["reward"][1:]


class RareBug(elasticrl.Addon):
    calls = 0

    def rewards(self, frames):
        self.calls += 1
        if self.calls == 20:
            raise IndexError("a rare bug")
        return 0 * frames["reward"][1:]


class HalfHearted(torch.optim.SGD):
    """Spoils one parameter in its twentieth step, and raises."""

    calls = 0

    def step(self):
        self.calls += 1
        if self.calls == 20:
            self.param_groups[0]["params"][0].data.fill_(99)
            raise IndexError("a rare bug")
        super().step()


class Afterthought(Impala):
    """Raises after its twentieth step."""

    def apply(self, trained_steps, committed):
        norm = super().apply(trained_steps, committed)
        if trained_steps == 19 * 32:
            raise IndexError("a rare bug")
        return norm
