"""Takes a trained model's encoders and LSTM into another model, and freezes them."""

import logging

from torch import nn

from elasticrl.errors import UserError
from elasticrl.run.folder import read_weights

log = logging.getLogger(__name__)

#: The first set of encoders and the LSTM, with the atlas that they were trained on.
LSTM_MODULES = ("topline_encoder", "bottomline_encoder", "screen_encoder", "core", "screen")


def load_lstm(model: nn.Module, path: str) -> None:
    """Every tensor of those modules must be there and fit, or nothing is loaded."""
    weights, _ = read_weights(path)
    own = model.state_dict()
    modules = [name for name in LSTM_MODULES if hasattr(model, name)]
    wanted = [name for name in own if name.partition(".")[0] in modules]
    if "core.weight_ih_l0" not in wanted:
        raise UserError("pt_lstm_hs needs a NetHack model with one LSTM: set pt_lstm_hs=false.")
    for name in wanted:
        if name not in weights and not name.startswith("screen."):  # hihack saves no atlas
            raise UserError(f"pt_lstm_hs_path={path} has no '{name}'. Use an LSTM's checkpoint.")
        if name in weights and weights[name].shape != own[name].shape:
            raise UserError(
                f"pt_lstm_hs_path={path} does not fit: '{name}' is {list(weights[name].shape)} "
                f"there and {list(own[name].shape)} here. Use a checkpoint of the same sizes."
            )
    taken = {name: weights[name] for name in wanted if name in weights}
    if "screen.atlas" not in taken:
        log.warning(
            "%s holds no glyph atlas, and its encoders depend on one. For hihack's weights, set "
            "atlas_path and legacy_reverse_video=true.",
            path,
        )
    model.load_state_dict(taken, strict=False)
    log.info("Took %d tensors from %s: %s", len(taken), path, ", ".join(taken))


def freeze_lstm(model: nn.Module) -> None:
    if not (hasattr(model, "topline_encoder") and isinstance(model.core, nn.LSTM)):
        raise UserError("lstm_hs_grad_on=false needs a NetHack model with one LSTM of its own.")
    modules = [name for name in LSTM_MODULES if hasattr(model, name)]
    for name in modules:
        getattr(model, name).requires_grad_(False)
    log.info("Frozen: %s", ", ".join(name for name in modules if name != "screen"))
