"""The peak memory of two peers with a large model, as a multiple of its weights.

    python tools/bench_memory.py [--parameters 50e6]

The first trains alone and saves, the second joins it, both train and save, and both leave. The peak
is the kernel's own high-water mark of each process, with Python and torch in it.
"""

import argparse
import contextlib
import math
import os
import signal
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.integration.lab import Lab

LAYERS = 9


def peak_at_exit(peer) -> int:
    peer.send(signal.SIGTERM)
    _, status, usage = os.wait4(peer.popen.pid, 0)
    peer.popen.returncode = status
    if status:
        raise SystemExit(peer.output)
    return usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--parameters", type=float, default=50e6)
    parser.add_argument("--updates", type=int, default=12)
    args = parser.parse_args()
    width = round(math.sqrt(args.parameters / (LAYERS - 1)))
    settings = [f"hidden_size={width}", f"hidden_layers={LAYERS}", "adam_learning_rate=1e-6"]
    settings += ["total_steps=1e9", "checkpoint_interval=8", "log_interval=2", "num_threads=1"]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(None))  # the lab prints the peers' logs
        lab = stack.enter_context(Lab(Path(folder)))
        settings.append(f"connect={lab.broker().address}")
        first = lab.peer("first", *settings)
        first.until_said("Saved version")
        second = lab.peer("second", *settings)
        goal = second.until_training(peers=2)["model_version"] + args.updates
        second.until_row(lambda row: row["model_version"] >= goal, "the updates", timeout=600)
        weights = 4 * int(first.output.split("(")[1].split()[0].replace(",", ""))
        peaks = {peer.name: peak_at_exit(peer) for peer in (first, second)}
        lines = (first.output + second.output).splitlines()
        stack.close()
    print(f"Weights: {weights / 1e6:.0f} MB")
    for name, peak in peaks.items():
        print(f"{name}: {peak / 1e6:,.0f} MB, {peak / weights:.1f} times the weights")
    print(*(line for line in lines if "WARNING" in line), sep="\n")


if __name__ == "__main__":
    main()
