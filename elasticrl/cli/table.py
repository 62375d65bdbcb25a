"""Give the final score of each group of runs, with its uncertainty over their seeds."""

import argparse
from pathlib import Path

from elasticrl.files import as_path

EXAMPLES = """examples:
  elasticrl table runs/elasticrl/cartpole
  elasticrl table runs/elasticrl --by algorithm --metric score --format markdown
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="FOLDER", help="a run, or a folder with runs below it")
    add("--metric", metavar="NAME", help="(default: the last evaluation, or else the return)")
    add(
        "--last",
        type=float,
        default=0.1,
        metavar="SHARE",
        help="of a run's steps, over which the metric is averaged (default: %(default)s)",
    )
    add("--by", action="append", metavar="KEY", help="group by this setting alone; repeatable")
    add("--format", choices=("text", "markdown", "csv"), default="text", help="(default: text)")


def run(args: argparse.Namespace) -> int:
    from elasticrl.reporting import tables
    from elasticrl.reporting.grid import group_runs, require_runs
    from elasticrl.reporting.scores import score_groups

    savedirs: dict[Path, Path] = {}
    for folder in map(as_path, args.folders):
        savedirs |= {each.resolve(): each for each in require_runs(folder)}
    rows = score_groups(group_runs(list(savedirs.values()), args.by or ()), args.metric, args.last)
    print(getattr(tables, f"as_{args.format}")(rows), end="")
    return 0
