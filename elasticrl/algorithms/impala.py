"""IMPALA and APPO: each unroll is learned from once, with V-trace's correction for policy lag."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from elasticrl.algorithms import losses
from elasticrl.algorithms.actor_critic import (
    ActorCritic,
    Normaliser,
    baseline_error,
    mean_and_deviation,
)
from elasticrl.algorithms.config import ActorCriticConfig
from elasticrl.algorithms.contract import Batch, Loss, Parts
from elasticrl.algorithms.kickstarting import Teacher
from elasticrl.algorithms.unrolls import Unrolls
from elasticrl.models.contract import Tensors
from elasticrl.vtrace import FusedReturns


class Evaluated(NamedTuple):
    """The learner's view of frames 0..T-1 of some unrolls."""

    logits: Tensor
    values: Tensor
    returns: FusedReturns


class Impala(ActorCritic):
    """APPO, unless `algorithm` is `impala` or `appo_clip_policy` is off."""

    def __init__(self, parts: Parts, config: ActorCriticConfig, teacher: Teacher | None = None):
        super().__init__(parts, config, config.batch_size, teacher)
        self._policy_clip = None if config.algorithm == "impala" else config.appo_clip_policy

    def wants_experience(self) -> bool:
        return self._queue.empty()

    def has_batch(self) -> bool:
        return not self._queue.empty()

    def next_batch(self) -> Batch:
        steps = self._config.batch_size * self._config.unroll_length
        return Batch(self._queue.get(), self._config.batch_size, steps, concurrent_steps=steps)

    def losses(self, batch: Batch, version: int) -> Iterator[Loss]:
        unrolls: Unrolls = batch.data
        once = self._shape_rewards(unrolls.frames)
        once["policy_lag"] = version - unrolls.frames["version"][:-1]
        parts = unrolls.split(self._config.micro_batch_size)
        normaliser = self._global_normaliser()
        if self._config.normalize_advantages and normaliser is None and len(parts) > 1:
            # Micro-batches need a pass of their own, to be normalised as one batch.
            advantages = []
            for part in parts:
                with torch.no_grad():
                    advantages.append(self._evaluate(part).returns.pg_advantages)
                yield Loss(torch.zeros((), requires_grad=True), {})  # lets the peer see a signal
            normaliser = mean_and_deviation(torch.cat(advantages, 1))
        for part in parts:
            terms = self._terms(part.frames, self._evaluate(part), normaliser)
            transitions = self._config.unroll_length * batch.samples
            yield Loss(terms["total_loss"].sum() / transitions, terms | once)
            once = {}

    def _evaluate(self, unrolls: Unrolls) -> Evaluated:
        frames = unrolls.frames
        outputs, _ = self._runner.forward(frames, unrolls.state)
        logits, values = outputs["policy_logits"][:-1], outputs["baseline"]
        returns = self._runner.distribution.vtrace(
            frames["policy_logits"][:-1],
            logits,
            frames["action"][:-1],
            self._discounts(frames),
            frames["learning_reward"][1:],
            values.detach()[:-1],
            values.detach()[-1],
            lambda_=self._config.lambda_,
        )
        return Evaluated(logits, values[:-1], returns)

    def _terms(self, frames: Tensors, seen: Evaluated, normaliser: Normaliser | None) -> Tensors:
        logits, values, returns = seen
        advantages = self._normalised(returns.pg_advantages, normaliser)
        error, measured = baseline_error(
            values, returns.vs, frames["baseline"][:-1], self._config.appo_clip_baseline
        )
        if clip := self._policy_clip:
            log_ratios = returns.target_action_log_probs - returns.behavior_action_log_probs
            policy, measured["clipped_policy_fraction"] = losses.clipped_policy_loss(
                log_ratios, advantages, 1 / (1 + clip), 1 + clip
            )
        else:
            policy = losses.impala_policy_loss(returns.target_action_log_probs, advantages)
        measured["baseline_value"] = values
        measured["running_advantages"] = measured["sample_advantages"] = returns.pg_advantages
        return measured | self._weighted(policy, error, returns.entropy, logits, frames)
