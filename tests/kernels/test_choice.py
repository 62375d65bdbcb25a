import sys

import pytest
import torch

from elasticrl import vtrace
from elasticrl.kernels import choice, cpu, cuda
from tests.kernels import contract

pytestmark = pytest.mark.usefixtures("fresh_choice")
GPU = torch.device("cuda", 0)


def test_the_fastest_cpu_kernel_serves_by_default(caplog):
    assert vtrace.implementation("cpu") == f"fused CPU kernel ({next(iter(cpu.available()))})"
    assert vtrace.implementation("meta") == "plain torch"
    assert not caplog.records


def test_without_the_native_module_the_twin_serves_after_one_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "elasticrl._vtrace", None)
    batch = contract.random_batch(3, 4, 5)
    expected = contract.oracle(batch, contract.twin.Clipping())
    out = vtrace.fused(*batch.inputs)
    contract.assert_agree(out, expected[:6])
    contract.assert_agree(vtrace.from_importance_weights(out.log_rhos, *batch.steps), expected[:2])
    assert vtrace.implementation("cpu") == "plain torch"
    [record] = caplog.records
    assert "C++ compiler" in record.getMessage()


def test_without_cuda_core_one_warning_names_the_extra(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "cuda.core", None)
    assert choice.kernel_for(GPU) is None
    assert choice.kernel_for(GPU) is None
    [record] = caplog.records
    assert "'cuda' extra" in record.getMessage()


@pytest.mark.parametrize("flaw", [None, "_forward", "_backward", "_targets"])
def test_a_gpu_kernel_serves_only_if_it_agrees_with_the_twin(flaw, monkeypatch, caplog):
    kernel = cpu.available()["portable"]
    if flaw:
        correct = getattr(kernel, flaw)

        def slightly_wrong(tensors, *rest):
            correct(tensors, *rest)
            tensors[-1].view(-1)[-2] += 0.1

        monkeypatch.setattr(kernel, flaw, slightly_wrong)
    check = choice.check_against_twin
    monkeypatch.setattr(cuda, "CudaKernel", lambda index: kernel)
    monkeypatch.setattr(choice, "check_against_twin", lambda k, _: check(k, torch.device("cpu")))
    assert choice.kernel_for(GPU) is (None if flaw else kernel)
    assert caplog.text.count("disagrees with plain torch") == (1 if flaw else 0)


def test_the_check_draws_no_global_random_numbers_and_needs_no_autograd():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        choice.check_against_twin(cpu.available()["portable"], torch.device("cpu"))
    assert torch.equal(state, torch.get_rng_state())
