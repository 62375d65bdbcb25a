import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from elasticrl import Batcher


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_stack_equals_torch_stack(dim):
    items = [
        {"a": torch.randn(2, 3), "b": (torch.arange(4) + i, [torch.ones(1)])} for i in range(7)
    ]
    batcher = Batcher(3, dim=dim)
    for item in items:
        batcher.stack(item)
    assert batcher.size() == 2
    for group in (items[:3], items[3:6]):
        batch = batcher.get()
        assert torch.equal(batch["a"], torch.stack([item["a"] for item in group], dim))
        assert torch.equal(batch["b"][0], torch.stack([item["b"][0] for item in group], dim))
    assert batcher.empty()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 7), st.lists(st.integers(0, 12), min_size=1, max_size=8))
def test_cat_splits_and_carries_over_without_losing_anything(size, lengths):
    whole = torch.arange(2 * sum(lengths)).view(2, sum(lengths))
    batcher = Batcher(size, dim=1)
    for part in whole.split(lengths, 1):
        batcher.cat({"x": part})
    assert batcher.size() == sum(lengths) // size
    for start in range(0, batcher.size() * size, size):
        assert torch.equal(batcher.get()["x"], whole[:, start : start + size])


def test_inputs_are_copied():
    batcher, item = Batcher(2), torch.zeros(3, requires_grad=True)
    batcher.stack(item)
    item.data += 1
    batcher.stack(item)
    batch = batcher.get()
    assert batch[:, 0].tolist() == [0, 1]
    assert not batch.requires_grad


def test_mistakes_are_named():
    batcher = Batcher(3)
    with pytest.raises(RuntimeError, match="No batch is finished"):
        batcher.get()
    batcher.stack({"x": torch.zeros(3)})
    with pytest.raises(RuntimeError, match=r"shape \(1,\)"):
        batcher.stack({"x": torch.zeros(1)})
    with pytest.raises(ValueError, match="keys"):
        batcher.stack({"y": torch.zeros(3)})
    with pytest.raises(RuntimeError, match="begun with stack"):
        batcher.cat({"x": torch.zeros(1, 3)})
