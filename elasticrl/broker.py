"""`python -m elasticrl.broker`."""

import sys

from elasticrl.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("broker", "python -m elasticrl.broker", sys.argv[1:]))
