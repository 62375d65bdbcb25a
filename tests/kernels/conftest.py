import pytest

from elasticrl.kernels.choice import kernel_for
from tests.kernels.stand_in import EmulatedKernel


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    return EmulatedKernel(tmp_path_factory.mktemp("stand_in"))


@pytest.fixture
def fresh_choice():
    kernel_for.cache_clear()
    yield
    kernel_for.cache_clear()
