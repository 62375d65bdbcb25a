"""Check, from this node, the broker, the token, the way back, the storage, the GPU and the kernel.

Give it the settings that the peers will have. The status is 1 if something must be changed.
"""

import argparse

from elasticrl.cli.settings import add_config_arguments, config_from

EXAMPLES = """examples:
  elasticrl doctor connect=login1:4431 group=friday
  srun --gpus=1 elasticrl doctor connect=login1:4431 advertise_host=ib0 savedir=s3://bucket/run
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from elasticrl.commands.doctor import examine
    from elasticrl.reporting.text import printable

    status = 0
    for subject, is_well, text in examine(config_from(args, may_build=False)):
        verdict = {True: "ok", False: "FAILED", None: "skipped"}[is_well]
        print(f"{verdict:<9}{subject:<10}{printable(text)}", flush=True)
        status |= is_well is False
    return status
