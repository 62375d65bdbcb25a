"""Kickstarting (Schmitt et al. 2018, arXiv 1803.03835): a teacher watches the student's frames."""

from typing import Any

from gymnasium import spaces

from elasticrl.addons.config import KickstartingConfig
from elasticrl.algorithms.addons import Addon
from elasticrl.config.stored import stored_beside
from elasticrl.envs.spaces.finding import in_words
from elasticrl.envs.spaces.masks import observed
from elasticrl.errors import UserError
from elasticrl.models.contract import State, Tensors
from elasticrl.models.runner import Runner
from elasticrl.run.folder import read_checkpoint
from elasticrl.saved import configured_agent
from elasticrl.stats import Statistics

TEACHER_LOGITS = "teacher_logits"


class Kickstarting(Addon):
    """The teacher is no submodule, so it is neither trained nor saved."""

    Settings = KickstartingConfig

    def __init__(self, observations: spaces.Dict, actions: spaces.Space, config: Any) -> None:
        super().__init__()
        self.config = config
        if not config.kickstarting_path:
            raise UserError("Kickstarting needs a teacher: set kickstarting_path=CHECKPOINT.")
        path = config.kickstarting_path
        checkpoint = read_checkpoint(path)
        teacher = stored_beside(config, checkpoint)
        try:
            teacher.require_trust("env", "tasks", "model")
        except UserError as error:
            raise UserError(
                f"{error} (to `elasticrl export {path} FOLDER`, and let that folder teach)"
            ) from error
        self._agent = agent = configured_agent(teacher, checkpoint, path)
        theirs = observed(agent.task.observations)
        reads = agent.model.observation_keys or tuple(theirs)
        sees_the_same = all(
            key in observations.spaces and theirs[key].shape == observations[key].shape
            for key in reads
        )
        if in_words(agent.task.actions) != in_words(actions) or not sees_the_same:
            raise UserError(
                f"The teacher {config.kickstarting_path} was trained on {agent.config.env.name} "
                f"({agent.task.actions}; reads {', '.join(reads)}), and the student has {actions} "
                f"and reads {', '.join(observations)}. "
                "Use a teacher with the student's actions and observations."
            )

    def attach(self, runner: Runner, statistics: Statistics) -> None:
        super().attach(runner, statistics)
        self._teacher = self._agent.runner(runner.device)

    def initial_state(self, batch_size: int) -> State:
        return self._teacher.model.initial_state(batch_size)

    def watch(self, frame: Tensors, state: State) -> tuple[Tensors, State]:
        outputs, state = self._teacher.act(frame, state)
        return {TEACHER_LOGITS: outputs["policy_logits"]}, state

    def losses(self, frames: Tensors, outputs: Tensors) -> Tensors:
        taught = self.runner.masked(frames[TEACHER_LOGITS], frames)  # it may know no masks
        kl = self.runner.distribution.kl(taught[:-1], outputs["policy_logits"][:-1])
        return {"kickstarting_loss": self.config.kickstarting_loss * kl}
