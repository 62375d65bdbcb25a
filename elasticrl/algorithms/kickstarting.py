"""Kickstarting (Schmitt et al. 2018, arXiv 1803.03835): a teacher watches the student's frames."""

import torch

from elasticrl.algorithms.contract import Frame
from elasticrl.algorithms.memory import PerEnvironment
from elasticrl.models.runner import Runner


class Teacher:
    """A fixed model with its own memory of each environment."""

    LOGITS = "teacher_logits"

    def __init__(self, runner: Runner, num_envs: int) -> None:
        self._runner = runner
        self._states = PerEnvironment(runner.model.initial_state, num_envs)

    @torch.no_grad()
    def annotate(self, frame: Frame) -> Frame:
        """The frame, with what the teacher would do in it."""
        outputs, state = self._runner.act(frame.data, self._states.get(frame.rows))
        self._states.put(frame.rows, state)
        return frame._replace(data=frame.data | {self.LOGITS: outputs["policy_logits"]})
