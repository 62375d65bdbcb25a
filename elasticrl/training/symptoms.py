"""Warns, once for each cause, when the group's statistics show a run that cannot be learning."""

import logging

from elasticrl.config import Config
from elasticrl.stats import ACTIONS, GAINED, REWARDED, Moments, Statistics

log = logging.getLogger(__name__)

#: A window that is judged has at least this many updates and steps.
WINDOW_UPDATES, WINDOW_STEPS = 25, 1000
COLLAPSED_ENTROPY = 0.01
MOST_CLIPPED = 0.5
#: "A long time" is half of the run, held between these: steps in all, and for each environment.
REWARD_PATIENCE = (2_000, 500_000)
EPISODE_PATIENCE = (1_500, 10_000)


class Symptoms:
    def __init__(self, statistics: Statistics, config: Config, *, is_discrete: bool) -> None:
        self._statistics = statistics
        self._config = config
        self._is_discrete = is_discrete
        self._before = dict(statistics.moments)
        self._steps_without = {"reward": 0.0, "episode": 0.0}
        self._said: set[str] = set()

    def examine(self, peers: int) -> None:
        """Call after each update."""
        steps = self._since("env_act_steps").n
        if steps < WINDOW_STEPS or self._since("optimizer_steps").n < WINDOW_UPDATES:
            return
        self._check_collapse()
        self._check_ratios()
        self._check_rewards(steps)
        self._check_episodes(steps, self._config.num_envs * max(1, peers))
        self._before = dict(self._statistics.moments)

    def _check_collapse(self) -> None:
        entropy = self._since("mean_entropy_value")
        is_certain = self._is_discrete and entropy.n and entropy.mean < COLLAPSED_ENTROPY
        if not is_certain or self._since(GAINED).n:
            return
        # Where every reward is a cost, a policy may be certain because it has found the way.
        returns, ever = self._since("mean_episode_return"), self._statistics["mean_episode_return"]
        shares = (self._since(name).mean for name in self._named(ACTIONS))
        has_improved = returns.n and returns.mean > ever.mean + 1e-6 * abs(ever.mean)
        if max(shares, default=0) > 0.99 or not has_improved:
            self._say(
                "collapse",
                f"The policy has collapsed without reward: its entropy is {entropy.mean:.1g}, so "
                "it tries nothing new. Start again with a higher entropy_cost, a lower "
                "adam_learning_rate or normalize_advantages=false.",
            )

    def _check_ratios(self) -> None:
        if (share := self._since("clipped_ratio_fraction").mean) > MOST_CLIPPED:
            other = "ppo_epochs" if hasattr(self._config, "ppo_epochs") else "actor_batch_size"
            self._say(
                "ratios",
                f"Most importance ratios are clipped ({share:.0%}): the policy moves too far "
                f"between acting and learning. Lower adam_learning_rate or {other}.",
            )

    def _check_rewards(self, steps: float) -> None:
        has_own = any(self._since(name).mean for name in self._named("reward/"))  # an add-on's
        has_come = has_own or bool(self._since(REWARDED).n)
        if without := self._too_long("reward", has_come, steps, *REWARD_PATIENCE):
            self._say(
                "reward",
                f"No reward has come for {without:,} steps, so there is nothing to learn from. "
                "Check the environment's reward, or explore with addons=[rnd] or addons=[e3b].",
            )

    def _check_episodes(self, steps: float, envs: int) -> None:
        least, most = (envs * each for each in EPISODE_PATIENCE)
        has_ended = bool(self._since("episodes_done").n)
        if without := self._too_long("episode", has_ended, steps, least, most):
            self._say(
                "episode",
                f"No episode has ended for {without:,} steps ({without // envs:,} in each "
                "environment), so no return is logged. Set env.max_episode_steps.",
            )

    def _too_long(self, event: str, has_come: bool, steps: float, least: int, most: int) -> int:
        """The steps without it, once they are too many; else 0."""
        without = self._steps_without[event] = 0 if has_come else self._steps_without[event] + steps
        return int(without) if without >= min(most, max(least, self._config.total_steps / 2)) else 0

    def _since(self, name: str) -> Moments:
        """The count and the mean in this window."""
        now, before = self._statistics[name], self._before.get(name, Moments())
        n = now.n - before.n
        return Moments(n, (now.n * now.mean - before.n * before.mean) / n) if n > 0 else Moments()

    def _named(self, prefix: str) -> list[str]:
        return [name for name in self._statistics.moments if name.startswith(prefix)]

    def _say(self, cause: str, message: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            log.warning("%s", message)
