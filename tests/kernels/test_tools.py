import os
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"
pytestmark = pytest.mark.slow


def run(*command):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, *command], capture_output=True, text=True, env=env)


def test_the_benchmark_reports_each_contender():
    done = run(TOOLS / "bench_kernel.py", "--shape", "2", "3", "4", "--rounds", "1")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("of bandwidth") == 5


def test_the_gpu_check_loads_without_other_packages_and_fails_without_a_gpu():
    script = f"""
import runpy, sys
sys.modules.update(dict.fromkeys(["pytest", "hypothesis", "gymnasium", "hydra", "omegaconf"]))
runpy.run_path({str(TOOLS / "gpu_check.py")!r}, run_name="__main__")
"""
    done = run("-c", script)
    assert done.returncode == 1
    assert "sees no GPU" in done.stderr
