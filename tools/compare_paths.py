"""Do the fast paths learn as plain torch does, step for step?

Prints the mean return of the episodes that ended in each quarter of a run, with its standard error
over the seeds.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
from compare_group_sizes import means_and_errors, stretches

import elasticrl

PLAIN, COMPILED, WHOLE = "Plain torch", "Compiled", "Whole unrolls"


class Catch(gymnasium.Env):
    """A ball falls down a board of 7 by 7 squares. Catching it pays 100, so a return is a share."""

    observation_space = gymnasium.spaces.Box(0, 255, (56, 56), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, protocol):
        """The recipe `pong` names a protocol, which means nothing here."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(7), 3
        return self.picture(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(6, max(0, self.paddle + action - 1))
        has_landed = self.row == 6
        is_caught = has_landed and self.paddle == self.column
        return self.picture(), 100.0 * is_caught, has_landed, False, {}

    def picture(self):
        board = np.zeros((7, 7), np.uint8)
        board[6, self.paddle], board[self.row, self.column] = 128, 255
        return board.repeat(8, 0).repeat(8, 1)


class Task(NamedTuple):
    recipe: str
    steps: int
    paths: tuple[str, ...]
    settings: dict


CATCHING = {"env": Catch, "unroll_length": 16, "batch_size": 8, "virtual_batch_size": 8}
CATCHING |= {"discounting": 0.98, "entropy_cost": 0.01}
TASKS = {
    "cartpole": Task("cartpole", 200_000, (PLAIN, COMPILED, WHOLE), {}),
    "bench_cartpole": Task("bench_cartpole", 400_000, (PLAIN, COMPILED, WHOLE), {}),
    "catch": Task("pong", 32_768, (PLAIN, COMPILED), CATCHING),
}


def curves(task: Task, path: str, seeds: int) -> list[list[float]]:
    """For a process of its own."""
    if path == PLAIN:
        sys.modules["elasticrl._layers"] = None  # as if there had been no compiler
    settings = task.settings | {"whole_unrolls": path == WHOLE, "num_actor_cpus": 0, "audit": True}
    settings |= {"log_interval": 1e6, "local_name": "peer", "progress": False}
    found = []
    for seed in range(1, seeds + 1):
        with tempfile.TemporaryDirectory() as folder:
            elasticrl.train(
                task.recipe, seed=seed, savedir=folder, total_steps=task.steps, **settings
            )
            lines = Path(folder, "peers/peer/metrics.jsonl").read_text().splitlines()
        updates = [row for row in map(json.loads, lines) if "lineage" in row]
        found.append(stretches(updates, range(0, task.steps + 1, task.steps // 4)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    print(f"| Task | Steps | Path | First quarter | Second | Third | Last |\n{'|---' * 7}|")
    for name in options.tasks:
        task = TASKS[name]
        for path in task.paths:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found = pool.apply(curves, (task, path, options.seeds))
            cells = [f"`{name}`", f"{task.steps // 1000}k", path, *means_and_errors(found)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
