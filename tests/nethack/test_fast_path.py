"""The fast path computes what the plain twin does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from elasticrl.models.fast import dense, native
from elasticrl.models.fast.paths import FastPath
from tests.nethack.play import MODELS, build, frames, in_chunks


def outputs_and_gradients(model, inputs):
    outputs, state = model(inputs, model.initial_state(inputs["done"].shape[1]))
    generator = torch.Generator().manual_seed(0)
    results = [*outputs.values(), *(part for part in state if part.requires_grad)]
    sum((x * torch.randn(x.shape, generator=generator)).sum() for x in results).backward()
    trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return outputs | trained


def assert_all_near(actual, expected):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert (actual[key] - value).abs().max() <= 1e-4 * value.abs().max(), key


def assert_twins_agree(inputs, name="CDGPT5", **settings):
    fast, plain = build(name, **settings), build(name, plain_model=True, **settings)
    actual, expected = outputs_and_gradients(fast, inputs), outputs_and_gradients(plain, inputs)
    assert_all_near(actual, expected)
    acted, _ = in_chunks(fast.for_acting(), inputs, fast.initial_state(inputs["done"].shape[1]), 1)
    assert_close(acted, {key: expected[key] for key in acted}, atol=2e-5, rtol=0)


def noise(steps=3, lanes=2):
    generator = torch.Generator().manual_seed(1)

    def draw(high, *shape):
        return torch.randint(high, (steps, lanes, *shape), generator=generator)

    return {
        "tty_chars": draw(256, 24, 80).byte(),
        "tty_colors": draw(32, 24, 80).char(),
        "tty_cursor": torch.stack([draw(24), draw(80)], -1).short(),
        "prev_action": draw(121),
        "done": draw(2).bool(),
    }


def test_the_fast_path_is_the_default(monkeypatch):
    paths = []
    monkeypatch.setattr(MODELS["CDGPT5"], "run", lambda *args: paths.append(args[-1]))
    for model in (build(), build(plain_model=True)):
        model(frames(), ())
        model.for_acting()(frames(), ())
    assert [isinstance(path, FastPath) for path in paths] == [True, True, False, False]


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_agree_on_real_play(name):
    assert_twins_agree(frames(), name)


@pytest.mark.parametrize(
    "settings",
    [
        {"cdgpt5_xxl_decoder": False},
        {"crop_dim": 0},
        {"crop_dim": 17, "legacy_reverse_video": True},
        {"crop_dim": 23, "use_prev_action": False},
        {"crop_dim": 13, "pixel_size": 8},
    ],
)
def test_outputs_and_gradients_agree_when_nothing_repeats(settings):
    assert_twins_agree(noise(), **settings)


def test_outputs_and_gradients_agree_with_every_product_in_onednn(monkeypatch):
    monkeypatch.setattr(dense, "SMALL_PRODUCT", 0)
    monkeypatch.setattr(dense, "SMALL_WEIGHT", 0)
    assert_twins_agree(frames())


def test_acting_and_learning_run_side_by_side():
    model, inputs = build(cdgpt5_xxl_decoder=False), frames(33, 8)
    expected = outputs_and_gradients(build(cdgpt5_xxl_decoder=False, plain_model=True), inputs)
    with ThreadPoolExecutor(1) as learner, torch.inference_mode():
        learned = learner.submit(outputs_and_gradients, model, inputs)
        acted, _ = in_chunks(model.for_acting(), inputs, model.initial_state(8), 1)
    assert_all_near(learned.result(), expected)
    assert_all_near(acted, {key: expected[key] for key in acted})


def test_acting_agrees_after_it_forgets_what_it_has_seen(monkeypatch):
    monkeypatch.setattr("elasticrl.models.fast.paths.REMEMBERED_FRAMES", 7)
    assert_twins_agree(frames())


@pytest.mark.parametrize("cause", ["float64", "autocast", "no oneDNN", "not compiled"])
@pytest.mark.parametrize("name", ["CDGPT5", "HierarchicalTransformerLSTM"])
def test_plain_torch_takes_over_where_the_fast_path_cannot_run(name, cause, monkeypatch):
    model, inputs = build(name), noise()
    expected = model(inputs, model.initial_state(2))[0]["policy_logits"]
    monkeypatch.setattr(FastPath, "once", None)
    if cause == "float64":
        model.double()
    if cause == "no oneDNN":
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    if cause == "not compiled":
        monkeypatch.setattr(native, "loops", lambda: None)
    with torch.autocast("cpu", enabled=cause == "autocast"):
        learned, _ = model(inputs, model.initial_state(2))
        acted, _ = in_chunks(model.for_acting(), inputs, model.initial_state(2), 1)
    for outputs in (learned, acted):
        tolerance = 0.05 if cause == "autocast" else 1e-5
        assert_close(outputs["policy_logits"].float(), expected, atol=tolerance, rtol=0)


@pytest.mark.slow
def test_torch_compile_traces_the_plain_form():
    model, inputs = build(), noise()
    state = model.initial_state(2)
    assert_close(torch.compile(model, backend="aot_eager")(inputs, state), model(inputs, state))


def test_a_subclass_acts_with_its_own_forward():
    class Doubled(MODELS["CDGPT5"]):
        def forward(self, inputs, state):
            outputs, state = super().forward(inputs, state)
            return {key: 2 * value for key, value in outputs.items()}, state

    model = build()
    model.__class__ = Doubled
    state = model.initial_state(3)
    assert_close(model.for_acting()(frames(), state), model(frames(), state))
