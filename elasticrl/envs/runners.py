"""Runners step a unit, a fixed range of environments, from its actions into its result rows."""

import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from elasticrl.envs import protocols
from elasticrl.envs.buffers import Buffers
from elasticrl.envs.builder import MAX_BUILD_ATTEMPTS, Builder, cannot_build, summary
from elasticrl.envs.protocols import Single, Vector
from elasticrl.envs.report import Failure, Report
from elasticrl.envs.spaces import LONE_KEY

Rows = int | slice | np.ndarray
ALL = slice(None)


class Runner:
    """The accounting that plain and vector environments share."""

    def __init__(self, env_ids: range, buffers: Buffers, builder: Builder) -> None:
        self.env_ids = env_ids
        self._builder = builder
        self._out = out = buffers.rows(env_ids)
        self._keyed = buffers.spaces.keyed
        self._decode = buffers.spaces.action_decoder()
        self._actions = buffers.actions[env_ids.start : env_ids.stop]
        self._strikes = buffers.strikes[env_ids.start : env_ids.stop]
        self._begun = buffers.begun
        # Returns are summed from these, before rounding to float32.
        self._rewards = np.zeros(len(env_ids), np.float64)
        self._ones = np.ones(len(env_ids), np.int64)
        self._backups = [(out.final_observation[key], new) for key, new in out.observation.items()]
        self._floats = {"reward": out.reward} | {
            f"observation '{key}'": array
            for key, array in out.observation.items()
            if array.dtype.kind == "f"
        }
        self._unstarted = True
        self._report: Report | None = None

    def step(self, first: bool) -> Report | None:
        """Fill the unit's rows. `first` says that the pool has had no result from them yet."""
        out = self._out
        self._builder.cursor[0] = self.env_ids.start
        # A successor to a crashed worker must not overwrite what that worker set aside.
        if not self._begun[self.env_ids.start]:
            for final, current in self._backups:
                final[...] = current
            np.putmask(out.episode_return, out.done, 0.0)
            np.putmask(out.episode_length, out.done, 0)
            self._begun[self.env_ids.start] = 1
        out.interrupted.fill(False)
        if self._unstarted:
            self._unstarted = False
            self._show_first_observations()
            if not first:
                self._interrupt(ALL)
            out.reward.fill(0)
        else:
            self._advance(self._decode(self._actions))
            out.reward[...] = self._rewards
            out.episode_return += self._rewards
        for name, array in self._floats.items():
            # The quickest test that there is; an overflow only costs a closer look.
            if not math.isfinite(np.vdot(array, array)):
                self._name_non_finite(name, array)
        report, self._report = self._report, None
        return report

    def call(self, method: str, args: tuple, env_ids: Sequence[int]) -> list[Any]:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def _show_first_observations(self) -> None:
        raise NotImplementedError

    def _advance(self, actions: np.ndarray) -> None:
        """Write observations, flags and `_rewards`, and count the step in `episode_length`."""
        raise NotImplementedError

    @property
    def report(self) -> Report:
        """What goes out with the next step."""
        if self._report is None:
            self._report = Report()
        return self._report

    def _write(self, arrays: dict[str, np.ndarray], rows: Rows, observation: Any) -> None:
        if self._keyed:
            for key, array in arrays.items():
                array[rows] = observation[key]
        else:
            arrays[LONE_KEY][rows] = observation

    def _interrupt(self, rows: Rows) -> None:
        """End episodes at the observations that were set aside as the step began."""
        out = self._out
        out.done[rows] = out.truncated[rows] = out.interrupted[rows] = True
        self._rewards[rows] = 0.0

    def _recover(self, row: int, error: Exception, rebuild: Callable[[], None]) -> None:
        text = "".join(traceback.format_exception(error))
        self.report.failures.append(Failure(self.env_ids[row], f"raised {summary(error)}", text))
        for attempts_left in reversed(range(MAX_BUILD_ATTEMPTS)):
            try:
                return rebuild()
            except Exception as again:
                if not attempts_left:
                    raise cannot_build(again) from again
        return None

    def _name_non_finite(self, name: str, array: np.ndarray) -> None:
        finite = np.isfinite(array).reshape(len(array), -1).all(axis=1)
        for env_id in self._out.env_ids[~finite][:4]:
            self.report.warnings.append(f"Environment {env_id} gave a non-finite {name}.")


