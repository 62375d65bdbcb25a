"""Which weights are those of hidden layers, the only ones that Muon is for."""

import re

from torch import Tensor, nn

#: A layer with fewer outputs is taken for a head.
FEWEST_OUTPUTS = 16
_HEAD = re.compile(r"(^|[._])(policy|baseline|values?|logits|heads?)$")


def hidden_weights(model: nn.Module) -> set[Tensor]:
    """No embedding's, and no head's. A linear layer is hidden if a later one can read it."""
    layers = [
        (name, module, weight)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention)
        for weight in module.parameters(recurse=False)
        if weight.ndim == 2
    ]
    towers = (each for each in model.modules() if isinstance(each, nn.Sequential) and len(each))
    ends = {tower[-1] for tower in towers}
    hidden: set[Tensor] = set()
    for place, (name, module, weight) in enumerate(layers):
        outputs, inputs = weight.shape
        widths = {each.shape[1] for _, _, each in layers[place + 1 :]}
        # After an activation, its outputs may be read side by side with others.
        is_joined = module not in ends and any(outputs < width != inputs for width in widths)
        is_read = (outputs in widths or is_joined) and outputs >= FEWEST_OUTPUTS
        if not isinstance(module, nn.Linear) or (is_read and not _HEAD.search(name)):
            hidden.add(weight)
    return hidden
