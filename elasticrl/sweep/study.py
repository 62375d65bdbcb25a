"""The Optuna study, kept in a journal that a kill at any moment leaves usable."""

import contextlib
import errno
import fcntl
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from elasticrl.errors import UserError
from elasticrl.sweep.plan import Plan

JOURNAL = "study.journal"
#: The recipe `nethack` as stored sweeps have it. That model is its environment's default.
_NETHACK_WITH_ITS_MODEL = "{'model': 'CDGPT5', 'env': {'name': 'challenge'}}"
STUDY_NAME = "sweep"
#: Trials are compared at this many evenly spaced numbers of steps.
RUNGS = 10


class Study:
    def __init__(self, plan: Plan, folder: Path) -> None:
        """Only for the holder of the folder's lock: see `open_study`."""
        self._plan = plan
        self._storage = _storage(folder)
        created = optuna.create_study(
            storage=self._storage,
            study_name=STUDY_NAME,
            direction=plan.sweep.direction,
            load_if_exists=True,
        )
        if not created.trials:
            _require_no_trials_in(folder)
            created.set_user_attr("identity", plan.identity())
        _require_same(created, plan, folder)
        if plan.start and not created.trials:
            created.enqueue_trial(plan.start)
        self._study = optuna.load_study(
            study_name=STUDY_NAME,
            storage=self._storage,
            sampler=_sampler(plan, len(created.trials)),
            pruner=_pruner(plan),
        )

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states or None)

    def unfinished(self) -> list[optuna.Trial]:
        """Those that were running when the sweep last ended."""
        study_id = self._storage.get_study_id_from_name(STUDY_NAME)
        find = self._storage.get_trial_id_from_study_id_trial_number
        running = self.trials(TrialState.RUNNING)
        return [optuna.Trial(self._study, find(study_id, each.number)) for each in running]

    def ask(self) -> optuna.Trial | None:
        """A new trial, while the plan has room for one."""
        begun = len(self.trials()) - len(self.trials(TrialState.WAITING))
        return self._study.ask() if begun < self._plan.sweep.trials else None

    def values_of(self, trial: optuna.Trial) -> dict[str, Any]:
        """Drawn the first time, and remembered after that."""
        return {key: each.draw(trial, key) for key, each in self._plan.space.items()}

    def tell(
        self, trial: optuna.Trial, state: TrialState, score: float | None = None, **facts: Any
    ) -> None:
        for name, fact in facts.items():
            trial.set_user_attr(name, fact)
        self._study.tell(trial, score, state)


@contextlib.contextmanager
def open_study(plan: Plan, folder: Path) -> Iterator[Study]:
    """Makes the folder if need be, and keeps other sweeps out of it until the block ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        journal = (folder / JOURNAL).open("a+b")
        lock = (folder / "lock").open("ab")
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Set --dir.") from error
    with journal, lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise UserError(
                    f"Another sweep is running in {folder}. See it with --report, or set --dir."
                ) from error
            warnings.warn(f"Cannot lock {folder}: run only one sweep in it.", stacklevel=1)
        journal.seek(0)
        journal.truncate(journal.read().rfind(b"\n") + 1)  # a kill may have torn the last line
        yield Study(plan, folder)


def read_trials(plan: Plan, folder: Path) -> list[FrozenTrial]:
    """Writes nothing, so it is safe while the sweep runs."""
    study = None
    if (folder / JOURNAL).is_file():
        with contextlib.suppress(KeyError):
            study = optuna.load_study(study_name=STUDY_NAME, storage=_storage(folder))
    if study is None:
        raise UserError(f"There is no sweep in {folder} yet. Run it, or set --dir.")
    _require_same(study, plan, folder)
    return study.trials


class _NoLock:
    """There is one writer. Optuna's lock is a file, which would outlive a kill."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _storage(folder: Path) -> JournalStorage:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    lock: Any = _NoLock()
    try:
        return JournalStorage(JournalFileBackend(str(folder / JOURNAL), lock))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"Cannot read {folder / JOURNAL} ({error}). Restore it, or start afresh with --dir."
        ) from error


def _require_no_trials_in(folder: Path) -> None:
    if any(folder.glob("trial-*")):
        raise UserError(
            f"{folder} has trials that are not in its {JOURNAL}, and new ones would resume them. "
            "Restore that file, or start a new sweep with --dir."
        )


def _require_same(study: optuna.Study, plan: Plan, folder: Path) -> None:
    now = plan.identity()
    then = study.user_attrs.get("identity", now)
    if then.get("base config") == _NETHACK_WITH_ITS_MODEL:
        then["base config"] = then["base config"].replace("'model': 'CDGPT5', ", "")
    if changed := [key for key in then | now if then.get(key) != now.get(key)]:
        raise UserError(
            f"The sweep in {folder} began with another {', '.join(changed)}, so its scores would "
            "not compare. Give it the same file and key=value settings, or start anew with --dir."
        )


def _sampler(plan: Plan, trials_so_far: int) -> optuna.samplers.BaseSampler:
    # With the first seed again, a resumed sweep would draw its first trials again.
    seed = None if plan.sweep.seed is None else (plan.sweep.seed + trials_so_far) % 2**32
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        return optuna.samplers.TPESampler(
            n_startup_trials=plan.sweep.random_trials,
            seed=seed,
            multivariate=True,
            constant_liar=True,  # keeps trials that run side by side apart
        )


def _pruner(plan: Plan) -> optuna.pruners.BasePruner:
    sweep = plan.sweep
    if sweep.prune_after is None:
        return optuna.pruners.NopPruner()
    first_rung = math.ceil(round(sweep.prune_after * RUNGS, 6))
    return optuna.pruners.MedianPruner(sweep.prune_after_trials, n_warmup_steps=first_rung)
