"""Statistics that merge exactly, by the methods of Welford (1962) and Chan et al. (1979)."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

#: Counted over the whole run.
TOTALS = (
    "env_act_steps",
    "env_train_steps",
    "optimizer_steps",
    "steps_done",
    "episodes_done",
    "dropped_stale_gradients",
    "dropped_non_finite_gradients",
    "interrupted_episodes",
)
#: Means over the run that slowly forget: the normalisers.
RUNNING = ("mean_square_discounted_running_reward", "running_advantages")
#: Quantities that are reported as min_<name>, mean_<name> and max_<name>.
RANGED = ("policy_lag", "baseline_value", "entropy_value", "importance_ratio")
#: Reported over a log interval, always, though null when there was no sample.
PER_INTERVAL = (
    "mean_episode_return",
    "mean_episode_step",
    "SPS",
    "running_reward",
    "running_step",
    "unclipped_grad_norm",
    "virtual_batch_size",
    "num_gradients",
    "policy_loss",
    "baseline_loss",
    "entropy_loss",
    "kickstarting_loss",
    "supervised_action_loss",
    "supervised_strategy_loss",
    "total_loss",
    *(f"{kind}_{name}" for name in RANGED[:3] for kind in ("min", "mean", "max")),  # as hihack
    "clipped_baseline_fraction",
    "clipped_policy_fraction",
    "reward_normalised",
    "sample_advantages",
)
STANDARD = TOTALS + RUNNING + PER_INTERVAL
RUNNING_COUNT_CAP = 1e6
#: A maximum that fades as the running means do. A leading underscore keeps it out of the logs.
LARGEST_REWARD = "_largest_reward"
#: Counts of steps whose raw reward was not zero, and was above it.
REWARDED, GAINED = "_rewarded_steps", "_gaining_steps"
#: The prefix of each action's share of the steps.
ACTIONS = "action_frequency/"

_MINIMA = frozenset(f"min_{name}" for name in RANGED)
_MAXIMA = frozenset(f"max_{name}" for name in RANGED)


class Moments(NamedTuple):
    """A sample's size, mean, and sum of squared deviations from that mean."""

    n: float = 0.0
    mean: float = 0.0
    m2: float = 0.0

    @classmethod
    def of(cls, samples: np.ndarray) -> "Moments":
        """Of a flat, non-empty float64 array."""
        mean = float(samples.sum()) / samples.size
        deviations = samples - mean
        return cls(samples.size, mean, float(np.square(deviations, out=deviations).sum()))

    @property
    def variance(self) -> float:
        """The sample variance, with divisor n - 1."""
        return self.m2 / (self.n - 1) if self.n > 1 else 0.0

    def merge(self, other: "Moments") -> "Moments":
        n = self.n + other.n
        if not self.n or not other.n:
            return self if self.n else other
        gap, share = other.mean - self.mean, other.n / n
        return Moments(n, self.mean + gap * share, self.m2 + other.m2 + gap * gap * self.n * share)

    def capped(self, n: float) -> "Moments":
        """The same mean and spread, with the weight of at most `n` samples."""
        return self if self.n <= n else Moments(n, self.mean, self.m2 * n / self.n)


