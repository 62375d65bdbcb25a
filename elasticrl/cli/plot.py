"""Draw learning curves and throughput from the logs of all of a run's peers."""

import argparse
import math

EXAMPLES = """examples:
  elasticrl plot latest
  elasticrl plot runs/elasticrl/appo runs/elasticrl/impala --output comparison.svg
  elasticrl plot latest --metric mean_episode_return --metric policy_loss --baseline solved=475
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a savedir, a peer's folder or a metrics.jsonl")
    add("--output", "-o", default="plot.png", metavar="FILE", help="(default: %(default)s)")
    add("--metric", action="append", metavar="NAME", help="a panel; repeatable (default: return)")
    add("--label", action="append", metavar="TEXT", help="once per run; equal ones share a colour")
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
