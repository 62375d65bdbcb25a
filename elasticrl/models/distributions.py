"""What `policy_logits` mean for each kind of action space."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from elasticrl import vtrace
from elasticrl.errors import UserError

SMALLEST_FLOAT = torch.finfo(torch.float32).tiny
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution(ABC):
    """Logits are `[T, B, num_logits]`, actions `[T, B, *space.shape]`, and results `[T, B]`."""

    num_logits: int
    #: The number of options in each discrete choice that an action consists of.
    choices: Sequence[int] = ()

    @abstractmethod
    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor: ...

    @abstractmethod
    def mode(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def log_prob(self, logits: Tensor, actions: Tensor) -> Tensor: ...

    @abstractmethod
    def entropy(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def kl(self, logits: Tensor, other_logits: Tensor) -> Tensor:
        """KL(logits || other_logits)."""

    def masked(self, logits: Tensor, mask: Tensor) -> Tensor:
        """Logits under which no choice is made where `mask`, an entry for each logit, is 0."""
        return logits.masked_fill(mask.reshape(logits.shape) == 0, -math.inf)

    def vtrace(
        self, behavior: Tensor, target: Tensor, actions: Tensor, *returns: Tensor, **options: Any
    ) -> vtrace.FusedReturns:
        """`vtrace.fused` for this distribution."""
        log_probs = self.log_prob(behavior, actions), self.log_prob(target, actions)
        found = vtrace.from_log_probs(*log_probs, *returns, **options)
        return vtrace.FusedReturns(**found._asdict(), entropy=self.entropy(target))


class Categorical(Distribution):
    """One choice among n. A logit of -inf masks a choice."""

    def __init__(self, n: int) -> None:
        self.num_logits = n
        self.choices = [n]

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        # The Gumbel-max trick, which unlike multinomial neither reads back nor raises on NaN.
        uniform = torch.empty_like(logits, dtype=torch.float32)
        uniform.uniform_(SMALLEST_FLOAT, 1, generator=generator)
        return (logits - uniform.log_().neg_().log_()).argmax(-1)

    def mode(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def log_prob(self, logits: Tensor, actions: Tensor) -> Tensor:
        return logits.float().log_softmax(-1).gather(-1, actions[..., None]).squeeze(-1)

    def entropy(self, logits: Tensor) -> Tensor:
        log_p = logits.float().log_softmax(-1)
        return -(log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0)).sum(-1)

    def kl(self, logits: Tensor, other_logits: Tensor) -> Tensor:
        log_p, log_q = logits.float().log_softmax(-1), other_logits.float().log_softmax(-1)
        return (log_p.exp() * (log_p - log_q).masked_fill(log_p.isneginf(), 0)).sum(-1)

    def vtrace(
        self, behavior: Tensor, target: Tensor, actions: Tensor, *returns: Tensor, **options: Any
    ) -> vtrace.FusedReturns:
        return vtrace.fused(behavior, target, actions, *returns, **options)


class MultiCategorical(Distribution):
    """Several independent choices, with their logits end to end."""

    def __init__(self, sizes: Sequence[int], shape: tuple[int, ...]) -> None:
        self.num_logits = sum(sizes)
        self.choices = list(sizes)
        self._shape = shape
        self._choice = Categorical(max(sizes))

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        return self._actions(self._each(lambda part: self._choice.sample(part, generator), logits))

    def mode(self, logits: Tensor) -> Tensor:
        return self._actions(self._each(self._choice.mode, logits))

    def log_prob(self, logits: Tensor, actions: Tensor) -> Tensor:
        pairs = zip(logits.split(self.choices, -1), actions.flatten(2).unbind(-1), strict=True)
        return torch.stack([self._choice.log_prob(*pair) for pair in pairs]).sum(0)

    def entropy(self, logits: Tensor) -> Tensor:
        return self._each(self._choice.entropy, logits).sum(-1)

    def kl(self, logits: Tensor, other_logits: Tensor) -> Tensor:
        return self._each(self._choice.kl, logits, other_logits).sum(-1)

    def _each(self, function: Callable[..., Tensor], *logits: Tensor) -> Tensor:
        return torch.stack(list(map(function, *(x.split(self.choices, -1) for x in logits))), -1)

    def _actions(self, flat: Tensor) -> Tensor:
        return flat.unflatten(-1, self._shape)


class Gaussian(Distribution):
    """Independent normals: the means, then the logs of the deviations. The pool clips actions."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.num_logits = 2 * math.prod(shape)
        self._shape = shape

    def sample(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        mean, log_std = logits.float().chunk(2, -1)
        noise = torch.randn(mean.shape, generator=generator, device=mean.device)
        return torch.addcmul(mean, noise, log_std.exp()).reshape(*mean.shape[:2], *self._shape)

    def mode(self, logits: Tensor) -> Tensor:
        return logits.float().chunk(2, -1)[0].reshape(*logits.shape[:2], *self._shape)

    def log_prob(self, logits: Tensor, actions: Tensor) -> Tensor:
        mean, log_std = logits.float().chunk(2, -1)
        deviations = (actions.reshape(mean.shape) - mean) / log_std.exp()
        return -(0.5 * deviations.square() + log_std + HALF_LOG_TWO_PI).sum(-1)

    def entropy(self, logits: Tensor) -> Tensor:
        return (logits.float().chunk(2, -1)[1] + 0.5 + HALF_LOG_TWO_PI).sum(-1)

    def kl(self, logits: Tensor, other_logits: Tensor) -> Tensor:
        mean, log_std = logits.float().chunk(2, -1)
        other_mean, other_log_std = other_logits.float().chunk(2, -1)
        spread = ((2 * log_std).exp() + (mean - other_mean).square()) / (2 * other_log_std).exp()
        return (other_log_std - log_std + 0.5 * spread - 0.5).sum(-1)


def distribution_for(actions: spaces.Space) -> Distribution:
    if isinstance(actions, spaces.Discrete):
        return Categorical(int(actions.n))
    if isinstance(actions, spaces.MultiDiscrete):
        return MultiCategorical(actions.nvec.ravel().tolist(), actions.shape)
    if isinstance(actions, spaces.Box) and np.issubdtype(actions.dtype, np.floating):
        return Gaussian(actions.shape)
    raise UserError(
        f"The action space {actions} is not supported: "
        "use Discrete, MultiDiscrete, or a Box of floats."
    )
