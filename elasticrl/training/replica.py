"""The state that every peer holds a copy of: what a joiner receives and a checkpoint stores."""

import dataclasses
import time
from typing import Any

import torch
import xxhash
from torch import Tensor

from elasticrl.algorithms.contract import Algorithm
from elasticrl.cluster import Progress, Update
from elasticrl.models.runner import Runner
from elasticrl.stats import Statistics
from elasticrl.weights import Checkpoint

MOST_UNREAD_NORMS = 1000


@dataclasses.dataclass
class Bookkeeping:
    """Passed on with the state, though each peer keeps it by its own clock."""

    train_time: float = 0.0
    last_checkpoint: float = 0.0
    last_checkpoint_history: float = 0.0
    num_previous_leaders: int = 0


class Replica:
    def __init__(self, runner: Runner, algorithm: Algorithm, statistics: Statistics) -> None:
        """`statistics` are the group's, over the whole run: those that the algorithm reads."""
        self.runner = runner
        self.algorithm = algorithm
        self.statistics = statistics
        self.books = Bookkeeping()
        self._unread_norms: list[Tensor] = []
        self._recent = Statistics()
        self._recent_updates = Statistics()
        self._last_update_time: float | None = None

    @property
    def trained_steps(self) -> int:
        return self.statistics.total("env_train_steps")

    def apply(self, update: Update) -> None:
        """Step along the group's gradient, and take in the statistics that came with it."""
        trained_steps, committed = self.trained_steps, Statistics.from_payloads(update.payloads)
        self._take_in(committed, about_updates=False)
        self._unread_norms.append(self.algorithm.apply(trained_steps, committed))
        self.runner.weights_changed()
        own = Statistics()
        own.count("optimizer_steps", 1)
        own.count("dropped_stale_gradients", update.dropped.stale)
        own.count("dropped_non_finite_gradients", update.dropped.non_finite)
        own.record("virtual_batch_size", update.samples)
        own.record("num_gradients", len(update.contributors))
        self._take_in(own, about_updates=True)
        if len(self._unread_norms) >= MOST_UNREAD_NORMS:
            self._read_norms()
        now = time.monotonic()
        self.books.train_time += now - (self._last_update_time or now)
        self._last_update_time = now

    def take_recent(self) -> tuple[Statistics, Statistics]:
        """Since the last call: all that was committed, and the part that describes the updates."""
        self._read_norms()
        recent = self._recent, self._recent_updates
        self._recent, self._recent_updates = Statistics(), Statistics()
        return recent

    def state_dict(self) -> dict[str, Any]:
        """Everything but the model and the progress, which the Accumulator carries itself."""
        self._read_norms()
        return {
            **self.algorithm.state_dict(),
            **dataclasses.asdict(self.books),
            "global_stats": self.statistics.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unread_norms.clear()
        self.algorithm.load_state_dict(state)
        self.statistics.load_state_dict(state.get("global_stats", {}))
        fields = (field.name for field in dataclasses.fields(Bookkeeping))
        self.books = Bookkeeping(**{name: state[name] for name in fields if name in state})
        self._last_update_time = None
        self.runner.weights_changed()

    def learner_state(self, progress: Progress) -> dict[str, Any]:
        """What a checkpoint holds, under hihack's keys."""
        return {
            "model": self.runner.model.state_dict(),
            "model_version": progress.version,
            "progress": dataclasses.asdict(progress),
            "submodule_flags": {},
            **self.state_dict(),
        }

    def _take_in(self, delta: Statistics, *, about_updates: bool) -> None:
        self.statistics.merge(delta)
        self._recent.merge(delta)
        if about_updates:
            self._recent_updates.merge(delta)

    def _read_norms(self) -> None:
        """One at a time, so that the result does not depend on when a peer reads them."""
        if self._unread_norms:
            for norm in torch.stack(self._unread_norms).tolist():
                for statistics in (self.statistics, self._recent, self._recent_updates):
                    statistics.record("unclipped_grad_norm", norm)
            self._unread_norms.clear()


def progress_of(checkpoint: Checkpoint) -> Progress:
    state = checkpoint["learner_state"]
    if "progress" in state:
        return Progress(**state["progress"])
    # hihack's runs have no id. Every peer that resumes one must make up the same.
    run_id = xxhash.xxh3_64_hexdigest(repr(sorted(checkpoint["flags"].items(), key=str)).encode())
    steps = state.get("global_stats", {}).get("env_train_steps", {}).get("value", 0)
    return Progress(
        version=state.get("model_version", 0), steps=int(steps), run_id=run_id, lineage=run_id
    )
