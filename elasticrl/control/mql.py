"""MQL's adaptation to a new task (Fakoor et al. 2020, arXiv 1910.00125)."""

import copy
import dataclasses
import logging
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from elasticrl.algorithms.optimizers import build_optimizer
from elasticrl.algorithms.ring import UNUSABLE, Arrays, Layout, Ring, Transitions, frame_bytes
from elasticrl.control import storage
from elasticrl.control.config import AdaptationConfig, ControlConfig
from elasticrl.control.losses import drq_losses
from elasticrl.control.model import DrqModel
from elasticrl.control.propensity import Propensity, effective_sample_size
from elasticrl.errors import RunError, UserError

log = logging.getLogger(__name__)

#: Contexts from each side that the logistic regression is fitted to.
FITTED_CONTEXTS = 4096


class Adaptation:
    """Changes `model` in place. Old samples are weighed by their contexts under its old weights."""

    def __init__(
        self, model: DrqModel, new: Ring, old: Ring, config: ControlConfig, seed: int
    ) -> None:
        self._model, self._trained = model, copy.deepcopy(model).requires_grad_(False)
        self._new, self._old = new, old
        self._config = config
        self._random = np.random.default_rng(seed)
        self._generator = torch.Generator().manual_seed(seed)
        steady = dataclasses.replace(config, anneal_learning_rate=False)
        self._optimizer = build_optimizer([model], steady)

        self._propensity = Propensity.fit(self._some_contexts(new), self._some_contexts(old))
        #: Of the old samples, as a share of them: near 1 if the new task looks like the old ones.
        self.ess = effective_sample_size(self._propensity.log_weights(self._some_contexts(old)))

    def run(self, settings: AdaptationConfig) -> None:
        model, stiffness = self._model, settings.proximal_cost * (1 - self.ess)
        for update in range(settings.new_updates + settings.old_updates):
            loss = self._losses(self._sample(self._new)).mean()
            if update >= settings.new_updates:
                batch = self._sample(self._old)
                weights = self._propensity.log_weights(self._contexts(batch.window)).exp()
                loss += (weights.clamp(max=settings.weight_clip) * self._losses(batch)).mean()
            model.zero_grad()
            (loss + stiffness * self.squared_distance()).backward()
            if not self._optimizer.step(0).isfinite():
                raise RunError("A gradient was not finite. Adapt with a lower adam_learning_rate.")
            model.move_targets(self._config.critic_target_tau)

    def squared_distance(self) -> Tensor:
        """From the trained weights."""
        pairs = zip(self._model.parameters(), self._trained.parameters(), strict=True)
        gaps = [(now - then).square().sum() for now, then in pairs if now.requires_grad]
        return torch.stack(gaps).sum()

    def _losses(self, batch: Transitions) -> Tensor:
        return drq_losses(self._model, batch, self._config, self._generator)["total_loss"]

    def _sample(self, replay: Ring) -> Transitions:
        config, history = self._config, self._model.history
        numbers = replay.draw(config.batch_size, max(history.values()), self._random)
        return replay.transitions(numbers, history, config.nstep, config.discounting)

    def _some_contexts(self, replay: Ring) -> Tensor:
        history = {key: self._model.history[key] for key in self._model.encoder.context_keys}
        numbers = replay.draw(FITTED_CONTEXTS, max(history.values()), self._random)
        return self._contexts(replay.windows(numbers, history))

    def _contexts(self, window: Arrays) -> Tensor:
        device, keys = self._model.noise.device, self._model.encoder.context_keys
        return self._trained.context(
            {key: torch.from_numpy(window[key]).to(device) for key in keys}
        )


def read_replays(root: Path, layout: Layout, memory: float) -> Ring:
    """All peers' replays as one, or their newest frames, within `memory` GiB. Changes no file."""
    wanted = storage.describe(layout).items()
    folders = [
        f for f in storage.stored_folders(root) if wanted <= storage.description_of(f).items()
    ]
    share = int(memory * 2**30) // frame_bytes(layout) // max(1, len(folders))
    chosen = [files for folder in folders if (files := storage.newest_files(folder, share))]
    replay = Ring(layout, max(1, sum(files[-1].stop - files[0].start for files in chosen)))
    for files in chosen:
        first, offset = files[0].start, replay.end - files[0].start
        for file in files:
            if (segment := storage.read_segment(file, layout)) is None:
                log.warning("The replay file %s is damaged or gone, and was skipped.", file.path)
                continue
            links = segment.previous
            links = np.select([links < 0, links < first], [links, UNUSABLE], links + offset)
            replay.load(segment._replace(start=segment.start + offset, previous=links))
    if not replay.num_transitions:
        raise UserError(
            f"There is no replay of this model's training in {root}. "
            "Give the run's replay folder with --replay."
        )
    return replay
