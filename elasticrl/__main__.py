"""`python -m elasticrl`, the same as `elasticrl`."""

import sys

from elasticrl.cli import main

if __name__ == "__main__":
    sys.exit(main())
