"""Start a new run from a checkpoint, with its settings, its optimizer and its counters.

The same command resumes the fork. So does any command that is given NEW_SAVEDIR/config.yaml.
"""

import argparse

from elasticrl.arguments import positive_int
from elasticrl.cli import train
from elasticrl.files import absolute

EXAMPLES = """examples:
  elasticrl fork latest runs/elasticrl/gentler adam_learning_rate=1e-4 total_steps=2e6
  elasticrl fork latest/checkpoint_v200.tar runs/elasticrl/again seed=2 --no-train
  elasticrl sbatch -n 8 --config-name runs/elasticrl/again/config.yaml
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a run's folder")
    add("savedir", metavar="NEW_SAVEDIR", help="the new run's folder, whose name is its group too")
    add("overrides", nargs="*", metavar="key=value", help="settings to change")
    add("--peers", "-n", type=positive_int, metavar="N", help="as for `elasticrl train`")
    add("--no-train", action="store_true", help="only make the folder")


def run(args: argparse.Namespace) -> int:
    from elasticrl.commands.forking import fork
    from elasticrl.reporting.config import ReportingConfig
    from elasticrl.reporting.sinks.text_log import ScreenHandler, logging_to

    with logging_to(ScreenHandler(), ReportingConfig.log_fmt):
        file = fork(absolute(args.checkpoint), absolute(args.savedir), args.overrides)
    if args.no_train:
        return 0
    chosen = {"config_name": file.name, "config_path": str(file.parent)}
    return train.run(argparse.Namespace(**vars(args), **chosen, cfg=None, multirun=False))
