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

import gymnasium
import numpy as np
from compare_group_sizes import means_and_errors, stretches

import elasticrl

PLAIN, COMPILED, WHOLE = "Plain torch", "Compiled", "Whole unrolls"


class Catch(gymnasium.Env):
    """A ball falls down a board of 7 by 7 squares, drawn at Atari's size. Catching it pays 1."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(7), 3
        return self.picture(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(6, max(0, self.paddle + action - 1))
        has_landed = self.row == 6
        is_caught = has_landed and self.paddle == self.column
        return self.picture(), float(is_caught), has_landed, False, {}

    def picture(self):
        board = np.zeros((7, 7), np.uint8)
        board[6, self.paddle], board[self.row, self.column] = 128, 255
        return board.repeat(12, 0).repeat(12, 1)


CATCHING = {"env": Catch, "actor_batch_size": 16, "batch_size": 16, "virtual_batch_size": 16}
#: The recipe, further settings, the steps, and the paths that apply.
TASKS = {
    "`cartpole`": ("cartpole", {}, 200_000, (PLAIN, COMPILED, WHOLE)),
    "`bench_cartpole`": ("bench_cartpole", {}, 400_000, (PLAIN, COMPILED, WHOLE)),
    "Catch, by the Nature CNN": ("debug", CATCHING, 12_000, (PLAIN, COMPILED)),
}


def curves(task: str, path: str, seeds: int) -> list[list[float]]:
    """For a process of its own."""
    if path == PLAIN:
        sys.modules["elasticrl._layers"] = None  # as if there had been no compiler
    recipe, settings, steps, _ = TASKS[task]
    settings = settings | {"whole_unrolls": path == WHOLE, "num_actor_cpus": 0, "audit": True}
    settings |= {"total_steps": steps, "log_interval": 1e6, "local_name": "peer", "progress": False}
    found = []
    for seed in range(1, seeds + 1):
        with tempfile.TemporaryDirectory() as folder:
            elasticrl.train(recipe, seed=seed, savedir=folder, **settings)
            lines = Path(folder, "peers/peer/metrics.jsonl").read_text().splitlines()
        updates = [row for row in map(json.loads, lines) if "lineage" in row]
        found.append(stretches(updates, range(0, steps + 1, steps // 4)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = parser.parse_args().seeds
    print(f"| Task | Steps | Path | First quarter | Second | Third | Last |\n{'|---' * 7}|")
    for task, (*_, steps, paths) in TASKS.items():
        for path in paths:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found = pool.apply(curves, (task, path, seeds))
            cells = means_and_errors(found, digits=2 if np.max(found) <= 1 else 0)
            print(f"| {task} | {steps // 1000}k | {path} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
