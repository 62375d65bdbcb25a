import ctypes
import mmap
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from elasticrl.kernels import cpu, twin
from tests.kernels import contract

KERNELS = cpu.available()


def before_a_guard_page(tensor):
    """A copy whose last byte is followed by memory that may not be touched."""
    usable = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(memory.data_ptr() + usable)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    copy = memory[usable - tensor.nbytes : usable].view(tensor.dtype)
    return copy.view(tensor.shape).copy_(tensor.detach())


def guarded(method):
    def call(self, tensors, *rest):
        assert all(tensor.is_contiguous() for tensor in tensors)
        copies = [before_a_guard_page(tensor) for tensor in tensors]
        method(self, copies, *rest)
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.detach().copy_(copy)

    return call


class GuardedKernel(cpu.CpuKernel):
    """Crashes on an overrun, which a sanitizer would miss in a masked vector instruction."""

    _forward = guarded(cpu.CpuKernel._forward)
    _backward = guarded(cpu.CpuKernel._backward)
    _targets = guarded(cpu.CpuKernel._targets)


class TestEachInstructionSet(contract.KernelContract):
    @pytest.fixture(autouse=True, params=["AVX-512", "AVX2", "portable"])
    def choose(self, request):
        if request.param not in KERNELS:
            pytest.skip(f"this CPU lacks {request.param}")
        self.kernel = GuardedKernel(request.param, KERNELS[request.param]._variant)

    @pytest.mark.parametrize("action", [-1, 5, 2**32, -(2**63)])
    def test_an_action_out_of_range_is_refused(self, action):
        batch = contract.random_batch(3, 7, 5)
        batch.actions[-1, -1] = action
        with pytest.raises(IndexError, match=f"between 0 and 4 .*{action}"):
            contract.run(self.kernel, batch, contract.DISTINCT)

    def test_backward_stays_in_bounds_whatever_the_actions(self):
        batch = contract.random_batch(3, 7, 5)
        summary = self.kernel.forward(*batch.inputs[:3], batch.steps, contract.DISTINCT)[-1]
        gradient = self.kernel.backward(batch.target, batch.actions + 5, summary, *batch.grads)
        assert gradient.isfinite().all()

    def test_exp_is_accurate_over_its_whole_range(self):
        log_rhos = torch.linspace(-80, 80, 100_001)[None]
        zeros = torch.zeros_like(log_rhos)
        rhos, _ = self.kernel.targets(
            log_rhos, (zeros, zeros + 1, zeros, zeros[0]), contract.UNCLIPPED
        )
        error = (rhos / log_rhos.double().exp() - 1).abs()
        assert (error <= 3e-7 + 8e-8 * log_rhos.abs()).all()


thresholds = st.floats(0, 2)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(1, 12), st.integers(1, 40), st.integers(1, 140)),
    clipping=st.builds(twin.Clipping, thresholds, thresholds, st.floats(0, 1), st.floats(0, 1)),
    scale=st.sampled_from([0, 1e-3, 1, 4]),
    masked=st.sampled_from([0, 0.5, 1]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    seed=st.integers(0, 2**31),
)
def test_kernels_agree_with_the_twin(shape, clipping, scale, masked, dtype, seed):
    batch = contract.random_batch(*shape, seed)
    batch.behavior, batch.target = scale * batch.behavior, (scale * batch.target).to(dtype)
    contract.mask_untaken(batch, masked, seed)
    expected = contract.oracle(batch, clipping)
    for kernel in KERNELS.values():
        contract.assert_agree(contract.run(kernel, batch, clipping), expected, 1e-4)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_every_instruction_set_of_this_cpu_is_offered_fastest_first():
    flags = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text()))
    needs = {"AVX-512": {"avx512f"}, "AVX2": {"avx2", "fma"}, "portable": set()}
    assert list(KERNELS) == [name for name, needed in needs.items() if needed <= flags]
