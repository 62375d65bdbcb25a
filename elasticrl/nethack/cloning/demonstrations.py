"""Runs a model along streams of recorded games, for the cloning loss and held-out accuracy."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from elasticrl.algorithms.addons import Addon
from elasticrl.algorithms.contract import Loss
from elasticrl.errors import UserError
from elasticrl.hardware.devices import indexed, upload_all
from elasticrl.models.contract import State, Tensors
from elasticrl.nest import map_leaves
from elasticrl.nethack.actions import actions_of
from elasticrl.nethack.cloning import losses
from elasticrl.nethack.cloning.config import CloningConfig
from elasticrl.nethack.config import TASK_NAMES
from elasticrl.nethack.dataset import GameStream, select_games
from elasticrl.nethack.dataset.catalog import Game

MOST_CLASSES = 256
#: The output that predicts each kind of label.
PREDICTIONS = (("action", "policy_logits"), ("strategy", "strategy_logits"))


@dataclass
class Reader:
    """A stream, and the model's memory of it."""

    stream: GameStream
    state: State


class Demonstrations(Addon):
    Settings = CloningConfig

    def __init__(self, observations: spaces.Dict, actions: spaces.Space, config: Any) -> None:
        super().__init__()
        if config.env.name not in TASK_NAMES:
            raise UserError(
                "Cloning reads NetHack games: use a NetHack task, or supervised_loss=0."
            )
        if missing := [key for key in observations if not key.startswith("tty_")]:
            raise UserError(
                f"model={config.model} reads {', '.join(missing)}, which recorded games do not "
                "hold. Use one of NetHack's models, or supervised_loss=0."
            )
        if not config.supervised_loss:
            raise UserError("Cloning learns nothing with supervised_loss=0: set it to 1.")
        self.frames_per_batch = config.ttyrec_batch_size * config.ttyrec_unroll_length
        self._games = select_games(config, config.character)
        known = actions_of(config.env.name, config.env.kwargs, repaired=False)
        self._keys = [action.keys[0] for action in known]
        self._config = config
        self._micro_batch_size = config.micro_batch_size or config.ttyrec_batch_size
        self._readers: deque[Reader] = deque()
        self._held_out: Reader | None = None
        self._batches = 0
        self._label_counts = {kind: np.zeros(MOST_CLASSES) for kind, _ in PREDICTIONS}

    def start(self, seed: list[int]) -> None:
        streams = self._config.ttyrec_envpool_size
        for index in range(streams):
            self._readers.append(self._reader(self._games.train, [*seed, index]))
        if self._games.held_out:
            self._held_out = self._reader(self._games.held_out, [*seed, streams])

    def ready(self) -> bool:
        return self._readers[0].stream.ready()

    def own_losses(self) -> Iterator[Loss]:
        """Of the next stream's next batch, a micro-batch at a time."""
        reader, config = self._readers[0], self._config
        self._readers.rotate(-1)
        batch = self._next_batch(reader)
        counts = {kind: self._count_labels(kind, batch[kind]) for kind, _ in PREDICTIONS}
        extra = self._held_out_accuracy() if self._batches % config.holdout_interval == 0 else {}
        self._batches += 1

        for part, outputs in self._run(reader, batch):
            logits = {"action": losses.action_logits(outputs, part["strategy"])}
            weights = {"action": config.supervised_loss}
            if "strategy_logits" in outputs and counts["strategy"]:
                logits["strategy"] = outputs["strategy_logits"]
                weights["strategy"] = config.supervised_loss * config.strategy_loss_coeff
            total, measurements = outputs["baseline"].new_zeros(()), _accuracy(part, outputs)
            for kind, weight in weights.items():
                each = weight * losses.cross_entropy(logits[kind], part[kind])
                total = total + each.sum() / max(1, counts[kind])
                measurements[f"supervised_{kind}_loss"] = losses.where_labelled(each, part[kind])
            yield Loss(total, measurements | extra)
            extra = {}

    def close(self) -> None:
        for reader in filter(None, (*self._readers, self._held_out)):
            reader.stream.close()

    def _reader(self, games: Sequence[Game], seed: list[int]) -> Reader:
        dataset = self._config
        stream = GameStream(
            games,
            batch_size=dataset.ttyrec_batch_size,
            unroll_length=dataset.ttyrec_unroll_length,
            keys=self._keys,
            seed=seed,
            threads=max(1, dataset.ttyrec_cpus // dataset.ttyrec_envpool_size),
            warmup=dataset.dataset_warmup,
        )
        return Reader(stream, self.runner.model.initial_state(dataset.ttyrec_batch_size))

    def _next_batch(self, reader: Reader) -> dict[str, np.ndarray]:
        batch = reader.stream.get()
        assert batch is not None, "a looping stream never ends"
        return batch | {"reward": np.zeros(batch["done"].shape, np.float32)}

    def _count_labels(self, kind: str, labels: np.ndarray) -> int:
        known = labels[labels >= 0]
        self._label_counts[kind] += np.bincount(known, minlength=MOST_CLASSES)
        return len(known)

    def _run(
        self, reader: Reader, batch: dict[str, np.ndarray]
    ) -> Iterator[tuple[Tensors, Tensors]]:
        """Each micro-batch with the model's outputs. The reader's state moves on at the end."""
        tensors, states = upload_all(batch, self.runner.device), []
        for start in range(0, self._config.ttyrec_batch_size, self._micro_batch_size):
            columns = slice(start, start + self._micro_batch_size)
            part, state = map_leaves(
                lambda x, at=columns: indexed(x, (slice(None), at)), (tensors, reader.state)
            )
            outputs, state = self.runner.forward(part, state)
            states.append(map_leaves(torch.Tensor.detach, state))
            yield part, outputs
        reader.state = map_leaves(lambda *parts: torch.cat(parts, 1), *states)

    @torch.no_grad()
    def _held_out_accuracy(self) -> Tensors:
        """Beside that of always answering with the commonest training label."""
        if self._held_out is None:
            return {}
        parts = []
        for part, outputs in self._run(self._held_out, self._next_batch(self._held_out)):
            found = _accuracy(part, outputs)
            for kind, output in PREDICTIONS:
                if output in outputs:
                    is_commonest = part[kind] == int(self._label_counts[kind].argmax())
                    found[f"{kind}_majority"] = losses.where_labelled(is_commonest, part[kind])
            parts.append(found)
        return {f"heldout_{name}": torch.cat([p[name] for p in parts], 1) for name in parts[0]}


def _accuracy(labels: Tensors, outputs: Tensors) -> Tensors:
    return {
        f"{kind}_accuracy": losses.where_labelled(
            outputs[output].argmax(-1) == labels[kind], labels[kind]
        )
        for kind, output in PREDICTIONS
        if output in outputs
    }
