"""List a broker's groups and their peers."""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from elasticrl.errors import UserError

EXAMPLES = """examples:
  elasticrl status 127.0.0.1:4431
  elasticrl status node7:4431 --watch
  elasticrl status node7:4431 --json | jq '.groups'
"""
SECONDS_BETWEEN_LOOKS = 1.0
TIMEOUT_SECONDS = 3.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "address", metavar="HOST:PORT", help="the broker, or @FILE with its address"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object for each look")
    parser.add_argument("--watch", action="store_true", help="look every second, until Ctrl-C")


def run(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.text import Text

    from elasticrl.reporting.roster import roster
    from elasticrl.reporting.text import printable

    console = Console()
    with contextlib.suppress(*[KeyboardInterrupt] * args.watch):
        for directory in _looks(args.address, args.watch):
            if args.json:
                print(json.dumps(directory, default=repr), flush=True)
                continue
            error = directory.get("error")
            text = Text(printable(error)) if error else roster(directory["broker"], directory)
            with console:  # one write, so that the screen does not flicker
                if args.watch:
                    console.clear() if sys.stdout.isatty() else console.line()
                console.print(text, soft_wrap=True)
    return 0


def _looks(address: str, go_on: bool) -> Iterator[dict[str, Any]]:
    """A broker that answered once may be restarting, so a watch outlasts its silence."""
    yield _look(address)
    while go_on:
        time.sleep(SECONDS_BETWEEN_LOOKS)
        try:
            yield _look(address)
        except UserError as error:
            yield {"error": str(error)}


def _look(address: str) -> dict[str, Any]:
    from elasticrl import cluster
    from elasticrl.cluster.address import resolve_address

    address = resolve_address(address)  # each time, since the broker may move
    return {"broker": address, **cluster.read_directory(address, TIMEOUT_SECONDS)}
