"""Compare elasticrl with Stable-Baselines3, Sample Factory and PufferLib on the same work.

Installs the rivals from PyPI on first use, runs every trainer in turn, and prints a Markdown table.
Run it on Linux, on an otherwise idle machine; on a larger one, under `taskset -c 0,1`, since the
rivals' settings are those for two cores. It needs the atari extra, and a C++ compiler.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from rivals import contest, install, ours, rehearsal, report
from rivals.job import Job
from rivals.workloads import AGENT, OURS, RIVALS, USUAL, WORKLOADS

from elasticrl.cli import exit_status_of
from elasticrl.errors import UserError

CACHE = Path(__file__).resolve().parents[1] / "build/rivals"


def job_change(text: str) -> tuple[str, object]:
    key, _, value = text.partition("=")
    if key not in {each.name for each in dataclasses.fields(Job)}:
        raise argparse.ArgumentTypeError(f"'{key}' is not a field in tools/rivals/job.py")
    return key, json.loads(value)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, trainers = parser.add_argument, (OURS, *RIVALS)
    add("--workloads", nargs="+", choices=WORKLOADS, default=USUAL)
    add("--trainers", nargs="+", choices=trainers, default=trainers)
    add("--repeats", type=int, default=3)
    add("--seconds", type=float, help="of each rate's window (default: the workload's own)")
    add(
        "--allocators",
        choices=("auto", "both", "tuned", "stock"),
        default="auto",
        help="auto is tuned, and one stock run each where the allocator matters (large models)",
    )
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of our config")
    add(
        "--set-rivals",
        nargs="+",
        default=[],
        type=job_change,
        metavar="KEY=JSON",
        help="changes to the rivals' settings, as threads=1 workers=2",
    )
    add("--cache", type=Path, default=CACHE, help="where rivals are installed")
    add("--json", type=Path, default=CACHE / "rivals.json", help="where the raw runs go")
    add("--install-only", action="store_true")
    args = parser.parse_args()
    if args.repeats < 1 or (args.seconds is not None and not args.seconds > 0):
        parser.error("--repeats and --seconds must be above 0")
    return args


def main(args: argparse.Namespace) -> int:
    planned = contest.entries(args.workloads, args.trainers, args.allocators)
    if not planned:
        raise UserError("None of those trainers runs any of those workloads.")
    rivals = [each for each in RIVALS if any(entry.trainer == each for entry in planned)]
    pythons = {rival: install.install(rival, args.cache.absolute()) for rival in rivals}
    if "nethack-trained" in args.workloads and not rehearsal.GAMES.exists():
        print("Recording the shipped agent's games", file=sys.stderr)
        rehearsal.record(AGENT)
    if args.install_only:
        return 0
    for name in args.workloads:
        ours.work_of(WORKLOADS[name].config, args.set)  # a mistake should show before any run
    releases = [install.release(rival) for rival in rivals]

    def run_one(entry: contest.Entry, choice: dict) -> dict:
        python, changes = pythons.get(entry.trainer), choice | dict(args.set_rivals)
        record = contest.run(entry, python, args.seconds, args.set, changes)
        figures = (f"{key}={x:,.1f}" for key, x in record.items() if isinstance(x, float))
        print(*entry, *figures, file=sys.stderr)
        return record

    stock_repeats = 1 if args.allocators == "auto" else args.repeats
    schedule = contest.interleaved(planned, args.repeats, stock_repeats)
    runs: list[dict] = []
    try:
        for record in contest.play(schedule, run_one):
            runs.append(record)
            report.save(args.json, runs, releases=releases)
    finally:
        print(f"{'; '.join([report.hardware(), *releases])}.\n\n{report.comparison(runs)}")
        print(f"\nRaw runs: {args.json}", file=sys.stderr)
    return int(any("error" in run for run in runs))


if __name__ == "__main__":
    sys.exit(exit_status_of(lambda: main(parse_arguments())))
