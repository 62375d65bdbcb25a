"""Two hierarchical models, of which one picks the strategy and the other the action."""

from pathlib import Path
from typing import Any

from gymnasium import spaces
from torch import nn

from elasticrl.errors import UserError
from elasticrl.models.contract import State, Tensors
from elasticrl.models.fast.paths import PlainPath
from elasticrl.nethack.models import heads
from elasticrl.nethack.models.base import NetHackModel
from elasticrl.nethack.models.hihack import infer_flags
from elasticrl.nethack.models.lstm import HierarchicalLSTM
from elasticrl.nethack.models.transformer import HierarchicalTransformerLSTM
from elasticrl.run.folder import read_weights
from elasticrl.run.format import misfit


class CleavedHierarchicalPolicy(NetHackModel):
    """The high level's strategies over the low level's action heads. Either can be frozen.

    The settings alone fix the architecture, so a checkpoint of this model needs no other file.
    The state is the high level's, then the low level's.
    """

    def __init__(self, observations: spaces.Dict, actions: spaces.Space, config: Any) -> None:
        super().__init__(observations, actions, config)
        attends = config.low_level_model == HierarchicalTransformerLSTM.__name__
        low_class = HierarchicalTransformerLSTM if attends else HierarchicalLSTM
        self.low_level_model = low = low_class(observations, actions, config)
        self.high_level_model = high = HierarchicalLSTM(observations, actions, config)
        self.sampled_share = config.eps_greedy
        self.baseline_is_low = config.disable_high_level_policy_gradients

        # A missing file is an error only if the model runs before it is given other weights.
        self._missing_file: str | None = None
        self._start_from_file(low, "low_level_model", config)
        self._start_from_file(high, "high_level_model", config)

        high.requires_grad_(not config.disable_high_level_policy_gradients)
        low.requires_grad_(not config.disable_low_level_policy_gradients)
        unused = [high.policies, low.strategy_encoder, low.policies[len(high.policies) :]]
        for module in (*unused, (high if self.baseline_is_low else low).baseline):
            module.requires_grad_(False)

    def initial_state(self, batch_size: int) -> State:
        halves = self.high_level_model, self.low_level_model
        return tuple(part for half in halves for part in half.initial_state(batch_size))

    def run(self, inputs: Tensors, state: State, path: PlainPath) -> tuple[Tensors, State]:
        if self._missing_file:
            raise UserError(self._missing_file)
        high, low = self.high_level_model, self.low_level_model
        plan, high_state = high.trunk(inputs, state[:2], path)
        hidden, low_state = low.trunk(inputs, state[2:], path)
        value = low.baseline(hidden) if self.baseline_is_low else high.baseline(plan)
        outputs = heads.hierarchical_outputs(
            high.strategy_encoder(plan), low.policies, hidden, value, path, self.sampled_share
        )
        return outputs, (*high_state, *low_state)

    def _start_from_file(self, half: nn.Module, name: str, config: Any) -> None:
        key = f"path_to_pt_{name}"
        if not (path := getattr(config, key)):
            return
        if not Path(path).expanduser().exists():
            self._missing_file = f"{key} '{path}' does not exist. Check the path."
            return
        weights, flags = read_weights(path)
        found = infer_flags(weights, flags)
        if (model := found.pop("model", "another model")) != type(half).__name__:
            raise UserError(
                f"{key} '{path}' holds {model}, but {name} is {type(half).__name__}. "
                f"Change the path or {name}."
            )
        if "num_transformer_layers" in found and "num_attention_heads" in flags:
            found["num_attention_heads"] = flags["num_attention_heads"]
        del found["legacy_reverse_video"]  # Both halves share it, so it is the user's choice.
        if needed := [f"{k}={v}" for k, v in found.items() if getattr(config, k) != v]:
            raise UserError(f"{key} '{path}' needs other settings. Set {' '.join(needed)}.")
        if problem := misfit(half, weights):
            raise UserError(f"{key} '{path}' does not fit: {problem}. Check env.name.")
        half.load_state_dict(weights)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._missing_file = None
        super()._load_from_state_dict(*args, **kwargs)
