"""Kickstarting (Schmitt et al. 2018, arXiv 1803.03835): a teacher watches the student's frames."""

import torch

from elasticrl.algorithms.contract import Frame
from elasticrl.models.contract import State
from elasticrl.models.runner import Runner


class Teacher:
    """A fixed model with its own memory of each batch of environments."""

    LOGITS = "teacher_logits"

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._states: dict[int, State] = {}

    @torch.no_grad()
    def annotate(self, frame: Frame) -> Frame:
        """The frame, with what the teacher would do in it."""
        if frame.lane not in self._states:
            self._states[frame.lane] = self._runner.model.initial_state(frame.data["done"].shape[1])
        outputs, self._states[frame.lane] = self._runner.act(frame.data, self._states[frame.lane])
        return frame._replace(data=frame.data | {self.LOGITS: outputs["policy_logits"]})
