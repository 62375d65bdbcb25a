"""The tests that need a GPU, in unittest so that tools/gpu_check.py can run them without pytest."""

import subprocess
import sys
import unittest
from pathlib import Path

import torch

from elasticrl import vtrace
from elasticrl.kernels import cuda, twin
from elasticrl.kernels.choice import kernel_for
from tests.kernels import contract, operators

BAD_ACTION = """
import torch
from elasticrl import vtrace
logits, x = torch.zeros(2, 3, 4, device="cuda"), torch.zeros(2, 3, device="cuda")
vtrace.fused(logits, logits, x.long() + 4, x, x, x, x[0])
torch.cuda.synchronize()
"""


def on(device, seed=0):
    """A batch on the device, and what `differentiate` should make of it."""
    batch = contract.random_batch(32, 128, 121, seed)
    return batch.map(lambda x: x.to(device)), contract.oracle(batch, twin.Clipping())


def differentiate(batch):
    target = batch.target.detach().requires_grad_()
    out = vtrace.fused(batch.behavior, target, batch.actions, *batch.steps)
    return *(x.detach() for x in out), *torch.autograd.grad(out[4:], target, batch.grads)


@unittest.skipUnless(torch.cuda.is_available(), "needs an NVIDIA GPU")
class TestOnAGpu(contract.KernelContract, unittest.TestCase):
    device = "cuda:0"

    def setUp(self):
        # Built directly, so that a failure shows its traceback and not a fallback to the twin.
        self.kernel = cuda.CudaKernel(0)

    def test_the_kernel_serves_by_default(self):
        assert vtrace.implementation("cuda").startswith("fused CUDA kernel")

    def test_a_large_batch(self):
        self.check(contract.random_batch(80, 1027, 121))

    def test_it_follows_the_current_stream_without_synchronising(self):
        (batch, _), (later, expected) = on(self.device), on(self.device, seed=1)
        differentiate(batch)
        torch.cuda.synchronize()
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            differentiate(batch)  # Fills this stream's pool, so that no allocation waits below.
            torch.cuda._sleep(2_000_000_000)
            for name, tensor in vars(batch).items():
                tensor.copy_(getattr(later, name))
            results = differentiate(batch)
            assert not stream.query()
        stream.synchronize()
        contract.assert_agree(results, expected)

    def test_a_cuda_graph_captures_it(self):
        (batch, _), (later, expected) = on(self.device), on(self.device, seed=1)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = contract.run(self.kernel, batch, twin.Clipping())
        for name, tensor in vars(batch).items():
            tensor.copy_(getattr(later, name))
        graph.replay()
        contract.assert_agree(results, expected)

    @unittest.skipUnless(torch.cuda.device_count() > 1, "needs two GPUs")
    def test_it_runs_on_the_inputs_device_and_leaves_the_current_one(self):
        batch, expected = on("cuda:1")
        assert kernel_for(batch.target.device) is not None
        contract.assert_agree(differentiate(batch), expected)
        assert torch.cuda.current_device() == 0

    def test_an_action_out_of_range_is_an_error(self):
        root = Path(__file__).parents[2]
        done = subprocess.run(
            [sys.executable, "-c", BAD_ACTION], cwd=root, capture_output=True, text=True
        )
        assert done.returncode != 0
        assert "action_is_in_range" in done.stdout + done.stderr

    def test_opcheck(self):
        for dtype in (torch.float32, torch.bfloat16):
            operators.opcheck_all(self.device, dtype)

    def test_it_compiles_into_one_graph(self):
        operators.assert_compiled_matches_eager(self.device, "inductor")
