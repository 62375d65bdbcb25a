"""An environment, a model and an algorithm of one's own. docs/extending.md has the command."""

import gymnasium
import numpy as np
from torch import nn

from elasticrl.algorithms.contract import Algorithm, Batch, Loss
from elasticrl.algorithms.optimizers import build_optimizer
from elasticrl.algorithms.unrolls import UnrollQueue
from elasticrl.models.contract import Model


class Signal(gymnasium.Env):
    """Shows one of three lamps, and pays for pressing its button."""

    observation_space = gymnasium.spaces.Box(0, 1, (3,), np.float32)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lamps = np.eye(3, dtype=np.float32)[self.np_random.integers(3)]
        return self.lamps, {}

    def step(self, action):
        return self.lamps, float(self.lamps[action]), True, False, {}


gymnasium.register("Signal-v0", f"{__name__}:Signal")


class Linear(Model):
    def __init__(self, observations, actions, config):
        super().__init__()
        self.layer = nn.Linear(observations["state"].shape[0], 1 + int(actions.n))

    def forward(self, inputs, state):
        outputs = self.layer(inputs["state"])
        return {"baseline": outputs[..., 0], "policy_logits": outputs[..., 1:]}, state


class Reinforce(Algorithm):
    """Makes each action likelier by the reward that it earned at once."""

    def __init__(self, parts, config):
        self.runner, self.config = parts.runner, config
        self.optimizer = build_optimizer([parts.runner.model], config)
        sizes = (config.unroll_length, config.batch_size, parts.num_envs)
        self.queue = UnrollQueue(*sizes, config.discounting, parts.runner.device)

    def wants_experience(self):
        return self.queue.empty()

    def observe(self, frame):
        self.queue.add(frame)

    def has_batch(self):
        return not self.queue.empty()

    def next_batch(self):
        unrolls = self.config.batch_size
        return Batch(self.queue.get(), unrolls, steps=unrolls * self.config.unroll_length)

    def losses(self, batch, version):
        frames = batch.data.frames
        outputs, _ = self.runner.forward(frames, batch.data.state)
        log_probs = self.runner.distribution.log_prob(outputs["policy_logits"], frames["action"])
        loss = -log_probs[:-1] * frames["reward"][1:]
        yield Loss(loss.mean(), {"policy_loss": loss})
