"""vtrace.cu without a GPU: compiled by NVRTC, and run on the CPU under AddressSanitizer."""

import io
import re

import pytest
import torch

from elasticrl.kernels import cuda
from elasticrl.kernels.choice import check_against_twin
from tests.kernels import contract


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_it_compiles_without_spilling_registers(architecture):
    pytest.importorskip("cuda.core")
    report = io.StringIO()
    assert cuda.compile_source(architecture, report).code.startswith(b"\x7fELF")
    spills = re.findall(
        r"properties for (\w+)\n.* (\d+) bytes spill stores, (\d+) bytes spill loads",
        report.getvalue(),
    )
    assert sorted(spills) == [(name, "0", "0") for name in sorted(cuda.ENTRY_POINTS)]
    assert "warning" not in report.getvalue()


class TestOnTheCpu(contract.KernelContract):
    @pytest.fixture(autouse=True)
    def choose(self, emulated):
        self.kernel = emulated

    def test_one_launch_each_way(self):
        self.kernel.launches.clear()
        self.check(contract.random_batch(2, 3, 4))
        assert self.kernel.launches == ["vtrace_forward", "vtrace_backward"]

    def test_it_passes_the_check_at_first_use(self):
        self.kernel.launches.clear()
        check_against_twin(self.kernel, torch.device("cpu"))
        assert set(self.kernel.launches) == set(cuda.ENTRY_POINTS)

    @pytest.mark.parametrize(("row", "action"), [(0, -1), (-1, 5), (0, 2**32)])
    def test_an_action_out_of_range_trips_the_assertion_and_is_not_read(self, row, action):
        batch = contract.random_batch(2, 3, 5)
        batch.actions[row, row] = action
        with pytest.raises(RuntimeError, match=r"action_is_in_range\n$"):
            contract.run(self.kernel, batch, contract.DISTINCT)

    def test_the_sanitizer_sees_an_overrun(self):
        batch = contract.random_batch(2, 3, 5)
        with pytest.raises(RuntimeError, match="heap-buffer-overflow"):
            self.kernel.targets(batch.values, (*batch.steps[:3], torch.zeros(2)), contract.DISTINCT)
