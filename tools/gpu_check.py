"""Run the V-trace kernel's GPU tests, then its benchmark: python tools/gpu_check.py

Works from a plain checkout with torch and cuda-core. Nothing has to be built or installed.
"""

import os
import subprocess
import sys
import unittest
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]


def main() -> int | str:
    sys.path.insert(0, str(ROOT))
    from tests.kernels import test_gpu

    if not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no GPU. This needs one, and a CUDA build of torch."
    gpu = torch.cuda.get_device_name(0)
    print(f"{gpu}, torch {torch.__version__}, CUDA {torch.version.cuda}", flush=True)

    tests = unittest.defaultTestLoader.loadTestsFromModule(test_gpu)
    if not unittest.TextTestRunner(verbosity=2).run(tests).wasSuccessful():
        return 1
    benchmark = [sys.executable, str(ROOT / "tools" / "bench_kernel.py"), "--device", "cuda"]
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.call(benchmark, env={**os.environ, "PYTHONPATH": search_path})


if __name__ == "__main__":
    sys.exit(main())
