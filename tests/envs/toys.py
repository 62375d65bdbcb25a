"""Small environments. Workers import this module, so it must not import torch."""

import ctypes
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

RAISE, SEGFAULT, HANG, NAN_REWARD, NAN_OBSERVATION, RAISE_AT_RESET, EXIT = range(10, 17)
WRONG_SHAPE = 17


class Counter(gymnasium.Env):
    """Observes (episode's tag, step, last action). Episodes end at random, both ways.

    The actions from 10 up misbehave.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Discrete(20)

    def __init__(self, length=None):
        self.length = length
        self.buffer = np.zeros(3, np.float32)  # reused, as NLE's are
        self.broken = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.broken:
            raise ValueError("cannot reset")
        self.buffer[:] = self.np_random.integers(1 << 20), 0, 0
        self.end = self.length or self.np_random.integers(1, 6)
        return self.buffer, {}

    def step(self, action):
        self.buffer[1:] = self.buffer[1] + 1, action
        if action == RAISE:
            raise ValueError("the toy broke")
        if action == SEGFAULT:
            ctypes.string_at(0)
        if action == HANG:
            hang_holding_the_gil()
        if action == WRONG_SHAPE:
            return np.zeros(2), 1.0, False, False, {}
        if action == EXIT:
            os._exit(3)
        if action == NAN_OBSERVATION:
            self.buffer[2] = np.nan
        self.broken = action == RAISE_AT_RESET
        reward = np.nan if action == NAN_REWARD else action + 0.5
        over = self.buffer[1] >= self.end or self.broken
        cut = over and self.buffer[0] % 2 == 1
        info = {"tag": int(self.buffer[0])} if over else {}
        return self.buffer, reward, over and not cut, cut, info

    def echo(self, value):
        return value

    def run(self, function):
        return function(self)


def hang_holding_the_gil():
    if "HANGING_FLAG" in os.environ:
        Path(os.environ["HANGING_FLAG"]).touch()
    while True:
        ctypes.PyDLL(None).sleep(1000)


def endless():
    return Counter(length=10**6)


def vector_of(create_env, mode=AutoresetMode.NEXT_STEP):
    return lambda n: SyncVectorEnv([create_env] * n, autoreset_mode=mode)


class NoMask(SyncVectorEnv):
    """A next-step vector environment that can only reset all its slots."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)


class Keyed(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(Counter())
        parts = {"counter": Counter.observation_space, "step": spaces.Discrete(9)}
        self.observation_space = spaces.Dict(parts)

    def reset(self, **options):
        return {"counter": self.env.reset(**options)[0], "step": 0}, {}

    def step(self, action):
        observation, *rest = self.env.step(action)
        return {"counter": observation, "step": int(observation[1])}, *rest


class Fixed(gymnasium.Env):
    """Always gives the same observation and info, and remembers its last action."""

    def __init__(self, observation=0.0, space=None, actions=None, info=None):
        self.observation, self.observation_space, self.info = observation, space, info
        self.action_space = spaces.Discrete(2) if actions is None else actions
        self.received = []

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        self.received.append(action)
        info = self.info() if callable(self.info) else self.info
        return self.observation, 0.0, info is not None, False, info


class OldGym:
    """No spaces, no seed, no base class; an episode is three steps."""

    def reset(self):
        self.t = 0
        return {"grid": np.arange(6, dtype=np.int16).reshape(2, 3).T, "t": np.array(0)}

    def step(self, action):
        self.t += 1
        grid = (np.arange(6, dtype=np.int16).reshape(2, 3) + action).T
        info = {"TimeLimit.truncated": action == 1}
        return {"grid": grid, "t": np.array(self.t)}, float(self.t), self.t == 3, info


class Untidy(Counter):
    """Makes a temporary folder and a child process, and removes neither."""

    def __init__(self):
        import subprocess

        super().__init__(length=10**6)
        self.folder = tempfile.mkdtemp()
        self.child = subprocess.Popen(["sleep", "1000"]).pid


class Gated(Counter):
    """Action 1 waits until the file `gate` exists."""

    def __init__(self, gate):
        super().__init__(length=10**6)
        self.gate = Path(gate)

    def step(self, action):
        while action == 1 and not self.gate.exists():
            time.sleep(0.005)
        return super().step(action)


def introspect(_env):
    links = []
    for descriptor in Path("/proc/self/fd").iterdir():
        if descriptor.exists() and int(descriptor.name) > 2:
            links.append(os.readlink(descriptor))
    return {
        "torch": "torch" in sys.modules,
        "files": links,
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
    }


def global_draw(_env):
    return np.random.random()


gymnasium.register("ToyCounter-v0", Counter, max_episode_steps=7)
