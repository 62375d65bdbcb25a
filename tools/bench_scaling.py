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
from statistics import fmean, median, stdev

from rivals import ours, report
from rivals.measure import Command, Trial

from elasticrl.cli import exit_status_of
from elasticrl.errors import UserError

NETHACK = "bench_nethack"
TWO_PEERS_TARGET = 1.85
MEMORY_TARGET_GB = 1.2
FACTOR = 10
#: How far a single short run may stray from its bound before that counts.
NOISE = 1.15
TIMEOUT = 150.0


def measure(
    label: str,
    config: str,
    overrides: Sequence[str],
    seconds: float,
    cores: Sequence[int] = (),
    *,
    apart: bool = False,
) -> dict:
    """One run, with a peer pinned to each of `cores`, or else with one peer on all of them.

    Peers that are `apart` each have a run of their own, and the first one's rate counts for each.
    """
    work = ours.work_of(config, overrides)
    overrides = [*ours.FOR_A_RATE, *overrides]
    broker, group_size = [], 1 if apart else max(len(cores), 1)
    if group_size > 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        broker = [Command([sys.executable, "-m", "elasticrl.broker", address])]
        overrides += [f"connect={address}", f"min_peers={group_size}"]
    peers = [ours.peer(config, overrides)]
    for name in (f"on-core-{core}" for core in cores[1:]):
        peers.append(ours.peer(config, [*overrides, *([f"savedir={name}"] * apart)], name))
    for peer, core in zip(peers, cores, strict=False):
        peer.cores = [core]
    with (
        tempfile.TemporaryDirectory() as folder,
        Trial(broker + peers, Path(folder), ours.METRICS) as trial,
    ):
        result = trial.rate(work.cycle, seconds, TIMEOUT, group_size)
    result["value"] *= len(peers) / group_size
    print(f"{config}, {label}: {result['value']:,.0f} steps/s", file=sys.stderr)
    return {"label": label, "config": config, "overrides": overrides, **result}


def compare_peers(args: argparse.Namespace, runs: list[dict]) -> str:
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise UserError("Two peers need two cores. Leave `peers` out of --parts.")
    # Two cores that share a cache, or are one core's two threads, give no run twice the speed.
    cases = [
        ("one peer, one core", cores[:1], False),
        ("two peers, a core each", cores, False),
        ("two runs of one peer, a core each", cores, True),
    ]
    for repeat in range(args.repeats):
        for label, pinned, apart in reversed(cases) if repeat % 2 else cases:
            runs.append(measure(label, NETHACK, args.set, args.seconds, pinned, apart=apart))
    rates = {label: [run["value"] for run in runs if run["label"] == label] for label, *_ in cases}
    one, two, _ = rates.values()
    rows = [[label, f"{median(each):,.0f}", mean_ratio(each, one)] for label, each in rates.items()]
    is_met = fmean(b / a for a, b in zip(one, two, strict=True)) >= TWO_PEERS_TARGET
    return (
        report.table([NETHACK, "Median steps/s", "Over the same round's one peer"], rows)
        + f"\n\nTarget {TWO_PEERS_TARGET}, over {len(one)} rounds: {report.verdict(is_met)}."
    )


def mean_ratio(rates: Sequence[float], bases: Sequence[float]) -> str:
    """With its standard error."""
    ratios = [rate / base for rate, base in zip(rates, bases, strict=True)]
    error = stdev(ratios) / math.sqrt(len(ratios)) if len(ratios) > 1 else math.nan
    return f"{fmean(ratios):.2f} ± {error:.2f}"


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
    add("--repeats", type=int, default=8, help="of the comparison of peers")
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
