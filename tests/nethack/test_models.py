import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from elasticrl.errors import UserError
from elasticrl.nethack.models.hihack import infer_flags
from tests.nethack.play import MODELS, Settings, build, frames, in_chunks

CLEAVED, ATTENDING = "CleavedHierarchicalPolicy", "HierarchicalTransformerLSTM"
VARIANTS = [(name, {}) for name in MODELS] + [(CLEAVED, {"low_level_model": ATTENDING})]


def logits(model):
    return model(frames(), model.initial_state(3))[0]["policy_logits"]


def save(model, path, **flags):
    torch.save({"model": model.state_dict(), "flags": flags}, path)
    return str(path)


@pytest.mark.parametrize(("name", "settings"), VARIANTS)
@torch.no_grad()
def test_acting_and_learning_agree_and_nothing_crosses_an_episodes_end(name, settings):
    model, inputs = build(name, num_transformer_layers=2, **settings).train(), frames()
    state = model.initial_state(3)
    assert all(part.shape[1] == 3 for part in state)
    whole, _ = model(inputs, state)
    for policy, size in ((model.for_acting(), 1), (model, 3), (model, 5)):
        assert_close(in_chunks(policy, inputs, state, size)[0], whole, atol=2e-5, rtol=0)
    assert not any(part.any() for part in state)

    assert inputs["done"][5, 1]
    second_episode = {key: value[5:, 1:2] for key, value in inputs.items()}
    alone, _ = model(second_episode, model.initial_state(1))
    assert_close(alone, {key: value[5:, 1:2] for key, value in whole.items()}, atol=2e-5, rtol=0)


@pytest.mark.parametrize("share", [1.0, 0.25, 0.0])
def test_a_hierarchys_policy_is_the_mixture_over_strategies(share):
    model = build(CLEAVED, eps_greedy=share)
    outputs, _ = model(frames(), model.initial_state(3))
    strategy = outputs["strategy_logits"]
    chances = share * strategy.softmax(-1) + (1 - share) * torch.eye(13)[strategy.argmax(-1)]
    mixture = (chances[..., None] * outputs["strategy_policy_logits"].softmax(-1)).sum(-2)
    assert_close(outputs["policy_logits"], mixture.log())
    outputs["policy_logits"][..., 0].sum().backward()
    gradient = model.high_level_model.strategy_encoder.weight.grad
    assert gradient.isfinite().all() and gradient.any() == (share > 0)


def test_a_cleaved_model_starts_from_files_that_its_checkpoint_does_not_need(tmp_path):
    high, low = build("HierarchicalLSTM", seed=1), build("HierarchicalLSTM", seed=2)
    paths = {
        "path_to_pt_high_level_model": save(high, tmp_path / "high.tar"),
        "path_to_pt_low_level_model": save(low, tmp_path / "low.tar"),
    }
    model = build(CLEAVED, **paths)
    outputs, _ = model(frames(), model.initial_state(3))
    for half, key in (
        (high, "strategy_logits"),
        (high, "baseline"),
        (low, "strategy_policy_logits"),
    ):
        assert_close(outputs[key], half(frames(), half.initial_state(3))[0][key])
    assert infer_flags(model.state_dict(), {})["model"] == CLEAVED

    for file in tmp_path.iterdir():
        file.unlink()
    rebuilt = build(CLEAVED, seed=3, **paths)
    with pytest.raises(UserError, match=r"path_to_pt_high_level_model .* does not exist"):
        logits(rebuilt)
    rebuilt.load_state_dict(model.state_dict())
    assert_close(logits(rebuilt), outputs["policy_logits"])


@pytest.mark.parametrize(("frozen", "trained"), [("high", "low"), ("low", "high")])
def test_a_frozen_half_gets_no_gradient_and_the_other_gives_the_baseline(frozen, trained):
    model = build(CLEAVED, **{f"disable_{frozen}_level_policy_gradients": True})
    outputs, _ = model(frames(), model.initial_state(3))
    (outputs["policy_logits"].sum() + outputs["baseline"].sum()).backward()
    names = [name for name, p in model.named_parameters() if p.grad is not None]
    assert names == [name for name, p in model.named_parameters() if p.requires_grad]
    assert all(name.startswith(trained) for name in names)
    assert f"{trained}_level_model.baseline.weight" in names


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("CDGPT5", {}, "holds CDGPT5, but low_level_model is HierarchicalLSTM"),
        ("HierarchicalLSTM", {"use_prev_action": False}, "Set use_prev_action=False"),
        ("HierarchicalLSTM", {"actions": 23}, "does not fit"),
    ],
)
def test_a_half_that_does_not_fit_is_explained(name, settings, message, tmp_path):
    path = save(build(name, **settings), tmp_path / "low.tar")
    with pytest.raises(UserError, match=message):
        build(CLEAVED, path_to_pt_low_level_model=path)


def test_inferred_flags_keep_a_saved_crop_that_fits_and_ignore_other_models():
    weights = build(crop_dim=13, pixel_size=8).state_dict()
    found = infer_flags(weights, {"crop_dim": 13, "pixel_size": 8})
    assert (found["crop_dim"], found["pixel_size"], found["legacy_reverse_video"]) == (13, 8, False)
    assert infer_flags(build(crop_dim=0).state_dict(), {"crop_dim": 18})["crop_dim"] == 0
    assert infer_flags(torch.nn.Linear(2, 2).state_dict(), {}) == {}
    with pytest.raises(UserError, match="ChaoticDwarvenGPT5"):
        infer_flags(weights | {"core.weight_ih_l0": torch.zeros(2048, 889)}, {})


def test_initialisation_reaches_the_layers_that_hihacks_does():
    model = build(initialisation="orthogonal", cdgpt5_xxl_decoder=False)

    def is_orthogonal(layer):
        return torch.allclose(
            layer.weight @ layer.weight.T, torch.eye(len(layer.weight)), atol=1e-4
        )

    assert is_orthogonal(model.policy) and is_orthogonal(model.topline_encoder.msg_fwd[0])
    assert not is_orthogonal(model.bottomline_encoder.fwd_net[0])
    assert not model.screen_encoder.conv_head[0].bias.any() and model.core.bias_ih_l0.any()


def test_a_window_of_one_draws_a_warning(caplog):
    build("FlatTransformer", inference_unroll_length=1)
    assert "switches attention off" in caplog.text


def test_what_a_model_cannot_be_built_for_is_explained():
    with pytest.raises(UserError, match="num_attention_heads=5 must divide"):
        build("FlatTransformer", num_attention_heads=5)
    with pytest.raises(UserError, match="use_prev_action=false"):
        build(actions=129)
    with pytest.raises(UserError, match="crop_dim=9"):
        build(crop_dim=9)
    with pytest.raises(UserError, match="model=auto"):
        MODELS["CDGPT5"](spaces.Dict(state=spaces.Discrete(2)), spaces.Discrete(2), Settings())
