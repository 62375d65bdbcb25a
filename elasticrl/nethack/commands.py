"""Steps an NLE task by whole commands, so that no step ends at a prompt."""

from collections.abc import Callable
from typing import Any

from nle import nethack
from nle.env import NLE, tasks

from elasticrl.nethack.actions import FIRST_OFFERED, REPAIRED, Action

SPACE, ESCAPE = b" ", b"\x1b"
#: Far more than the longest paralysis, or the screens after a death, ask for.
MOST_PROMPTS = 2000
#: Places in NLE's `internal`.
QUESTION, TEXT_ENTRY, WAITING = 1, 2, 3


class Commands:
    """`step` is the task's own, for the repaired actions."""

    def __init__(self, task: NLE, hear: Callable[[], None] | None) -> None:
        """`hear` is called for each message that is about to leave the screen unseen."""
        self._task = task
        self._hear = hear or (lambda: None)
        self._game = task.nethack._pynethack
        arrays = task.nethack._obs_buffers
        self._observation = {key: arrays[key] for key in task.observation_space}
        self._message = arrays["message"].data
        self._internal = arrays["internal"].data
        self._stats = arrays["blstats"].data
        # The other tasks need copies of the arrays, which would double a step's overhead.
        self._rewards_score = type(task) is tasks.NetHackScore and not (
            task.penalty_step or task.penalty_time
        )

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        if not self._rewards_score:
            return self._step_task(action)
        before = self._stats[nethack.NLE_BL_SCORE]
        if self._carry_out(REPAIRED[action]):
            return self._observation, 0.0, True, False, {}
        return self._observation, self._stats[nethack.NLE_BL_SCORE] - before, False, False, {}

    def _step_task(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        task, now = self._task, self._task.last_observation
        before = tuple(array.copy() for array in now)
        is_over = self._carry_out(REPAIRED[action])
        status = task._get_end_status(now, is_over)
        reward = float(task._reward_fn(before, action, now, status))
        if status and not is_over:
            task._quit_game(now, is_over)
        return self._observation, reward, bool(status), False, {"end_status": status}

    def _carry_out(self, action: Action) -> bool:
        """Returns whether the game is over."""
        game, internal, keys, menu = self._game, self._internal, action.keys, action.menu
        for _ in range(MOST_PROMPTS):
            for key in keys:
                game.step(key)
                if game.done():
                    return True
            if internal[WAITING] and menu and not self._message[0]:
                keys, menu = menu[:1], menu[1:]
            elif internal[WAITING]:
                self._hear()
                keys = SPACE
            elif internal[QUESTION] or internal[TEXT_ENTRY]:
                keys = _answer(action, bytes(self._message))
            else:
                return False
        raise RuntimeError(f"NetHack keeps prompting: {bytes(self._message).rstrip(bytes(1))!r}")


def _answer(action: Action, question: bytes) -> bytes:
    for words, answer in action.answers:
        if words in question:
            if answer == FIRST_OFFERED:
                letter = question.rpartition(b"[")[2][:1]
                return letter if letter.isalpha() else ESCAPE
            return answer
    return ESCAPE
