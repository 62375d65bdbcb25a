"""Runs a model on its device, in the precision and with the compiler that were asked for."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from elasticrl.envs.masks import MASK_KEY, observed
from elasticrl.errors import UserError
from elasticrl.models.agreement import disagreement
from elasticrl.models.contract import Model, Policy, State, Tensors, acting_policy
from elasticrl.models.distributions import distribution_for
from elasticrl.models.masks import Masks

STEP_KEYS = ("prev_action", "reward", "done")
RESERVED_KEYS = (*STEP_KEYS, "action", "policy_logits", "baseline", "final_value", "version")


class Runner:
    """`forward` is for learning and `act` for acting; both pass on only the model's inputs."""

    def __init__(
        self,
        model: Model,
        observations: spaces.Dict,
        actions: spaces.Space,
        device: torch.device,
        *,
        autocast: bool = False,
        compiled: bool = False,
        environment: str = "the environment",
    ) -> None:
        """`environment` is its name, for messages."""
        self.model = model.to(device)
        self.device = device
        self.actions = actions
        self.distribution = distribution_for(actions)
        self.masks = Masks.find(observations, self.distribution, environment)
        #: What the model reads.
        self.model_keys = tuple(model.observation_keys or observed(observations).keys())
        #: What a frame must hold: those, and the action mask if there is one.
        self.observation_keys = self.model_keys
        if self.masks and MASK_KEY not in self.model_keys:
            self.observation_keys += (MASK_KEY,)
        if taken := [key for key in self.observation_keys if key in RESERVED_KEYS]:
            raise UserError(
                f"The observation has the key '{taken[0]}', which the trainer uses for its own "
                "data. Rename it with a wrapper, or leave it out of env.observation_keys."
            )
        self._input_keys = self.model_keys + STEP_KEYS
        self._autocast = autocast
        self._learning: Policy = torch.compile(model) if compiled else model
        self._acting: Policy | None = None

    def forward(self, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        return self._call(self._learning, inputs, state)

    def act(self, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        """For one frame, `[1, B, ...]`, with gradients off."""
        if self._acting is None:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self._autocast):
                self._acting = acting_policy(self.model)
        return self._call(self._acting, inputs, state)

    def disagreement(self, frame: Tensors) -> str | None:
        """Why acting and learning differ, judging by this frame, `[1, B, ...]`; or None."""
        return disagreement(self.model, {key: frame[key] for key in self._input_keys})

    def masked(self, logits: Tensor, inputs: Tensors) -> Tensor:
        """With illegal actions ruled out. Inputs may lack a mask, as recorded games do."""
        if self.masks and MASK_KEY in inputs:
            return self.distribution.masked(logits, inputs[MASK_KEY])
        return logits

    def weights_changed(self) -> None:
        self._acting = None

    def upload(self, array: np.ndarray) -> Tensor:
        """On the CPU a view of `array`; on a GPU a copy that the host does not wait for."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor

    def _call(self, policy: Policy, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        outputs, state = self._run(policy, {key: inputs[key] for key in self._input_keys}, state)
        return outputs | {"policy_logits": self.masked(outputs["policy_logits"], inputs)}, state

    def _run(self, policy: Policy, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        if not self._autocast:
            return policy(inputs, state)
        with torch.autocast(self.device.type, torch.bfloat16):
            outputs, after = policy(inputs, state)
        # Logits may stay in bfloat16, but returns and memory add up over many steps.
        after = tuple(new.to(old.dtype) for new, old in zip(after, state, strict=True))
        return outputs | {"baseline": outputs["baseline"].float()}, after
