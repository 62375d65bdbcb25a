"""Test and measure elasticrl on this machine's GPU in under eight minutes, and write one report.

For a node without a network: --pack FOLDER where there is one, then --wheels FOLDER on the node.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent))

import wheels


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a rehearsal")
    add("--report", type=Path, default="gpu_report.md", metavar="FILE", help="(%(default)s)")
    add("--pack", type=Path, metavar="FOLDER", help="only gather the wheels that a node lacks")
    own = "{}.{}".format(*sys.version_info)
    add("--python-version", "--python", default=own, metavar="X.Y", help="the node's, for --pack")
    add("--wheels", type=Path, metavar="FOLDER", help="use these, and install nothing")
    args = parser.parse_args()
    if args.pack:
        print(wheels.pack(args.pack, args.python_version))
        return 0
    import torch

    if args.device == "cuda" and not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no GPU. To rehearse without one, add --device cpu."
    if args.wheels:
        with tempfile.TemporaryDirectory() as copy:
            wheels.unpack(args.wheels, Path(copy))
            options = ("--device", args.device, "--report", args.report)
            command = [sys.executable, Path(copy, "tools", "gpu_check.py"), *options]
            return subprocess.call(command, env=os.environ | {"PYTHONPATH": copy})

    sys.path.insert(0, str(wheels.ROOT))
    try:
        import gpu_stages
    except ModuleNotFoundError as error:
        return f"{error}. Install elasticrl and pytest, or give --wheels a folder from --pack."
    return gpu_stages.check(args.device, args.report)


if __name__ == "__main__":
    sys.exit(main())
