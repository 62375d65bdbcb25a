"""Our models against values that hihack's own classes computed."""

import zlib

import numpy as np
import pytest
import torch

from elasticrl.nethack.models.hihack import infer_flags
from tests.nethack.play import build, in_chunks
from tests.shared_data import reference


def uniform(name, low, high, shape):
    seed = zlib.crc32(f"reference-1:{name}".encode())
    return np.random.RandomState(seed).uniform(low, high, shape)


def weight(name, shape):
    values = uniform(name, -1, 1, shape)
    if len(shape) > 1:
        values *= np.sqrt(3 / (80 if name.endswith("msg_fwd.0.weight") else np.prod(shape[1:])))
    else:
        values = 0.1 * values + name.endswith(("norm1.weight", "norm2.weight"))
    return torch.from_numpy(values).float()


def integers(name, low, high, *shape):
    return low + torch.from_numpy(uniform(name, 0, 1, (3, 2, *shape)) * (high - low)).long()


def assert_matches(outputs, expected):
    for key, values in expected.items():
        if key.startswith("head"):
            actual = outputs["strategy_policy_logits"][:, :, int(key[4]), :8]
        else:
            actual = outputs[key][..., :8] if key == "policy_logits" else outputs[key]
        torch.testing.assert_close(actual, torch.tensor(values), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        "CDGPT5",
        "CDGPT5_xxl_decoder",
        "HierarchicalLSTM",
        "FlatTransformer",
        pytest.param("TransformerLSTM", marks=pytest.mark.slow),
        pytest.param("HierarchicalTransformerLSTM", marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_names_shapes_and_outputs_are_hihacks(name):
    case = next(case for case in reference("models")["models"] if case["name"] == name)
    inputs = {
        "tty_chars": integers("tty_chars", 32, 127, 24, 80).byte(),
        "screen_image": integers("screen_image", 0, 256, 3, 108, 108).byte(),
        "prev_action": integers("prev_action", 0, 121),
        "done": torch.tensor([[False, False], [True, False], [False, False]]),
    }
    weights = {key: weight(key, shape) for key, shape in case["state_dict"] if key[-3:] != ".pe"}
    inferred = infer_flags(weights, {"model": "stale", "crop_dim": 0})
    assert inferred.pop("model") == case["model"]
    assert inferred.pop("legacy_reverse_video")
    assert inferred.items() <= case["flags"].items()

    for mode, expected in case["outputs"].items():
        window = {"inference_unroll_length": 3 if mode == "causal" else 1}
        model = build(case["model"], **case["flags"] | window)
        own = {key: value for key, value in model.state_dict().items() if key != "screen.atlas"}
        assert [[key, list(value.shape)] for key, value in own.items()] == case["state_dict"]
        assert sum(map(torch.numel, model.parameters())) == case["num_parameters"]
        model.load_state_dict(own | weights)
        if mode == "causal":
            inputs["done"][:] = False
        state = model.initial_state(2)
        assert_matches(in_chunks(model.for_acting(), inputs, state, 1)[0], expected)
        for model.plain in (False, True):
            assert_matches(model(inputs, state)[0], expected)


@pytest.mark.parametrize(("decoder", "count"), [(False, 11_282_490), (True, 13_381_690)])
def test_the_large_lstm_has_hihacks_size(decoder, count):
    model = build(cdgpt5_xxl_policy=True, cdgpt5_xxl_decoder=decoder)
    assert sum(map(torch.numel, model.parameters())) == count
    assert infer_flags(model.state_dict(), {})["cdgpt5_xxl_policy"]
