"""Search for good settings with Optuna. The same command goes on after any interruption."""

import argparse
import functools
import json
import logging
from pathlib import Path

from elasticrl.arguments import positive_int
from elasticrl.cli.lifetime import run_until_stopped
from elasticrl.errors import RunError, UserError, import_extra
from elasticrl.files import absolute
from elasticrl.signals import StopRequest

log = logging.getLogger(__name__)

EXAMPLES = """examples:
  elasticrl sweep examples/sweep_cartpole.yaml
  elasticrl sweep search.yaml --trials 50 --parallel 8 total_steps=1e7
  elasticrl sweep search.yaml --report total_steps=1e7
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the search space, in YAML")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings for all trials")
    parser.add_argument("--trials", type=positive_int, metavar="N", help="how many in all")
    parser.add_argument("--parallel", type=positive_int, metavar="N", help="how many at a time")
    parser.add_argument("--dir", metavar="FOLDER", help="(default: runs/sweeps/ and FILE's name)")
    parser.add_argument("--report", action="store_true", help="only print the results so far")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(args: argparse.Namespace) -> int:
    if args.report:
        _sweep(args, None)
    else:
        run_until_stopped(functools.partial(_sweep, args))
    return 0


def _sweep(args: argparse.Namespace, stop: StopRequest | None) -> bool:
    """Without `stop`, nothing is run. Returns whether every trial has ended."""
    import_extra("optuna", "sweep")
    from elasticrl.reporting.sinks.text_log import ScreenHandler, logging_to
    from elasticrl.sweep.loop import Sweep
    from elasticrl.sweep.plan import read_plan
    from elasticrl.sweep.report import SweepReport
    from elasticrl.sweep.study import open_study, read_trials

    file = Path(args.file).expanduser()
    plan = read_plan(file, args.overrides, trials=args.trials, parallel=args.parallel)
    folder = absolute(args.dir or f"runs/sweeps/{file.stem}")
    if "${" in str(folder):
        raise UserError(f"Hydra would read the '${{' in {folder} as a reference. Set --dir.")
    finished = False
    if stop is not None:
        with (
            logging_to(ScreenHandler(), "[%(asctime)s] %(message)s"),
            open_study(plan, folder) as study,
        ):
            log.info(
                "%d trials, %d at a time, in %s", plan.sweep.trials, plan.sweep.parallel, folder
            )
            if not (finished := Sweep(plan, study, folder, stop).run()):
                log.info("Stopped. The same command goes on.")
    report = SweepReport(plan, folder, read_trials(plan, folder))
    print(json.dumps(report.as_data()) if args.json else report.as_text(), flush=True)
    if finished and not report.best:
        raise RunError(f"Every trial failed. Each one's output.log is under {folder}.")
    return finished
