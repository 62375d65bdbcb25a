"""A job that treats signals and SLURM as a peer does, without the cost of loading torch."""

import os
import time

from elasticrl.cli.lifetime import run_until_stopped


def idle(stop):
    restarts = os.environ.get("SLURM_RESTART_COUNT", 0)
    print(f"idling in run {restarts} as process {os.getpid()}", flush=True)
    while not stop:
        time.sleep(0.2)
    time.sleep(1)
    print("saved", flush=True)
    return False


if __name__ == "__main__":
    run_until_stopped(idle)
