"""What IMPALA, APPO and PPO share: unrolls, the shaping of rewards, and the sum of the losses."""

import torch
from torch import Tensor

from elasticrl.algorithms import losses
from elasticrl.algorithms.config import ActorCriticConfig
from elasticrl.algorithms.contract import Algorithm, Batch, Frame, Parts
from elasticrl.algorithms.kickstarting import Teacher
from elasticrl.algorithms.optimizer import ClippedAdam
from elasticrl.algorithms.unrolls import UnrollQueue, Unrolls
from elasticrl.models.contract import Tensors
from elasticrl.models.normalising import normalisers_of
from elasticrl.stats import Statistics

MEAN_SQUARE_RETURN = "mean_square_discounted_running_reward"
Normaliser = tuple[Tensor | float, Tensor | float]


class ActorCritic(Algorithm):
    def __init__(
        self,
        parts: Parts,
        config: ActorCriticConfig,
        unrolls_at_once: int,
        teacher: Teacher | None = None,
    ) -> None:
        self.optimizer = ClippedAdam(parts.runner.model.parameters(), config)
        self._runner = parts.runner
        self._statistics = parts.statistics
        self._config = config
        self._teacher = teacher
        self._normalisers = normalisers_of(parts.runner.model)
        self._queue = UnrollQueue(
            config.unroll_length,
            unrolls_at_once,
            parts.num_envs,
            config.discounting,
            parts.runner.device,
        )

    def observe(self, frame: Frame) -> None:
        self._queue.add(frame if self._teacher is None else self._teacher.annotate(frame))

    def apply(self, trained_steps: int, committed: Statistics) -> Tensor:
        for normaliser in self._normalisers:
            normaliser.follow(self._statistics)
        return super().apply(trained_steps, committed)

    def explain_non_finite(self, batch: Batch) -> str:
        unrolls: Unrolls = batch.data
        for key, values in unrolls.frames.items():
            if key.endswith("logits") or not values.is_floating_point():
                continue  # logits may be masked with -inf
            spoiled = ~values.transpose(0, 1).flatten(1).isfinite().all(1)
            if spoiled.any():
                environments = sorted(set(unrolls.env_ids[0, spoiled].tolist()))
                return f"'{key}' is not finite in environments {environments}"
        return "the environments' data is finite, so suspect the model or the learning rate"

    def _shape_rewards(self, frames: Tensors) -> Tensors:
        """Adds `learning_reward`, and returns the measurements that each frame gives only once."""
        config = self._config
        rewards = frames["reward"] * config.reward_scale
        squares = (frames["discounted_return"][1:] * config.reward_scale).square()
        if config.rms_reward_norm:
            # These unrolls count too, or the run's first reward would meet a scale of zero.
            known = self._statistics[MEAN_SQUARE_RETURN]
            mean_square = (squares.sum() + known.n * known.mean) / (squares.numel() + known.n)
            rewards = rewards / mean_square.sqrt().clamp(min=losses.SMALLEST_REWARD_SCALE)
        if config.reward_clip:
            rewards = rewards.clamp(-config.reward_clip, config.reward_clip)
        frames["learning_reward"] = rewards.add(frames["final_value"], alpha=config.discounting)
        measurements = {"reward_normalised": rewards[1:], MEAN_SQUARE_RETURN: squares}
        for normaliser in self._normalisers:
            measurements |= normaliser.measure(frames[normaliser.key][1:])
        return measurements

    def _discounts(self, frames: Tensors) -> Tensor:
        """`[T, B]`, for the transitions out of frames 0..T-1."""
        return ~frames["done"][1:] * frames["baseline"].new_full((), self._config.discounting)

    def _global_normaliser(self) -> Normaliser | None:
        known = self._statistics["running_advantages"]
        if self._config.use_global_advantage_norm and known.n > 1:
            return known.mean, max(known.variance**0.5, losses.SMALLEST_ADVANTAGE_DEVIATION)
        return None

    def _normalised(self, advantages: Tensor, normaliser: Normaliser | None) -> Tensor:
        if not self._config.normalize_advantages:
            return advantages
        mean, deviation = normaliser or mean_and_deviation(advantages)
        return (advantages - mean) / deviation

    def _weighted(
        self, policy: Tensor, error: Tensor, entropy: Tensor, logits: Tensor, frames: Tensors
    ) -> Tensors:
        """Each sample's share of each loss, by the name of its statistic."""
        config = self._config
        baseline, bonus = config.baseline_cost * error, -config.entropy_cost * entropy
        terms = {"policy_loss": policy, "baseline_loss": baseline, "entropy_loss": bonus}
        total = config.rl_loss_coeff * (policy + baseline + bonus)
        if self._teacher is not None:
            taught = self._runner.masked(frames[Teacher.LOGITS], frames)  # it may know no masks
            kl = self._runner.distribution.kl(taught[: len(logits)], logits)
            terms["kickstarting_loss"] = config.kickstarting_loss * kl
            total = total + terms["kickstarting_loss"]
        return terms | {"total_loss": total, "entropy_value": entropy}


def mean_and_deviation(advantages: Tensor) -> Normaliser:
    deviation, mean = torch.std_mean(advantages)
    return mean, deviation.clamp(min=losses.SMALLEST_ADVANTAGE_DEVIATION)


def baseline_error(
    values: Tensor, targets: Tensor, actor_values: Tensor, clip: float | None
) -> tuple[Tensor, Tensors]:
    """Each sample's loss, and the measurement of its clipping, if there is any."""
    if not clip:
        return losses.baseline_loss(values, targets), {}
    error, is_clipped = losses.clipped_baseline_loss(values, targets, actor_values, clip)
    return error, {"clipped_baseline_fraction": is_clipped}
