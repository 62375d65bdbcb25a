"""PPO (Schulman et al. 2017, arXiv 1707.06347): epochs of minibatches over each rollout."""

from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from elasticrl import vtrace
from elasticrl.algorithms import losses
from elasticrl.algorithms.actor_critic import (
    ActorCritic,
    Normaliser,
    baseline_error,
    mean_and_deviation,
)
from elasticrl.algorithms.config import PpoConfig
from elasticrl.algorithms.contract import Batch, Loss, Parts
from elasticrl.algorithms.kickstarting import Teacher
from elasticrl.algorithms.unrolls import Unrolls
from elasticrl.models.contract import Tensors
from elasticrl.stats import Statistics


class Ppo(ActorCritic):
    """A rollout has an unroll for each environment, and a minibatch the steps of `batch_size`.

    Each peer collects at its own pace and does not act during its pass over a rollout. The pass
    ends once the group has made as many updates as it has minibatches, or at `target_kl`.
    """

    _config: PpoConfig

    def __init__(self, parts: Parts, config: PpoConfig, teacher: Teacher | None = None) -> None:
        super().__init__(parts, config, parts.num_envs, teacher)
        self._minibatches = parts.num_envs // config.batch_size
        self._generator = torch.Generator()
        self._rollout: Unrolls | None = None
        self._pending: deque[Tensor] = deque()
        self._updates_left = 0
        self._uncounted: Tensors = {}

    def start(self, seed: list[int]) -> None:
        self._generator.manual_seed(seed[0])

    def wants_experience(self) -> bool:
        return not self._pending and self._queue.empty()

    def has_batch(self) -> bool:
        return not self.wants_experience()

    def next_batch(self) -> Batch:
        config, steps = self._config, 0
        if not self._pending:
            self._begin_pass(self._queue.get())
            steps = self._minibatches * config.batch_size * config.unroll_length
        assert self._rollout is not None
        return Batch(self._rollout.select(self._pending.popleft()), config.batch_size, steps)

    def losses(self, batch: Batch, version: int) -> Iterator[Loss]:
        minibatch: Unrolls = batch.data
        advantages = minibatch.frames["gae_advantage"]
        normaliser = self._global_normaliser() or mean_and_deviation(advantages)
        size = self._config.micro_batch_size
        for part in minibatch.split(size and size * advantages.shape[1] // batch.samples):
            terms = self._terms(part, normaliser) | {"policy_lag": version - part.frames["version"]}
            once, self._uncounted = self._uncounted, {}
            yield Loss(terms["total_loss"].sum() / advantages.numel(), terms | once)

    def discard(self, batch: Batch) -> None:
        self._pending.clear()  # GAE has carried one bad reward into the whole rollout

    def apply(self, trained_steps: int, committed: Statistics) -> Tensor:
        self._updates_left -= 1
        limit = self._config.target_kl
        if self._updates_left <= 0 or (limit and committed["approx_kl"].mean > limit):
            self._pending.clear()
        return super().apply(trained_steps, committed)

    def _begin_pass(self, rollout: Unrolls) -> None:
        config, frames = self._config, rollout.frames
        self._uncounted = self._shape_rewards(frames)
        values = frames["baseline"]
        # With every ratio at 1, V-trace's targets are the values plus GAE.
        targets = vtrace.from_importance_weights(
            torch.zeros_like(values[1:]),
            self._discounts(frames),
            frames["learning_reward"][1:],
            values[:-1],
            values[-1],
            lambda_=config.gae_lambda,
        ).vs
        advantages = targets - values[:-1]
        self._uncounted |= {
            "running_advantages": advantages,
            "sample_advantages": advantages,
            "explained_variance": 1 - advantages.var() / targets.var(),
        }
        # A reward is kept with the frame that it led to, which the last one is not learned from.
        frames = {key: value[:-1] for key, value in frames.items()}
        frames |= {"gae_advantage": advantages, "gae_target": targets}
        self._rollout = rollout._replace(frames=frames)
        if not rollout.state:  # without memory, steps can be shuffled one by one
            steps = {key: value.flatten(0, 1)[None] for key, value in frames.items()}
            self._rollout = Unrolls(steps, (), rollout.env_ids.repeat(1, config.unroll_length))

        for _ in range(config.ppo_epochs):
            order = torch.randperm(self._rollout.env_ids.shape[1], generator=self._generator)
            self._pending.extend(order.to(values.device).chunk(self._minibatches))
        self._updates_left = len(self._pending)

    def _terms(self, part: Unrolls, normaliser: Normaliser) -> Tensors:
        config, frames, distribution = self._config, part.frames, self._runner.distribution
        outputs, _ = self._runner.forward(frames, part.state)
        logits, values = outputs["policy_logits"], outputs["baseline"]
        log_ratios = distribution.log_prob(logits, frames["action"]) - distribution.log_prob(
            frames["policy_logits"], frames["action"]
        )
        advantages = self._normalised(frames["gae_advantage"], normaliser)
        policy, _ = losses.clipped_policy_loss(
            log_ratios, advantages, 1 - config.ppo_clip, 1 + config.ppo_clip
        )
        error, measured = baseline_error(
            values, frames["gae_target"], frames["baseline"], config.ppo_clip_baseline
        )
        change = log_ratios.detach().expm1()
        measured["approx_kl"] = change - log_ratios.detach()  # Schulman's k3 estimator
        measured["clipped_policy_fraction"] = change.abs() > config.ppo_clip
        measured["baseline_value"] = values
        return measured | self._weighted(
            policy, error, distribution.entropy(logits), logits, frames
        )
