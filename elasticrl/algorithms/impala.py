"""IMPALA and APPO: each unroll is learned from once, with V-trace's correction for policy lag."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from elasticrl.algorithms import losses
from elasticrl.algorithms.config import ActorCriticConfig
from elasticrl.algorithms.contract import Algorithm, Batch, Frame, Loss
from elasticrl.algorithms.kickstarting import Teacher
from elasticrl.algorithms.optimizer import ClippedAdam
from elasticrl.algorithms.unrolls import UnrollQueue, Unrolls
from elasticrl.models.contract import Tensors
from elasticrl.models.runner import Runner
from elasticrl.stats import Statistics
from elasticrl.vtrace import FusedReturns

MEAN_SQUARE_RETURN = "mean_square_discounted_running_reward"


class Evaluated(NamedTuple):
    """The learner's view of frames 0..T-1 of some unrolls."""

    logits: Tensor
    values: Tensor
    returns: FusedReturns


class Impala(Algorithm):
    """APPO when `appo_clip_policy` is set. `statistics` are the group's, and only read here."""

    def __init__(
        self,
        runner: Runner,
        optimizer: ClippedAdam,
        statistics: Statistics,
        config: ActorCriticConfig,
        teacher: Teacher | None = None,
    ) -> None:
        super().__init__(optimizer)
        self._runner = runner
        self._statistics = statistics
        self._config = config
        self._teacher = teacher
        self._queue = UnrollQueue(
            config.unroll_length, config.batch_size, config.discounting, runner.device
        )

    def wants_experience(self) -> bool:
        return self._queue.empty()

    def observe(self, frame: Frame) -> None:
        self._queue.add(frame if self._teacher is None else self._teacher.annotate(frame))

    def has_batch(self) -> bool:
        return not self._queue.empty()

    def next_batch(self) -> Batch:
        steps = self._config.batch_size * self._config.unroll_length
        return Batch(self._queue.get(), self._config.batch_size, steps, concurrent_steps=steps)

    def losses(self, batch: Batch, version: int) -> Iterator[Loss]:
        config = self._config
        unrolls = self._with_learning_rewards(batch.data)
        parts = unrolls.split(config.micro_batch_size)
        normaliser = self._advantage_normaliser(parts)
        for part in parts:
            evaluated = self._evaluate(part)
            advantages = evaluated.returns.pg_advantages
            if config.normalize_advantages:
                mean, deviation = normaliser or _mean_and_deviation(advantages)
                advantages = (advantages - mean) / deviation
            terms = self._terms(part.frames, evaluated, advantages)
            terms |= _diagnostics(part.frames, evaluated, version)
            yield Loss(terms["total_loss"].sum() / (config.unroll_length * batch.samples), terms)

    def explain_non_finite(self, batch: Batch) -> str:
        unrolls: Unrolls = batch.data
        for key, values in unrolls.frames.items():
            if key.endswith("logits") or not values.is_floating_point():
                continue  # logits may be masked with -inf
            spoiled = ~values.transpose(0, 1).reshape(batch.samples, -1).isfinite().all(1)
            if spoiled.any():
                environments = sorted(set(unrolls.env_ids[0, spoiled].tolist()))
                return f"'{key}' is not finite in environments {environments}"
        return "the environments' data is finite, so suspect the model or the learning rate"

    def _with_learning_rewards(self, unrolls: Unrolls) -> Unrolls:
        """Adds the rewards that are learned from: scaled, normalised and clipped."""
        config, frames = self._config, unrolls.frames
        rewards = frames["reward"] * config.reward_scale
        squares = (frames["discounted_return"] * config.reward_scale).square()
        if config.rms_reward_norm:
            # This batch counts too, or the run's first reward would meet a scale of zero.
            known, new = self._statistics[MEAN_SQUARE_RETURN], squares[1:]
            mean_square = (new.sum() + known.n * known.mean) / (new.numel() + known.n)
            rewards = rewards / mean_square.sqrt().clamp(min=losses.SMALLEST_REWARD_SCALE)
        if config.reward_clip:
            rewards = rewards.clamp(-config.reward_clip, config.reward_clip)
        added = {"learning_reward": rewards, "squared_return": squares}
        return unrolls._replace(frames=frames | added)

    def _evaluate(self, unrolls: Unrolls) -> Evaluated:
        config, frames = self._config, unrolls.frames
        outputs, _ = self._runner.forward(frames, unrolls.state)
        logits, values = outputs["policy_logits"][:-1], outputs["baseline"]
        returns = self._runner.distribution.vtrace(
            frames["policy_logits"][:-1],
            logits,
            frames["action"][:-1],
            ~frames["done"][1:] * values.new_full((), config.discounting),
            frames["learning_reward"][1:].add(frames["final_value"][1:], alpha=config.discounting),
            values.detach()[:-1],
            values.detach()[-1],
            lambda_=config.lambda_,
        )
        return Evaluated(logits, values[:-1], returns)

    def _advantage_normaliser(self, parts: list[Unrolls]) -> tuple[Tensor | float, ...] | None:
        """The mean and deviation, unless the one part's own will do."""
        known = self._statistics["running_advantages"]
        if self._config.use_global_advantage_norm and known.n > 1:
            return known.mean, max(known.variance**0.5, losses.SMALLEST_ADVANTAGE_DEVIATION)
        if len(parts) == 1 or not self._config.normalize_advantages:
            return None
        with torch.no_grad():
            advantages = [self._evaluate(part).returns.pg_advantages for part in parts]
        return _mean_and_deviation(torch.cat(advantages, 1))

    def _terms(self, frames: Tensors, evaluated: Evaluated, advantages: Tensor) -> Tensors:
        """Each sample's share of each loss, by the name of its statistic."""
        config, (logits, values, returns) = self._config, evaluated
        terms: Tensors = {}
        if clip := config.appo_clip_policy:
            log_ratios = returns.target_action_log_probs - returns.behavior_action_log_probs
            policy, terms["clipped_policy_fraction"] = losses.clipped_policy_loss(
                log_ratios, advantages, 1 / (1 + clip), 1 + clip
            )
        else:
            policy = losses.impala_policy_loss(returns.target_action_log_probs, advantages)
        if clip := config.appo_clip_baseline:
            error, terms["clipped_baseline_fraction"] = losses.clipped_baseline_loss(
                values, returns.vs, frames["baseline"][:-1], clip
            )
        else:
            error = losses.baseline_loss(values, returns.vs)
        baseline, entropy = config.baseline_cost * error, -config.entropy_cost * returns.entropy
        total = config.rl_loss_coeff * (policy + baseline + entropy)
        if self._teacher is not None:
            kl = self._runner.distribution.kl(frames[Teacher.LOGITS][:-1], logits)
            terms["kickstarting_loss"] = config.kickstarting_loss * kl
            total = total + terms["kickstarting_loss"]
        return terms | {
            "policy_loss": policy,
            "baseline_loss": baseline,
            "entropy_loss": entropy,
            "total_loss": total,
        }


def _mean_and_deviation(advantages: Tensor) -> tuple[Tensor, Tensor]:
    deviation, mean = torch.std_mean(advantages)
    return mean, deviation.clamp(min=losses.SMALLEST_ADVANTAGE_DEVIATION)


def _diagnostics(frames: Tensors, evaluated: Evaluated, version: int) -> Tensors:
    return {
        "policy_lag": version - frames["version"][:-1],
        "baseline_value": evaluated.values,
        "entropy_value": evaluated.returns.entropy,
        "reward_normalised": frames["learning_reward"][1:],
        MEAN_SQUARE_RETURN: frames["squared_return"][1:],
        "running_advantages": evaluated.returns.pg_advantages,
        "sample_advantages": evaluated.returns.pg_advantages,
    }
