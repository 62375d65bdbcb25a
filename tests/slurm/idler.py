"""A job that treats signals and SLURM as a peer does, without the cost of loading torch."""

import argparse
import functools
import os
import time

from elasticrl.cli.lifetime import run_to_exit
from elasticrl.slurm import requeue


def idle(seconds_to_save, stop):
    restarts = os.environ.get("SLURM_RESTART_COUNT", 0)
    print(f"idling in run {restarts} as process {os.getpid()}", flush=True)
    while not stop:
        time.sleep(0.2)
    time.sleep(seconds_to_save)
    print("saved", flush=True)
    return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds-to-save", type=float, default=1)
    parser.add_argument("--longest-outage", type=float, default=300)
    args = parser.parse_args()
    requeue.LONGEST_OUTAGE = args.longest_outage
    run_to_exit(functools.partial(idle, args.seconds_to_save))
