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

from compare_group_sizes import means_and_errors, stretches

import elasticrl

PLAIN, COMPILED, WHOLE = "Plain torch", "Compiled", "Whole unrolls"
#: Recipes, and the steps that each trains for.
TASKS = {"cartpole": 200_000, "bench_cartpole": 400_000}


def curves(recipe: str, path: str, seeds: int) -> list[list[float]]:
    """For a process of its own."""
    if path == PLAIN:
        sys.modules["elasticrl._layers"] = None  # as if there had been no compiler
    steps = TASKS[recipe]
    settings = {"whole_unrolls": path == WHOLE, "num_actor_cpus": 0, "audit": True}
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
    print(f"| Recipe | Steps | Path | First quarter | Second | Third | Last |\n{'|---' * 7}|")
    for recipe, steps in TASKS.items():
        for path in (PLAIN, COMPILED, WHOLE):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found = pool.apply(curves, (recipe, path, seeds))
            cells = means_and_errors(found)
            print(f"| `{recipe}` | {steps // 1000}k | {path} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
