"""Use CudaKernel on CPU tensors. Run with driver.cpp's libcuda.so.1 on the library path."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from elasticrl.kernels.choice import check_against_twin
from elasticrl.kernels.cuda import CudaKernel
from tests.kernels import contract


def main():
    stream = SimpleNamespace(cuda_stream=0)
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.get_device_capability = lambda index: (8, 0)
    torch.cuda.current_stream = lambda index: stream

    first, second = CudaKernel(0), CudaKernel(1)
    check_against_twin(first, torch.device("cpu"))

    stream.cuda_stream = 0x7F00_0000_1000
    batch = contract.random_batch(2, 3, 4)
    with ThreadPoolExecutor() as pool:  # Like autograd's, this thread has no context.
        results = pool.submit(contract.run, second, batch, contract.UNCLIPPED).result()
    contract.assert_agree(results, contract.oracle(batch, contract.UNCLIPPED))


if __name__ == "__main__":
    main()
