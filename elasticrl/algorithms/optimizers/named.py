"""Builds the optimizer that a config names, from torch's own."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from elasticrl import registry
from elasticrl.algorithms.optimizers.clipped import ADAMS, ClippedAdam, ClippedOptimizer
from elasticrl.algorithms.optimizers.hidden import hidden_weights
from elasticrl.errors import UserError


def build_optimizer(modules: Iterable[nn.Module], config: Any) -> ClippedOptimizer:
    """For the parameters of these modules, in the groups that their `parameter_groups` declare."""
    together = nn.ModuleList(modules)
    declaring = (each for each in together.modules() if hasattr(each, "parameter_groups"))
    groups = [group for each in declaring for group in each.parameter_groups()]  # type: ignore[operator]
    if config.optimizer in ADAMS:
        return ClippedAdam(together.parameters(), config, groups)
    return TorchOptimizer(together, config, groups)


class TorchOptimizer(ClippedOptimizer):
    def __init__(self, modules: nn.ModuleList, config: Any, groups: Any = ()) -> None:
        super().__init__(modules.parameters(), config, groups)
        self._hidden = set().union(*map(hidden_weights, modules))
        self._builder = config.component("optimizers", config.optimizer)
        self._optimizers = list(self._build())
        self._owners = {p: o for o in self._optimizers for g in o.param_groups for p in g["params"]}

    @torch.no_grad()
    def step(self, trained_steps: int) -> Tensor:
        with one_thread():
            gradients, norm, divisor = self._gradients()
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient if divisor is None else gradient / divisor
            rate = self.learning_rate(trained_steps)
            for optimizer in self._optimizers:
                for group in optimizer.param_groups:
                    ours = self._groups[group["number"]]
                    group["lr"] = rate * ours.lr_scale
                    # A function may have given its optimizer a decay of its own.
                    if (decay := self._decay(ours)) or isinstance(self._builder, type):
                        group["weight_decay"] = decay
                optimizer.step()
        return norm

    def state_dict(self) -> dict[str, Any]:
        """An optimizer from outside torch may keep state that belongs to no one parameter."""
        if registry.is_built_in("optimizers", self._config.optimizer):
            return super().state_dict()
        (optimizer,) = self._optimizers
        groups = [
            {k: v for k, v in each.items() if k != "params"} for each in optimizer.param_groups
        ]
        other = {key: value for key, value in optimizer.state.items() if isinstance(key, str)}
        return super().state_dict() | {"shared": {"groups": groups, "state": other}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        if saved.get("name") == self._config.optimizer and saved.get("shared"):
            shared = copy.deepcopy(saved["shared"])
            (optimizer,) = self._optimizers
            optimizer.state.update(shared["state"])
            for group, entries in zip(optimizer.param_groups, shared["groups"], strict=False):
                group.update(entries | {"number": group["number"]})

    def _entry(self, place: int) -> dict[str, Any]:
        parameter = self._parameters[place]
        return dict(sorted(self._owners[parameter].state.get(parameter, {}).items()))

    def _load_entry(self, place: int, entry: dict[str, Any]) -> None:
        def own(key: str, value: Any) -> Any:
            device = "cpu" if key == "step" else parameter.device  # as torch keeps them
            return value.to(device, copy=True) if isinstance(value, Tensor) else value

        parameter = self._parameters[place]
        state = self._owners[parameter].state
        if self._config.optimizer == "muon" and ("step" in entry) == (parameter in self._hidden):
            entry = {}  # it was the other optimizer's
        state[parameter] = {key: own(key, value) for key, value in entry.items()}

    def _build(self) -> Iterator[torch.optim.Optimizer]:
        config, rate = self._config, self.learning_rate(0)
        build = self._builder
        if config.optimizer == "muon":
            if matrices := self._torch_groups(lambda parameter: parameter in self._hidden):
                # Scaled so that one learning rate serves Muon and AdamW alike.
                yield build(matrices, rate, weight_decay=0.0, adjust_lr_fn="match_rms_adamw")
            if others := self._torch_groups(lambda parameter: parameter not in self._hidden):
                betas = config.adam_beta1, config.adam_beta2
                yield torch.optim.AdamW(others, rate, betas, config.adam_eps, weight_decay=0.0)
            return
        options = {}
        if config.optimizer == "rmsprop":
            options = {
                "alpha": config.rms_alpha,
                "eps": config.rms_epsilon,
                "momentum": config.rms_momentum,
            }
        optimizer = build(self._torch_groups(lambda _: True), lr=rate, **options)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UserError(f"optimizer={config.optimizer} gave no torch.optim.Optimizer.")
        if "lr" in getattr(build, "keywords", ()) or optimizer.defaults.get("lr", rate) != rate:
            raise UserError(
                f"optimizer={config.optimizer} sets its own lr: use adam_learning_rate."
            )
        if "weight_decay" not in optimizer.defaults and any(map(self._decay, self._groups)):
            raise UserError(
                f"optimizer={config.optimizer} has no weight decay: set weight_decay=0."
            )
        yield optimizer

    def _torch_groups(self, is_taken: Any) -> list[dict[str, Any]]:
        groups = []
        for number, group in enumerate(self._groups):
            if taken := [p for p in self._members(group, self._parameters) if is_taken(p)]:
                decay = {} if group.weight_decay is None else {"weight_decay": group.weight_decay}
                groups.append({"params": taken, "number": number, **decay})
        return groups


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """How work is shared among threads changes the last bits, and peers differ in size."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def arithmetic_fingerprint(device: torch.device, config: Any) -> str:
    """A hash of a few steps on a fixed probe: peers that share it compute updates alike."""
    random = np.random.RandomState(0)

    def draw(shape: tuple[int, ...]) -> Tensor:
        return torch.from_numpy(random.uniform(-1, 1, shape).astype(np.float32)).to(device)

    layers = (nn.Linear(*shape, bias=False, device="meta") for shape in ((131, 67), (67, 3)))
    probe = nn.ModuleList([nn.ParameterList([draw((70_001,)), draw((3,))]), *layers])
    for layer in probe[1:]:
        layer.weight = nn.Parameter(draw(cast(Tensor, layer.weight).shape))
    # The run's own rate may be too small to show a difference.
    optimizer = build_optimizer([probe], dataclasses.replace(config, adam_learning_rate=0.1))
    digest = xxhash.xxh3_64()
    for _ in range(4):
        for parameter in probe.parameters():
            parameter.grad = draw(parameter.shape)
        for tensor in (optimizer.step(0), *probe.parameters(), *optimizer.moments()):
            digest.update(tensor.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()
