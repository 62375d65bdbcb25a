"""The CUDA source, built for the CPU."""

import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from elasticrl.kernels import cuda

HERE = Path(__file__).parent


def build(source, output, *flags):
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        pytest.skip("needs a C++ compiler")
    if subprocess.run(
        [compiler, "-fsyntax-only", "-xc++", "-"], input=b"_Float16 x;", capture_output=True
    ).returncode:
        pytest.skip("needs a C++ compiler with _Float16, such as GCC 12")
    macros = [f"-D{macro}" for macro in cuda.MACROS]
    common = ["-std=c++17", "-O1", f"-I{cuda.SOURCE.parent}", *macros]
    subprocess.run([compiler, *common, *flags, HERE / source, "-o", output], check=True)
    return output


class EmulatedKernel(cuda.GridKernel):
    """Runs each launch in a process of its own, under AddressSanitizer."""

    description = "vtrace.cu on the CPU"

    def __init__(self, folder):
        # Older sanitizers can collide with a position-independent program's random address.
        flags = ["-g1", "-no-pie", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        self._program = build("launch.cpp", folder / "launch", *flags)
        self.launches = []

    def _launch(self, name, blocks, tensors, scalars):
        self.launches.append(name)
        assert all(tensor.is_contiguous() for tensor in tensors)
        buffers = [tensor.detach().view(-1).view(torch.uint8).numpy() for tensor in tensors]
        request = [struct.pack("q", buffer.size) + buffer.tobytes() for buffer in buffers]
        request += [struct.pack("d" if isinstance(x, float) else "q", x) for x in scalars]
        kinds = "p" * len(tensors) + "".join("f" if isinstance(x, float) else "i" for x in scalars)
        done = subprocess.run(
            [self._program, name, str(blocks), kinds],
            input=b"".join(request),
            capture_output=True,
            env={"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
        )
        if done.returncode:
            raise RuntimeError(done.stderr.decode())
        reply = memoryview(done.stdout)
        for buffer in buffers:
            buffer[:], reply = reply[: buffer.size], reply[buffer.size :]
