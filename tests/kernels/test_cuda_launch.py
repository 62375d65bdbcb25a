"""The launch code against the real cuda-core and NVRTC, with a stand-in for the driver."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kernels import stand_in


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is not None, reason="this torch may load the real driver")
def test_launches_reach_the_right_device_and_stream_with_the_right_arguments(tmp_path):
    pytest.importorskip("cuda.core")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    stand_in.build("driver.cpp", tmp_path / "libcuda.so.1", *flags)
    done = subprocess.run(
        [sys.executable, "-W", "error::DeprecationWarning", "-m", "tests.kernels.stand_in.drive"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        *["launch on device 0, stream 0"] * 9,
        *[f"launch on device 1, stream {0x7F00_0000_1000}"] * 2,
    ]
