"""A torch optimizer that an algorithm has built for itself."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from elasticrl.algorithms.optimizers.named import one_thread


class PlainOptimizer:
    """Steps it, saves it and checks it as `ClippedOptimizer` does. Its own values stand."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        #: The run's settings, for `grad_norm_clipping`.
        self.config: Any = None
        self._as_built = copy.deepcopy(self._options())

    def learning_rate(self, trained_steps: int) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def step(self, trained_steps: int) -> Tensor:
        limit = (self.config and self.config.grad_norm_clipping) or torch.inf
        with one_thread():
            norm = nn.utils.clip_grad_norm_(list(self._parameters()), limit)
            self.optimizer.step()
        return norm

    def moments(self) -> list[Tensor]:
        entries = (sorted(self.optimizer.state.get(p, {}).items()) for p in self._parameters())
        return [value for entry in entries for _, value in entry if torch.is_tensor(value)]

    def state_dict(self) -> dict[str, Any]:
        name = type(self.optimizer).__name__
        return self.optimizer.state_dict() | {"name": name, "as_built": self._as_built}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """A value that a scheduler has moved is restored, unless it is now built with another."""
        if saved.get("name") != type(self.optimizer).__name__:
            return
        self.optimizer.load_state_dict(copy.deepcopy(saved))
        groups = zip(self.optimizer.param_groups, self._as_built, saved["as_built"], strict=True)
        for group, now, then in groups:
            group.update({key: value for key, value in now.items() if then.get(key) != value})

    def keys_passed_over(self) -> list[str]:
        """The optimizer's settings whose values it does not have."""
        config, own = self.config, self._as_built
        has: dict[str, list[Any]] = {
            "optimizer": [type(self.optimizer).__name__.lower()],
            "anneal_learning_rate": [False],
            "adam_learning_rate": [group.get("lr") for group in own],
            "adam_beta1": [group.get("betas", [None])[0] for group in own],
            "adam_beta2": [group.get("betas", [None])[-1] for group in own],
            "adam_eps": [group.get("eps") for group in own],
            "weight_decay": [group.get("weight_decay", 0) for group in own],
        }
        return [key for key, values in has.items() if getattr(config, key) not in values]

    def _parameters(self) -> Iterator[Tensor]:
        return (each for group in self.optimizer.param_groups for each in group["params"])

    def _options(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in g.items() if k != "params"} for g in self.optimizer.param_groups]
