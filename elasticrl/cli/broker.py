"""Introduce peers to one another. The broker holds no training state, and may be restarted."""

import argparse
import time

from elasticrl.signals import StopRequest, ignore_leave_signals

DEFAULT_ADDRESS = "127.0.0.1:4431"
EXAMPLES = """examples:
  elasticrl broker                 for peers on this machine
  elasticrl broker 0.0.0.0:4431    for peers on a trusted network
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EXAMPLES
    parser.add_argument(
        "address",
        nargs="?",
        default=DEFAULT_ADDRESS,
        metavar="HOST:PORT",
        help="where to listen (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    stop = StopRequest()
    from elasticrl.cluster import Broker
    from elasticrl.reporting.config import ReportingConfig
    from elasticrl.reporting.text_log import ScreenHandler, logging_to

    broker = Broker()
    with logging_to(ScreenHandler(), ReportingConfig.log_fmt):
        try:
            broker.listen(args.address)
            print(f"Broker listening on {broker.address}. Start each peer with:")
            print(f"  python -m elasticrl.experiment connect={broker.address}", flush=True)
            while not stop:
                broker.update()
                time.sleep(0.1)
        finally:
            ignore_leave_signals()
            broker.close()
    return 0
