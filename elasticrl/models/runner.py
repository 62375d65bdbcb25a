"""Runs a model on its device, in the precision and with the compiler that were asked for."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from elasticrl.envs.spaces.masks import MASK_KEY, observed
from elasticrl.errors import UserError
from elasticrl.hardware.devices import upload
from elasticrl.models.agreement import disagreement
from elasticrl.models.contract import Model, Policy, State, Tensors, acting_policy
from elasticrl.models.distributions import distribution_of
from elasticrl.models.encoders import Symbols
from elasticrl.models.graphs import GraphedPolicy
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
        self.observations = observations
        self.model_size = sum(parameter.numel() for parameter in model.parameters())
        self.distribution = distribution_of(model, actions)
        #: Those that the host must check, since on a GPU one out of range is only an assertion.
        self.symbols = [
            m for m in model.modules() if isinstance(m, Symbols) and device.type != "cpu"
        ]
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
        self._graphed: GraphedPolicy | None = None

    def capture_acting(self) -> None:
        """From now on `step` goes through a CUDA graph, if that proves to give the same."""
        self._graphed = GraphedPolicy(self._new_policy, self.device, is_coarse=self._autocast)

    def forward(self, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        return self._masking(self._run(self._learning, self._own(inputs), state), inputs)

    def act(self, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        """For one frame, `[1, B, ...]`, with gradients off."""
        self._acting = self._acting or self._new_policy()
        return self._masking(self._acting(self._own(inputs), state), inputs)

    def step(self, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        """`act`, for a caller whose batches all have one size."""
        result = self._graphed and self._graphed(self._own(inputs), state)
        return self._masking(result, inputs) if result else self.act(inputs, state)

    def disagreement(self, frame: Tensors) -> str | None:
        """Why acting and learning differ, judging by this frame, `[1, B, ...]`; or None."""
        return disagreement(self.model, self._own(frame))

    def masked(self, logits: Tensor, inputs: Tensors) -> Tensor:
        """With illegal actions ruled out. Inputs may lack a mask, as recorded games do."""
        if self.masks and MASK_KEY in inputs:
            return self.distribution.masked(logits, inputs[MASK_KEY])
        return logits

    def weights_changed(self) -> None:
        self._acting = None
        if self._graphed:
            self._graphed.weights_changed()

    def upload(self, array: np.ndarray) -> Tensor:
        """On the CPU a view of `array`; on a GPU a copy that the host does not wait for."""
        return upload(array, self.device)

    def _new_policy(self) -> Policy:
        with self._precision():
            return partial(self._run, acting_policy(self.model))

    def _precision(self) -> AbstractContextManager:
        if not self._autocast:
            return nullcontext()
        # Streams would race for the cache's casts, and a graph would keep them for good.
        kind = self.device.type
        return torch.autocast(kind, torch.bfloat16, cache_enabled=kind == "cpu")

    def _own(self, inputs: Tensors) -> Tensors:
        return {key: inputs[key] for key in self._input_keys}

    def _masking(self, result: tuple[Tensors, State], inputs: Tensors) -> tuple[Tensors, State]:
        outputs, state = result
        return outputs | {"policy_logits": self.masked(outputs["policy_logits"], inputs)}, state

    def _run(self, policy: Policy, inputs: Tensors, state: State) -> tuple[Tensors, State]:
        if not self._autocast:
            return policy(inputs, state)
        with self._precision():
            outputs, after = policy(inputs, state)
        # Logits may stay in bfloat16, but returns and memory add up over many steps.
        after = tuple(new.to(old.dtype) for new, old in zip(after, state, strict=True))
        return outputs | {"baseline": outputs["baseline"].float()}, after
