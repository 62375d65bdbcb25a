import numpy as np
import torch
from gymnasium import spaces

from elasticrl.algorithms.ring import Ring
from elasticrl.control.config import ControlConfig
from elasticrl.control.model import DrqModel
from elasticrl.envs import StepResult

FLOAT = np.dtype(np.float32)
LAYOUT = {"state": ((1,), FLOAT), "prev_action": ((1,), FLOAT), "reward": ((), FLOAT)}
PIXELS = spaces.Box(0, 255, (12, 12, 3), np.uint8)
VECTOR = spaces.Box(-1, 1, (3,), np.float32)
ACTIONS = spaces.Box(np.float32([0, -2]), np.float32([4, 2]))
#: A run of a few dozen updates.
TINY = ("replay_warmup=40", "batch_size=8", "virtual_batch_size=8", "hidden_size=8")
GOALS = "env.name=elasticrl.control.toys:HiddenGoal-v0"


def result(observation, reward, *, ends="", final=None, env_ids=None):
    """`ends` has a letter for each row: terminated, cut short, interrupted, or a dash."""
    reward = np.float32(reward)
    ends = np.array(list(ends or "-" * len(reward)))
    return StepResult(
        observation,
        final or observation,
        reward,
        done=ends != "-",
        truncated=np.isin(ends, ["c", "i"]),
        interrupted=ends == "i",
        episode_return=reward,
        episode_length=reward,
        env_ids=np.arange(len(reward)) if env_ids is None else np.array(env_ids),
    )


def feed(replay, value, end="-", final=-1, env=0):
    """One step of one environment, whose observation, reward and action are all `value`."""
    shown, last = ({"state": np.float32([[each]])} for each in (value, final))
    step = result(shown, [value], ends=end, final=last, env_ids=[env])
    return replay.add(step, np.float32([[value]]))


def counting(steps, capacity=1000):
    """One episode, under way, that counts from 0."""
    replay = Ring(LAYOUT, capacity, 1)
    for value in range(steps):
        feed(replay, value)
    return replay


def drawn_states(replay, history=1):
    numbers = replay.draw(2000, history, np.random.default_rng(0))
    return set(replay.windows(numbers, {"state": 1})["state"].ravel().tolist())


def small_model(parts, **settings):
    small = {"hidden_size": 16, "encoder_channels": 4, "encoder_strides": [2, 1], "feature_dim": 8}
    config = ControlConfig(**small | settings)
    torch.manual_seed(0)
    return DrqModel(spaces.Dict(parts), ACTIONS, config), config
