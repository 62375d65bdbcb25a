import dataclasses
import math
import re

import numpy as np
import pytest
import torch

from elasticrl.cluster.net.codec import decode, encode, pack, unpack
from tests.cluster.rig import ROOT


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(1.5),
        torch.zeros(0, 3),
        torch.arange(6).view(2, 3).t(),
        torch.arange(6.0).view(1, 6)[:, 2],
        torch.tensor([True, False, True]),
        torch.ones(3, dtype=torch.bfloat16),
        torch.ones(2, requires_grad=True),
    ],
    ids=str,
)
def test_tensors(tensor):
    _, copy = decode(encode([torch.ones(1, dtype=torch.uint8), tensor], {}), {})
    assert copy.dtype == tensor.dtype and torch.equal(copy, tensor)


def test_plain_data_keeps_its_types():
    value = {0: (0.9, 0.1), (1, "a"): [None, True, b"x", -math.inf, "tensor"], "": {}}
    value |= {"huge": [2**64, -(2**63) - 1], "random": np.random.default_rng(0).bit_generator.state}
    assert decode(encode(value, {}), {}) == value
    assert decode(encode(np.arange(3)[::-1], {}), {}).tolist() == [2, 1, 0]
    assert unpack(pack({"x": [np.float64(0.1), np.int64(2)]})) == {"x": [0.1, 2]}


def test_only_known_dataclasses_are_built():
    @dataclasses.dataclass(frozen=True)
    class Local:
        value: int

    classes = {}
    frame = encode(Local(3), classes)
    assert decode(frame, classes) == Local(3)
    with pytest.raises(TypeError, match="not a dataclass that this program has imported"):
        decode(frame, {})
    with pytest.raises(TypeError, match="nothing is pickled"):
        encode({"function": print}, {})


def test_the_package_never_unpickles_and_one_module_imports_the_engine():
    sources = {p.name: p.read_text() for p in (ROOT / "elasticrl/cluster").rglob("*.py")}
    assert [n for n, s in sources.items() if "import torch.distributed" in s] == ["transport.py"]
    assert not [n for n, s in sources.items() if re.search(r"pickle\b|torch\.load|_object\(", s)]