class PlainRunner(Runner):
    """One environment for each row."""

    def __init__(self, env_ids: range, buffers: Buffers, builder: Builder) -> None:
        super().__init__(env_ids, buffers, builder)
        self._envs: list[Single] = []
        self._steps: list[Callable[[Any], protocols.Step]] = []
        # The value of `_clock` at which each row's episode meets its time limit.
        self._deadlines: list[float] = []
        self._clock = 0.0
        # Kept aside, because a restarted worker's rows are still being read.
        self._first = {key: np.empty_like(array) for key, array in self._out.observation.items()}

    def add(self, env: Single) -> None:
        self._envs.append(env)
        self._steps.append(env.step)
        self._deadlines.append(env.time_limit)
        self._write(self._first, len(self._envs) - 1, env.first_observation)

    def call(self, method: str, args: tuple, env_ids: Sequence[int]) -> list[Any]:
        answers = []
        for env_id in env_ids:
            self._builder.cursor[0] = env_id
            env = self._envs[env_id - self.env_ids.start].env
            answers.append(protocols.call(env, method, args))
        return answers

    def close(self) -> None:
        while self._envs:
            protocols.close(self._envs.pop().env)

    def _show_first_observations(self) -> None:
        for key, array in self._out.observation.items():
            array[...] = self._first.pop(key)

    def _advance(self, actions: np.ndarray) -> None:
        out = self._out
        out.done.fill(False)
        out.truncated.fill(False)
        out.episode_length += self._ones
        self._clock = clock = self._clock + 1
        # This loop is the pool's cost per environment. Memory views take scalars twice as fast
        # as arrays do, and an observation is copied at once since its buffer may be reused.
        cursor = self._builder.cursor
        rewards: Any = self._rewards.data
        keyed = tuple(out.observation.items())
        lone = None if self._keyed else out.observation.get(LONE_KEY)
        for row, env_id, step, action, deadline in zip(
            range(len(actions)),
            self.env_ids,
            self._steps,
            actions.tolist() if actions.ndim == 1 else actions,
            self._deadlines,
            strict=True,
        ):
            cursor[0] = env_id
            try:
                observation, reward, terminated, truncated, info = step(action)
                try:
                    rewards[row] = reward
                except TypeError:
                    rewards[row] = protocols.as_reward(reward)
                if terminated or truncated or clock >= deadline:
                    observation = self._next_episode(row, observation, terminated, info)
                if lone is not None:
                    lone[row] = observation
                else:
                    for key, array in keyed:
                        array[row] = observation[key]
            except Exception as error:
                self._replace(row, error)

    def _next_episode(self, row: int, last: Any, terminated: bool, info: Any) -> Any:
        out = self._out
        if not terminated:
            self._write(out.final_observation, row, last)
            out.truncated[row] = True
        out.done[row] = True
        self._strikes[row] = 0
        if info:
            self.report.add_info(info)
        env = self._envs[row]
        self._deadlines[row] = self._clock + env.time_limit
        return env.reset()

    def _replace(self, row: int, error: Exception) -> None:
        def rebuild() -> None:
            protocols.close(self._envs[row].env)
            self._envs[row] = env = self._builder.single(self.env_ids[row])
            self._steps[row] = env.step
            self._deadlines[row] = self._clock + env.time_limit
            self._write(self._out.observation, row, env.first_observation)

        # If only the reset failed, the episode before it is whole.
        if not self._out.done[row]:
            self._interrupt(row)
            self._out.episode_length[row] -= 1
        self._recover(row, error, rebuild)


class VectorRunner(Runner):
    """One vector environment for all rows, made to reset in the step that ends an episode."""

    def __init__(self, env_ids: range, buffers: Buffers, builder: Builder, env: Vector) -> None:
        super().__init__(env_ids, buffers, builder)
        self._vector = env

    def call(self, method: str, args: tuple, env_ids: Sequence[int]) -> list[Any]:
        env, start = self._vector.env, self.env_ids.start
        self._builder.cursor[0] = start
        slots = getattr(env.unwrapped, "envs", None)
        if slots is not None:
            return [protocols.call(slots[env_id - start], method, args) for env_id in env_ids]
        if len(env_ids) < len(self.env_ids):
            raise ValueError(f"{self.env_ids} is one vector environment: call all of it or none")
        if hasattr(env.unwrapped, "call"):
            answers = env.unwrapped.call(method, *args)
            return [answers[env_id - start] for env_id in env_ids]
        return [protocols.call(env, method, args)] * len(env_ids)

    def close(self) -> None:
        protocols.close(self._vector.env)

    def _show_first_observations(self) -> None:
        self._write(self._out.observation, ALL, self._vector.first_observations)

    def _advance(self, actions: np.ndarray) -> None:
        out = self._out
        try:
            observations, self._rewards[:], terminated, truncated, info = self._vector.env.step(
                actions
            )
            self._write(out.observation, ALL, observations)
            np.logical_or(terminated, truncated, out.done)
            np.greater(out.done, terminated, out.truncated)
            (ended,) = out.done.nonzero()
            if len(ended):
                self._next_episodes(ended, info)
            out.episode_length += self._ones
        except Exception as error:
            self._report = None
            self._interrupt(ALL)
            self._recover(0, error, self._rebuild)

    def _next_episodes(self, rows: np.ndarray, info: dict) -> None:
        out, vector = self._out, self._vector
        (cut,) = out.truncated.nonzero()
        if vector.resets_itself:
            for row in cut.tolist():
                self._write(out.final_observation, row, protocols.select(info["final_obs"], row))
            info = info.get("final_info", {})
        elif len(cut):
            for final, current in self._backups:
                final[cut] = current[cut]
        if info:
            for row in rows:
                self.report.add_info(protocols.info_of(info, row))
        if not vector.resets_itself and vector.reset_rows:
            self._write(out.observation, rows, vector.reset_rows(rows))
        self._strikes[rows] = 0

    def _rebuild(self) -> None:
        self.close()
        self._vector = self._builder.vector(self.env_ids)
        self._show_first_observations()
