"""What `policy_logits` mean for each kind of action space."""

from typing import Any, Protocol

import torch
from gymnasium import spaces
from torch import Tensor

from elasticrl import vtrace
from elasticrl.errors import UserError


class Distribution(Protocol):
    """Logits are `[..., num_logits]`, and actions `[..., *action_space.shape]`."""

    num_logits: int

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor: ...

    def mode(self, logits: Tensor) -> Tensor: ...

    def kl(self, logits: Tensor, other_logits: Tensor) -> Tensor:
        """KL(logits || other_logits), `[...]`."""

    def vtrace(
        self, behavior: Tensor, target: Tensor, actions: Tensor, *returns: Tensor, **options: Any
    ) -> vtrace.FusedReturns:
        """`vtrace.fused` for this distribution."""


class Categorical:
    """One choice among n."""

    def __init__(self, n: int) -> None:
        self.num_logits = n

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        # Inverting the cumulative distribution takes one random number a row and, unlike
        # multinomial, neither reads back from a GPU nor raises on NaN.
        cumulative = logits.softmax(-1, dtype=torch.float32).cumsum(-1)
        total = cumulative[..., -1:]
        draw = torch.rand(total.shape, generator=generator, device=logits.device)
        return (cumulative < (1 - draw) * total).sum(-1)

    def mode(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def kl(self, logits: Tensor, other_logits: Tensor) -> Tensor:
        log_p, log_q = logits.float().log_softmax(-1), other_logits.float().log_softmax(-1)
        return (log_p.exp() * (log_p - log_q).masked_fill(log_p.isneginf(), 0)).sum(-1)

    def vtrace(
        self, behavior: Tensor, target: Tensor, actions: Tensor, *returns: Tensor, **options: Any
    ) -> vtrace.FusedReturns:
        return vtrace.fused(behavior, target, actions, *returns, **options)


def distribution_for(actions: spaces.Space) -> Distribution:
    if isinstance(actions, spaces.Discrete):
        return Categorical(int(actions.n))
    raise UserError(f"The action space {actions} is not supported: use a Discrete one.")
