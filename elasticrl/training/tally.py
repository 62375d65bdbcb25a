"""Counts steps and episodes as the actor sees them."""

from collections import defaultdict

from elasticrl.envs import StepResult
from elasticrl.stats import Statistics


class EpisodeTally:
    """Gathers samples cheaply at each step, and leaves the arithmetic until they are taken."""

    STEPS_BETWEEN_LOOKS = 7  # at episodes in progress; a prime, so that every lane gets its turn

    def __init__(self, has_teams: bool = False) -> None:
        self._has_teams = has_teams
        self._samples: defaultdict[str, list[float]] = defaultdict(list)
        self._calls = self._steps = self._interrupted = 0

    def add(self, result: StepResult) -> bool:
        """Returns whether any episode ended."""
        samples = self._samples
        acting = len(result.done) - (int(result.absent.sum()) if self._has_teams else 0)
        self._steps += acting
        self._calls += 1
        if self._calls % self.STEPS_BETWEEN_LOOKS == 0:
            rows = ~result.absent
            samples["running_reward"].append(result.episode_return[rows].mean())
            samples["running_step"].append(result.episode_length[rows].mean())
        (ended,) = result.done.nonzero()
        if self._has_teams:  # an absent agent's row is done at each step
            ended = ended[result.episode_length[ended] > 0]
        if not len(ended):
            return False
        whole = ended[~result.interrupted[ended]]
        self._interrupted += len(ended) - len(whole)
        samples["mean_episode_return"] += result.episode_return[whole].tolist()
        samples["mean_episode_step"] += result.episode_length[whole].tolist()
        for name, values in result.info.items():
            samples[f"env/{name}"] += values
        return True

    def take(self) -> Statistics:
        statistics = Statistics()
        statistics.count("env_act_steps", self._steps)
        statistics.count("steps_done", self._steps)
        statistics.count("episodes_done", len(self._samples["mean_episode_return"]))
        statistics.count("interrupted_episodes", self._interrupted)
        for name, values in self._samples.items():
            statistics.record_many(name, values)
        self._samples.clear()
        self._steps = self._interrupted = 0
        return statistics