class Statistics:
    """Named moments. A total is kept as a count; a minimum or maximum takes the mean's place."""

    def __init__(self) -> None:
        self.moments: dict[str, Moments] = {}

    def __getitem__(self, name: str) -> Moments:
        return self.moments.get(name, Moments())

    def total(self, name: str) -> int:
        return int(self[name].n)

    def value(self, name: str) -> float | None:
        """What is reported: a total, a mean or an extreme; None if there was no sample."""
        if name in TOTALS:
            return self.total(name)
        return self[name].mean if self[name].n else None

    def count(self, name: str, amount: int) -> None:
        self._merge(name, Moments(amount))

    def record(self, name: str, sample: float) -> None:
        self._merge(name, Moments(1, sample))

    def record_many(self, name: str, samples: ArrayLike) -> None:
        """Non-finite samples are left out, since one would spoil the statistic for good."""
        values = np.asarray(samples, dtype=np.float64).ravel()
        if not (finite := np.isfinite(values)).all():
            values = values[finite]
        if values.size:
            self._record_moments(name, Moments.of(values), values)

    def record_joined(self, sizes: Mapping[str, int], joined: np.ndarray) -> None:
        """`record_many` for each name, whose float64 samples lie end to end, in a few calls."""
        sizes = {name: size for name, size in sizes.items() if size}
        if not sizes:
            return
        counts = np.fromiter(sizes.values(), np.int64, len(sizes))
        starts = counts.cumsum() - counts
        with np.errstate(invalid="ignore", over="ignore"):
            means = np.add.reduceat(joined, starts) / counts
            deviations = joined - means.repeat(counts)
            squares = np.add.reduceat(np.square(deviations, out=deviations), starts)
        each = zip(sizes.items(), starts.tolist(), means.tolist(), squares.tolist(), strict=True)
        for (name, size), start, mean, m2 in each:
            if math.isfinite(m2):
                self._record_moments(name, Moments(size, mean, m2), joined[start : start + size])
            else:
                self.record_many(name, joined[start : start + size])

    def record_shares(self, prefix: str, counts: Sequence[int]) -> None:
        """How often each of several outcomes came, as the mean of its indicator."""
        if total := sum(counts):
            for outcome, count in enumerate(counts):
                share = count / total
                self._merge(f"{prefix}{outcome}", Moments(total, share, count * (1 - share)))

    def _record_moments(self, name: str, moments: Moments, values: np.ndarray) -> None:
        if name == LARGEST_REWARD:
            moments = Moments(values.size, float(values.max()))
        elif name in RANGED:
            self._merge(f"min_{name}", Moments(values.size, float(values.min())))
            self._merge(f"max_{name}", Moments(values.size, float(values.max())))
            name = f"mean_{name}"
        self._merge(name, moments)

    def merge(self, other: "Statistics") -> None:
        for name, moments in other.moments.items():
            self._merge(name, moments)

    def _merge(self, name: str, new: Moments) -> None:
        old = self.moments.get(name)
        if old is None or not old.n:
            merged = new
        elif name in _MINIMA:
            merged = Moments(old.n + new.n, min(old.mean, new.mean))
        elif name in _MAXIMA:
            merged = Moments(old.n + new.n, max(old.mean, new.mean))
        elif name == LARGEST_REWARD:
            faded = old.mean * RUNNING_COUNT_CAP / (RUNNING_COUNT_CAP + new.n)
            merged = Moments(old.n + new.n, max(faded, new.mean))
        else:
            merged = old.merge(new)
        self.moments[name] = merged.capped(RUNNING_COUNT_CAP) if name in RUNNING else merged

    def to_payload(self) -> dict[str, list[float]]:
        """Plain data, to travel with a gradient."""
        return {name: list(moments) for name, moments in self.moments.items()}

    @classmethod
    def from_payloads(cls, payloads: Iterable[Mapping[str, Sequence[float]]]) -> "Statistics":
        """Merged in the order given, so that every peer gets the same bits."""
        merged = cls()
        for payload in payloads:
            for name, fields in payload.items():
                merged._merge(name, Moments(*fields))
        return merged

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """In the layout of hihack's `global_stats`."""
        state: dict[str, dict[str, Any]] = {}
        for name in dict.fromkeys([*STANDARD, *self.moments]):
            n, mean, m2 = self[name]
            state[name] = (
                {"value": int(n)}
                if name in TOTALS
                else {"n": n, "mu": mean, "m2": m2, "cumulative": name in RUNNING}
            )
        return state

    def load_state_dict(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        loaded = {
            name: Moments(entry["n"], entry["mu"], entry["m2"])
            if "n" in entry
            else Moments(entry["value"])
            for name, entry in state.items()
        }
        self.moments = {name: moments for name, moments in loaded.items() if moments.n}
