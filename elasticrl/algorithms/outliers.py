"""Keeps one wild value from spoiling a normaliser, and says where it came from.

A value counts only up to a limit, which it then raises. So a scale that has really changed is
followed within a few batches, and a lone outlier is soon outweighed.
"""

import logging

import torch
from torch import Tensor

from elasticrl.models.contract import Tensors
from elasticrl.models.normalising import MOST_COUNTED_DEVIATIONS, ObservationNormaliser
from elasticrl.stats import LARGEST_REWARD, Statistics

log = logging.getLogger(__name__)

#: A reward counts as at most this many times the largest so far.
REWARD_GROWTH = 10.0
#: Unless several are this many times as large: then their unit has changed.
LEAP = 1000.0
#: A value is reported if it is this many times its limit.
WILD = 10.0
#: An entry that has hardly varied has a narrow limit, and must also be this far past it.
LEAST_WILD_DISTANCE = 100.0


class Outliers:
    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        self._reported: set[str] = set()
        self._on_their_way: dict[object, Tensor] = {}

    def counted_rewards(self, rewards: Tensor) -> Tensor:
        """Of `[T, B]`."""
        rewards = rewards.nan_to_num(0, 0, 0)
        sizes = rewards.abs()
        # A size that two environments reach, and two moments, is no outlier.
        envs, moments = (_second_largest(sizes.amax(axis)) for axis in (0, 1))
        if largest := self._statistics[LARGEST_REWARD].mean:
            usual = torch.minimum(envs, moments)
            usual = torch.where(usual > LEAP * largest, usual, largest)
        else:  # none has been paid yet
            usual = torch.where(envs > 0, envs, torch.where(moments > 0, moments, sizes.amax()))
        return rewards.clamp(-REWARD_GROWTH * usual, REWARD_GROWTH * usual)

    def check_rewards(self, rewards: Tensor, counted: Tensor, env_ids: Tensor) -> None:
        self._report("a reward", rewards, rewards.abs() > WILD * counted.abs(), env_ids)

    def measure(
        self, normaliser: ObservationNormaliser, values: Tensor, env_ids: Tensor
    ) -> Tensors:
        """Samples of `values`, `[T, B, ...]`, for the normaliser's statistics."""
        samples = normaliser.samples(values)
        middle, reach = normaliser.usual_range(samples, self._statistics)
        is_wild = (samples - middle).abs() > WILD * reach + LEAST_WILD_DISTANCE
        self._report(f"an observation '{normaliser.key}'", samples, is_wild, env_ids, normaliser)
        return normaliser.named(samples.clamp(middle - reach, middle + reach))

    def counted(self, name: str, samples: Tensor) -> Tensor:
        """For a statistic whose mean and deviation are used."""
        known = self._statistics[name]
        reach = MOST_COUNTED_DEVIATIONS * known.variance**0.5
        return samples.clamp(known.mean - reach, known.mean + reach) if reach else samples

    def _report(
        self, what: str, values: Tensor, is_wild: Tensor, env_ids: Tensor, finder: object = None
    ) -> None:
        """On a GPU at that `finder`'s next batch, since by then it has arrived without a wait."""
        if what in self._reported or (values.is_cpu and not is_wild.any()):
            return
        # The pool reports those that are not finite.
        wild = torch.where(is_wild, values, 0).nan_to_num(0, 0, 0).transpose(0, 1).flatten(1)
        place = wild.abs().argmax().view(1)
        found = torch.cat(
            [env_ids[0, place // wild.shape[1]].to(wild.dtype), wild.flatten()[place]]
        )
        if not found.is_cpu:
            sent = found.to("cpu", non_blocking=True)
            found = self._on_their_way.get(finder, torch.zeros(2))
            self._on_their_way[finder] = sent
        if found[1]:
            self._reported.add(what)
            log.warning(
                "Environment %d gave %s of %.4g, far beyond any before. Its effect on the "
                "normaliser is limited, unless such values keep coming.",
                *(found[0], what, found[1]),
            )


def _second_largest(values: Tensor) -> Tensor:
    return values.topk(min(2, len(values))).values[-1]
