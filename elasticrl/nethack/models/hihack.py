"""What a checkpoint's tensors say about its model, where hihack's saved settings may be stale."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from elasticrl.errors import UserError
from elasticrl.nethack.glyphs import COLUMNS, ROWS
from elasticrl.nethack.models.base import ENCODER_WIDTHS
from elasticrl.nethack.models.encoders import screen_map_side

Weights = Mapping[str, Tensor]


def infer_flags(state_dict: Weights, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the tensors themselves fix, to be laid over the checkpoint's `flags`.

    Empty if the weights are not those of one of NetHack's models.
    """
    if student := under("student.", state_dict):
        return infer_flags(student, flags)
    if (half := under("low_level_model.", state_dict)) and (low := infer_flags(half, flags)):
        return low | {"model": "CleavedHierarchicalPolicy", "low_level_model": low["model"]}
    core = state_dict.get("core.weight_ih_l0", state_dict.get("core.layers.0.linear1.weight"))
    if core is None or "screen_encoder.fc_head.0.weight" not in state_dict:
        return {}
    action_width = core.shape[1] - sum(ENCODER_WIDTHS)
    found = _architecture(state_dict) | _screen(state_dict, flags)
    if found["model"] != "HierarchicalLSTM" and action_width not in (0, 128):
        raise UserError(
            f"These weights take {core.shape[1]} features, as hackrl's ChaoticDwarvenGPT5 does. "
            "To load them as CDGPT5, pad core.weight_ih_l0 with zeros to 896 columns."
        )
    return found | {"use_prev_action": action_width > 0}


def under(prefix: str, weights: Weights) -> dict[str, Tensor]:
    """The state dict of the submodule whose names start with `prefix`."""
    return {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}


def _architecture(weights: Weights) -> dict[str, Any]:
    hierarchy = "Hierarchical" if under("policies.", weights) else ""
    for prefix, model in (
        ("core_trnsfrmr.layers.", f"{hierarchy}TransformerLSTM"),
        ("core.layers.", "FlatTransformer"),
    ):
        if layers := {name.partition(".")[0] for name in under(prefix, weights)}:
            return {"model": model, "num_transformer_layers": len(layers)}
    if hierarchy:
        return {"model": "HierarchicalLSTM"}
    return {
        "model": "CDGPT5",
        "cdgpt5_xxl_policy": len(weights["core.weight_ih_l0"]) == 4 * 1024,
        "cdgpt5_xxl_decoder": "policy.0.weight" in weights,
    }


def _screen(weights: Weights, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The saved crop if the screen encoder fits it, and otherwise a usual one that does."""
    area = weights["screen_encoder.fc_head.0.weight"].shape[1] // 128
    saved = flags.get("crop_dim", 18), flags.get("pixel_size", 6)
    for crop, size in (saved, (18, 6), (0, 6)):
        height, width = (screen_map_side((crop or cells) * size) for cells in (ROWS, COLUMNS))
        if height > 0 and height * width == area:
            # Weights without an atlas were trained by hihack, on its way of drawing reverse video.
            legacy = flags.get("legacy_reverse_video", "screen.atlas" not in weights)
            return {"crop_dim": crop, "pixel_size": size, "legacy_reverse_video": legacy}
    raise UserError(
        f"This checkpoint's screen encoder does not fit its crop_dim={saved[0]} and "
        f"pixel_size={saved[1]}. Correct them in its flags."
    )
