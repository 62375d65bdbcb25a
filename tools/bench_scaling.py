"""Measure how elasticrl scales: with a second peer, and with ten times the work.

Prints Markdown tables. Run it on Linux, on an otherwise idle machine with two cores or more.
"""

import argparse
import math
import os
import socket
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from rivals import ours, report
from rivals.measure import Command, Trial

from elasticrl.cli import exit_status_of
from elasticrl.errors import UserError

NETHACK = "bench_nethack"
TWO_PEERS_TARGET = 1.8
MEMORY_TARGET_GB = 1.2
FACTOR = 10
#: How far a single short run may stray from its bound before that counts.
NOISE = 1.15
TIMEOUT = 150.0


def measure(
    label: str, config: str, overrides: Sequence[str], seconds: float, cores: Sequence[int] = ()
) -> dict:
    """One run, with a peer pinned to each of `cores`, or else with one peer on all of them."""
    work = ours.work_of(config, overrides)
    overrides = [*ours.FOR_A_RATE, *overrides]
    broker = []
    if len(cores) > 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        broker = [Command([sys.executable, "-m", "elasticrl.broker", address])]
        overrides += [f"connect={address}", f"min_peers={len(cores)}"]
    peers = [ours.peer(config, overrides)]
    peers += [ours.peer(config, overrides, f"on-core-{core}") for core in cores[1:]]
    for peer, core in zip(peers, cores, strict=False):
        peer.cores = [core]
    with (
        tempfile.TemporaryDirectory() as folder,
        Trial(broker + peers, Path(folder), ours.METRICS) as trial,
    ):
        result = trial.rate(work.cycle, seconds, TIMEOUT, len(peers))
    print(f"{config}, {label}: {result['value']:,.0f} steps/s", file=sys.stderr)
    return {"label": label, "config": config, "overrides": overrides, **result}


def compare_peers(args: argparse.Namespace, runs: list[dict]) -> str:
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise UserError("Two peers need two cores. Leave `peers` out of --parts.")
    cases = [("one peer, one core", cores[:1]), ("two peers, a core each", cores)]
    for repeat in range(args.repeats):
        for label, pinned in reversed(cases) if repeat % 2 else cases:
            runs.append(measure(label, NETHACK, args.set, args.seconds, pinned))
    rates = {label: [run["value"] for run in runs if run["label"] == label] for label, _ in cases}
    rows = [
        [label, f"{median(each):,.0f}", f"{min(each):,.0f} to {max(each):,.0f}", str(len(each))]
        for label, each in rates.items()
    ]
    one, two = map(median, rates.values())
    return (
        report.table([NETHACK, "Median steps/s", "Range", "Runs"], rows)
        + f"\n\nTwo peers are {two / one:.2f} times as fast. Target {TWO_PEERS_TARGET}: "
        + f"{report.verdict(two / one >= TWO_PEERS_TARGET)}."
    )


def enlargements(config: str, overrides: Sequence[str]) -> dict[str, str]:
    work = ours.work_of(config, overrides)
    larger = {
        f"environments x{FACTOR}": f"actor_batch_size={work.flags['actor_batch_size'] * FACTOR}",
        f"unroll x{FACTOR}": f"unroll_length={work.unroll * FACTOR}",
    }
    if not work.is_nethack:  # whose models have fixed sizes
        larger[f"model x{FACTOR}"] = f"hidden_size={round(work.hidden[0] * math.sqrt(FACTOR + 1))}"
    return larger


def compare_sizes(config: str, args: argparse.Namespace, runs: list[dict]) -> str:
    """Only a larger model makes a step more work. Any of the three may make memory tenfold."""
    seconds = args.seconds if config == NETHACK else args.seconds / 2
    usual = measure("usual", config, args.set, seconds)
    sizes = [usual] + [
        measure(label, config, [*args.set, change], seconds)
        for label, change in enlargements(config, args.set).items()
    ]
    runs += sizes
    rows = []
    for run in sizes:
        work = run["parameters"] / usual["parameters"]
        time, memory = usual["value"] / run["value"], run["pss_bytes"] / usual["pss_bytes"]
        figures = [f"{1e6 / run['value']:,.1f}", f"{time:.2f}", f"{work:.1f}"]
        figures += [f"{run['pss_bytes'] / 1e6:,.0f}", f"{memory:.2f}"]
        in_bounds = time <= work * NOISE and memory <= FACTOR
        rows.append([run["label"], *figures, "" if run is usual else report.verdict(in_bounds)])
    header = [config, "µs a step", "Time ratio", "Work ratio", "PSS, MB", "PSS ratio"]
    text = report.table([*header, "No faster than the work"], rows)
    if config == NETHACK:
        used = usual["pss_bytes"] / 1e9
        text += f"\n\nOne peer's processes hold {used:.2f} GB (PSS). Target {MEMORY_TARGET_GB}: "
        text += f"{report.verdict(used <= MEMORY_TARGET_GB)}."
    return text


def main() -> int:
    parts = ("peers", "cartpole", "nethack")
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=parts, default=parts)
    add("--repeats", type=int, default=3, help="of the comparison of peers")
    add("--seconds", type=float, default=12, help="of a rate's window; half that for CartPole")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of our configs")
    add("--json", type=Path, default=Path(__file__).parents[1] / "build/rivals/scaling.json")
    args = parser.parse_args()
    if args.repeats < 1 or not args.seconds > 0:
        parser.error("--repeats and --seconds must be above 0")

    print(f"{report.hardware()}.")
    runs: list[dict] = []
    try:
        for part in args.parts:
            if part == "peers":
                print(f"\n{compare_peers(args, runs)}", flush=True)
            else:
                print(f"\n{compare_sizes(f'bench_{part}', args, runs)}", flush=True)
    finally:
        report.save(args.json, runs)
        print(f"\nRaw runs: {args.json}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(exit_status_of(main))
