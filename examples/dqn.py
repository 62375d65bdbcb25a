"""Double DQN with n-step returns. docs/extending.md has the command."""

import copy
from dataclasses import dataclass

import torch
from torch import nn

import elasticrl
from elasticrl.algorithms.contract import Algorithm, Batch, Loss


class EpsilonGreedy(elasticrl.Distribution):
    def mode(self, values):
        return values.argmax(-1)

    def sample(self, values, generator):
        noise = torch.rand(values.shape, generator=generator, device=values.device)
        explores = torch.rand_like(noise[..., 0], generator=generator) < self.epsilon
        return torch.where(explores, (noise * values.isfinite()).argmax(-1), self.mode(values))


class QNetwork(elasticrl.Model):
    def __init__(self, observations, actions, config):
        super().__init__()
        size, width = observations["state"].shape[0], config.hidden_size
        hidden = nn.Linear(size, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        self.online = nn.Sequential(*hidden, nn.Linear(width, actions.n))
        self.target = copy.deepcopy(self.online).requires_grad_(False)  # saved and shared too
        self.distribution = EpsilonGreedy()
        self.distribution.epsilon = 0.01

    def forward(self, inputs, state):
        values = self.online(inputs["state"])
        return {"policy_logits": values, "baseline": values.amax(-1)}, state


class Dqn(Algorithm):
    auto_model = QNetwork

    @dataclass
    class Settings:
        nstep: int = 32

    def __init__(self, parts, config):
        self.runner, self.model, self.config = parts.runner, parts.runner.model, config
        self.optimizer = torch.optim.Adam(self.model.online.parameters(), config.adam_learning_rate)
        self.replay, self.new_steps = elasticrl.Replay(parts, 100_000), 0

    def wants_experience(self):
        return not self.has_batch()

    def observe(self, frame):
        self.new_steps += self.replay.add(frame)

    def has_batch(self):
        return len(self.replay) >= 1000 and self.new_steps >= 16

    def next_batch(self):
        config, steps, self.new_steps = self.config, self.new_steps, 0
        sample = self.replay.sample(config.batch_size, config.discounting, config.nstep)
        return Batch(sample, config.batch_size, steps)

    def losses(self, batch, version):
        inputs, action, reward, discount, after = batch.data
        with torch.no_grad():
            best = self.runner.forward(after, ())[0]["policy_logits"].argmax(-1, keepdim=True)
            later = self.model.target(after["state"]).gather(-1, best)[..., 0]
        value = self.model.online(inputs["state"]).gather(-1, action[..., None])[..., 0]
        error = self.config.reward_scale * reward + discount * later - value
        yield Loss(error.square().mean(), {"q_value": value})

    def apply(self, trained_steps, committed):
        left = max(0, 1 - trained_steps / self.config.total_steps)
        self.model.distribution.epsilon = max(0.1, 4 * left - 3)
        self.optimizer.param_groups[0]["lr"] = left * self.config.adam_learning_rate
        for name, weight in self.model.online.named_parameters():
            self.model.target.get_parameter(name).lerp_(weight.detach(), 0.05)
        return super().apply(trained_steps, committed)
