"""Which weights are those of hidden layers, the only ones that Muon is for."""

import re

from torch import Tensor, nn

#: A layer with fewer outputs is taken for a head.
FEWEST_OUTPUTS = 16
_HEAD = re.compile(r"(^|[._])(policy|baseline|values?|logits|heads?)(\.\d+)?$")


def hidden_weights(model: nn.Module) -> set[Tensor]:
    """No embedding's, and no head's. A linear layer is hidden if a later one can read it."""
    layers = [
        (name, module, weight)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention)
        for weight in module.parameters(recurse=False)
        if weight.ndim == 2
    ]
    hidden: set[Tensor] = set()
    for place, (name, module, weight) in enumerate(layers):
        outputs, inputs = weight.shape
        later = [(other, each.shape[1]) for other, _, each in layers[place + 1 :]]
        if _HEAD.search(name):  # a tower of that name has hidden layers too
            later = [pair for pair in later if pair[0].startswith(f"{name.rpartition('.')[0]}.")]
            later *= name[-1].isdigit()
        # Its outputs may be read side by side with others.
        is_read = any(width == outputs or outputs < width != inputs for _, width in later)
        if not isinstance(module, nn.Linear) or (is_read and outputs >= FEWEST_OUTPUTS):
            hidden.add(weight)
    return hidden
