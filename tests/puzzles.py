"""Environments that a trainer easily misreads. Use them as `env.name=tests.puzzles:Name`."""

import collections
import random
import sys

import gymnasium
import numpy as np
from gymnasium import spaces


class Coin(gymnasium.Env):
    """Pays 1 for naming the side that it shows. Blind play earns 0.5."""

    observation_space = spaces.Box(-1, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.toss()
        return self.look(), self.info()

    def step(self, action):
        return self.look(), self.pay(action), True, False, self.info()

    def toss(self):
        return int(self.np_random.integers(2))

    def look(self):
        return np.float32([2 * self.side - 1])

    def pay(self, action):
        return float(action == self.side)

    def info(self):
        return {}


class Dial(Coin):
    """Pays 1 at 40% of the way between its bounds, and 0 half their distance from there."""

    def __init__(self, low, high):
        self.action_space = spaces.Box(low, high, (1,), np.float32)

    def pay(self, action):
        low, high = self.action_space.low[0], self.action_space.high[0]
        return 1 - 2 * abs(float(action[0] - low) / float(high - low) - 0.4)


class Photo(Coin):
    """Noise that is brighter on the coin's side. The width is the axis after `height_axis`."""

    def __init__(self, shape, height_axis=0, dtype="uint8", low=0, high=255, declared=True):
        bounds = (low, high) if declared else (-np.inf, np.inf)
        self.observation_space = spaces.Box(*bounds, tuple(shape), np.dtype(dtype).type)
        self.low, self.high, self.axis = low, high, height_axis + 1

    def look(self):
        levels = self.np_random.uniform(0.2, 0.6, self.observation_space.shape)
        np.split(levels, 2, self.axis)[self.side] += 0.2
        return (self.low + levels * (self.high - self.low)).astype(self.observation_space.dtype)


class Lamp(Photo):
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self):
        super().__init__([32, 32, 3])

    def pay(self, action):
        return float(action[0]) * (2 * self.side - 1)


class Faint(Coin):
    """The side is a small change in a large number."""

    def __init__(self, base=1e12, dtype="float64"):
        self.observation_space = spaces.Box(-4 * base, 4 * base, (1,), np.dtype(dtype).type)
        self.base = base

    def look(self):
        return np.array([self.base + self.side], self.observation_space.dtype)


class Slight(Coin):
    """The side adds `step`. Every copy's look number `wild_at` is a glitch."""

    def __init__(self, low, high, step, dtype="float64", wild_at=0):
        self.observation_space = spaces.Box(low, high, (1,), np.dtype(dtype).type)
        self.base, self.size, self.until_wild = max(low, 0), step, wild_at

    def reset(self, **options):
        self.until_wild -= 1
        return super().reset(**options)

    def look(self):
        value = self.base + self.size * self.side if self.until_wild else 1e6
        return np.array([value], self.observation_space.dtype)


class Tariff(Coin):
    def __init__(self, prices, shape: tuple[int, ...] = ()):
        self.observation_space = spaces.Box(-1, 1, shape + (1,), np.float32)  # noqa: RUF005
        self.prices = prices

    def pay(self, action):
        return self.prices.get(0, -1)


class Sentence(Coin):
    """The same words either way, in another order."""

    observation_space = spaces.Dict(say=spaces.Text(30, charset="abcdefghijklmnopqrstuvwxyz ,"))

    def look(self):
        return {"say": ("take heads, not tails", "take tails, not heads")[self.side]}


class Panel(Coin):
    """Pays a third each for a lever, a switch and a knob. A masked lever pays 9."""

    observation_space = spaces.Tuple([spaces.Dict(side=spaces.Discrete(2, start=5))])
    action_space = spaces.Dict(
        knob=spaces.Box(100, 200, (1,)),
        others=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(1)]),
    )

    def look(self):
        return ({"side": 5 + self.side},)

    def info(self):
        return {"action_mask": {"knob": None, "others": (np.int8([0, 1, 1]), None)}}

    def pay(self, action):
        assert self.action_space.contains(action)
        lever, (switch,) = action["others"]
        is_high = action["knob"][0] > 150
        return 9.0 if lever < 0 else sum(int(x) == self.side for x in (lever, switch, is_high)) / 3


class Careless(Coin):
    """Draws from generators that it is not handed."""

    def __init__(self, source):
        self.source = source
        if source == "torch":
            import torch

            self.torch = torch

    def toss(self):
        if self.source == "torch":
            return int(self.torch.randint(2, ()))
        if self.source == "space":
            return int(self.action_space.sample())
        return random.randrange(2) if self.source == "random" else np.random.randint(2)


class OddInfo(Coin):
    def info(self):
        return collections.OrderedDict(share=1 if self.side else 0.5)


class Quitting(Coin):
    steps = 0

    def pay(self, action):
        self.steps += 1
        return sys.exit(0) if self.steps == 50 else 0.0


class Glitching(gymnasium.Wrapper):
    """Multiplies rewards, or observations, for `steps` from `start`, in the environments whose
    seed is a multiple of `every`.
    """

    def __init__(self, env, what, factor, start, steps=1, every=4):
        super().__init__(env)
        self.what, self.factor, self.every = what, factor, every
        self.times, self.age = range(start, start + steps), 0

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.is_chosen = seed % self.every == 0
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.age += 1
        if self.is_chosen and self.age in self.times:
            if self.what == "reward":
                return observation, reward * self.factor, *rest
            return observation * np.float32(self.factor), reward, *rest
        return observation, reward, *rest


def normalised():
    return gymnasium.wrappers.NormalizeObservation(Faint(1000, "float32"))


class Relay:
    """A PettingZoo parallel game of 6 steps. Each agent acts on the frames in its `SPANS`; the
    early one is terminated, the others are truncated, and the idle one never comes.

    An agent sees its coin and its age. It earns 1 for naming the coin, which its mask never hides.
    """

    SPANS = (("early", range(0, 2)), ("whole", range(0, 6)), ("late", range(3, 6)))
    possible_agents = ("early", "whole", "late", "idle")
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None, fails_at=None):
        self.render_mode, self.fails_at, self.random = render_mode, fails_at, None

    def observation_space(self, agent):
        return spaces.Dict(coin=spaces.Discrete(2, start=1), age=spaces.Box(1, 9, (1,)))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.random = np.random.default_rng(self.random if seed is None else seed)
        self.t, self.agents = 0, []
        return self.advance()

    def advance(self):
        before, self.agents = self.agents, [name for name, span in self.SPANS if self.t in span]
        self.coins = {
            name: int(self.random.integers(2)) for name in dict.fromkeys(before + self.agents)
        }
        ages = {name: np.float32([1 + self.t - span.start]) for name, span in self.SPANS}
        seen = {name: {"coin": 1 + coin, "age": ages[name]} for name, coin in self.coins.items()}
        return seen, {name: {"action_mask": [1, 1, 0], "t": self.t} for name in seen}

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        if self.t == self.fails_at:
            raise ValueError("the game broke")
        rewards = {
            name: 100.0 if a == 2 else float(a == self.coins[name]) for name, a in actions.items()
        }
        seen, infos = self.advance()
        terminated = {name: name == "early" and self.t == 2 for name in seen}
        return seen, rewards, terminated, dict.fromkeys(seen, self.t == 6), infos

    def render(self):
        return np.full((16, 16, 3), 40 * self.t, np.uint8)

    def close(self):
        pass
