"""The torch optimizers that an algorithm has built for itself."""

import copy
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from elasticrl.algorithms.optimizers.named import one_thread

log = logging.getLogger(__name__)


class PlainOptimizers:
    """Steps, saves and checks them as `ClippedOptimizer` does. Their own values stand."""

    def __init__(self, by_name: Mapping[str, Optimizer]) -> None:
        self.by_name = dict(by_name)
        #: The run's settings, for `grad_norm_clipping`.
        self.config: Any = None
        self._as_built = {name: _options(each) for name, each in by_name.items()}

    def learning_rate(self, trained_steps: int) -> float:
        return float(next(iter(self.by_name.values())).param_groups[0]["lr"])

    def step(self, trained_steps: int) -> Tensor:
        limit = (self.config and self.config.grad_norm_clipping) or torch.inf
        with one_thread():
            parameters = dict.fromkeys(each for _, each in self._parameters())
            norm = nn.utils.clip_grad_norm_(list(parameters), limit)
            for optimizer in self.by_name.values():
                optimizer.step()
        return norm

    def moments(self) -> list[Tensor]:
        entries = (sorted(owner.state.get(each, {}).items()) for owner, each in self._parameters())
        return [value for entry in entries for _, value in entry if torch.is_tensor(value)]

    def state_dict(self) -> dict[str, Any]:
        """The first one's, in torch's layout, with the `others` in it."""
        (_, first), *others = (
            (
                name,
                each.state_dict() | {"name": type(each).__name__, "as_built": self._as_built[name]},
            )
            for name, each in self.by_name.items()
        )
        return first | {"others": dict(others)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """A value that a scheduler has moved is restored, unless it is now built with another."""
        states = {next(iter(self.by_name)): saved} | saved.get("others", {})
        for name, optimizer in self.by_name.items():
            state, kind = states.get(name), type(optimizer).__name__
            if state is None or state.get("name", kind) != kind:
                log.warning("No %s was saved as %s, so this one starts afresh.", kind, name)
                continue
            optimizer.load_state_dict(copy.deepcopy(state))
            built = self._as_built[name], state.get("as_built", state["param_groups"])
            for group, now, then in zip(optimizer.param_groups, *built, strict=False):
                group.update({key: value for key, value in now.items() if then.get(key) != value})

    def keys_passed_over(self) -> list[str]:
        """The optimizer's settings whose values none of them has, or follows."""
        groups = [group for each in self._as_built.values() for group in each]
        has: dict[str, list[Any]] = {
            "optimizer": [type(each).__name__.lower() for each in self.by_name.values()],
            "anneal_learning_rate": [False],
            "adam_learning_rate": [group.get("lr") for group in groups],
            "adam_beta1": [group.get("betas", [None])[0] for group in groups],
            "adam_beta2": [group.get("betas", [None])[-1] for group in groups],
            "adam_eps": [group.get("eps") for group in groups],
            "weight_decay": [group.get("weight_decay", 0) for group in groups],
        }
        config = self.config
        return [
            key for key in has if key in config.schedules or getattr(config, key) not in has[key]
        ]

    def _parameters(self) -> Iterator[tuple[Optimizer, Tensor]]:
        for optimizer in self.by_name.values():
            yield from ((optimizer, p) for group in optimizer.param_groups for p in group["params"])


def _options(optimizer: Optimizer) -> list[dict[str, Any]]:
    groups = optimizer.param_groups
    return copy.deepcopy([{k: v for k, v in each.items() if k != "params"} for each in groups])
