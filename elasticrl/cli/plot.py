"""Draw learning curves and throughput of runs, or of a grid with a band over its seeds."""

import argparse
import math

EXAMPLES = """examples:
  elasticrl plot latest
  elasticrl plot runs/elasticrl/grid --metric eval_return    the mean over seeds, by settings
  elasticrl plot runs/elasticrl/appo runs/elasticrl/impala --output comparison.svg
  elasticrl plot latest --metric mean_episode_return --metric policy_loss --baseline solved=475
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a savedir, a folder of them, or a peer's logs")
    add("--output", "-o", default="plot.png", metavar="FILE", help="(default: %(default)s)")
    add("--metric", action="append", metavar="NAME", help="a panel; repeatable (default: return)")
    add("--label", action="append", metavar="TEXT", help="once per RUN; equal ones are averaged")
    add("--by", action="append", metavar="KEY", help="group by this setting alone; repeatable")
    add(
        "--baseline",
        action="append",
        type=_baseline,
        metavar="[LABEL=]VALUE",
        help="a horizontal line on the first panel; repeatable",
    )
    add("--x", choices=("steps", "time"), default="steps", help="(default: %(default)s)")
    add("--title", metavar="TEXT", help="above the figure")
    add("--no-throughput", action="store_true", help="leave out the rate and the peers")


def run(args: argparse.Namespace) -> int:
    from elasticrl.reporting.plots import plot_runs

    plot_runs(
        args.runs,
        args.output,
        metrics=args.metric or (),
        labels=args.label or (),
        baselines=dict(args.baseline or ()),
        x=args.x,
        by=args.by or (),
        title=args.title,
        throughput=not args.no_throughput,
    )
    print(f"Wrote {args.output}")
    return 0


def _baseline(text: str) -> tuple[str, float]:
    label, _, number = text.rpartition("=")
    try:
        if math.isfinite(value := float(number)):
            return label or f"baseline {number}", value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is neither a number nor LABEL=NUMBER")
