"""`python -m elasticrl.experiment`."""

import sys

from elasticrl.cli import run_command

if __name__ == "__main__":
    sys.exit(run_command("peer", "python -m elasticrl.experiment", sys.argv[1:]))
