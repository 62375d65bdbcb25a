"""Run one peer. Without connect=HOST:PORT it hosts a broker of its own."""

import argparse
import contextlib
import functools
import gc
from collections.abc import Iterator

from elasticrl.cli.lifetime import Train, run_to_exit
from elasticrl.cli.settings import add_config_arguments, config_from
from elasticrl.signals import StopRequest

EXAMPLES = """examples:
  python -m elasticrl.experiment --config-name cartpole
  python -m elasticrl.experiment connect=127.0.0.1:4431 env.name=score total_steps=1e9
  python -m elasticrl.experiment --config-name cartpole --help    the settings that it uses
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--cfg",
        "-c",
        nargs="?",
        const="job",
        metavar="job",
        help="print this run's settings as YAML, and do not train",
    )
    parser.add_argument(
        "--multirun", "-m", action="store_true", help="run each combination of key=a,b with Hydra"
    )


def train(args: argparse.Namespace, stop: StopRequest) -> bool:
    with _lasting_objects():
        config = config_from(args)
        from elasticrl.training.launch import run_peer

    return run_peer(config, stop)


@contextlib.contextmanager
def _lasting_objects() -> Iterator[None]:
    """Keeps the garbage collector off all that torch's import makes, both now and later."""
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # a second time would keep an earlier run's garbage
            gc.freeze()
        gc.enable()


def print_settings(args: argparse.Namespace) -> int:
    """For `--help` on a command line that describes a run."""
    from elasticrl.config.describing import as_help

    print(f"\n{as_help(config_from(args))}")
    return 0


def run(args: argparse.Namespace, train: Train = train) -> int:
    if args.cfg:
        from elasticrl.config.describing import as_yaml

        if "=" in args.cfg:
            args.overrides.insert(0, args.cfg)
        print(as_yaml(config_from(args)), end="")
        return 0
    if args.multirun:
        from elasticrl.cli.multirun import run_all

        return run_all(args, train)
    return run_to_exit(functools.partial(train, args))
