"""Finds the runs in a folder, and groups those that differ only in their seed."""

import contextlib
import dataclasses
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from elasticrl.errors import UserError, suggestion
from elasticrl.files import CHECKPOINT, entries, in_each_folder
from elasticrl.privacy import disguised
from elasticrl.reporting.config import ReportingConfig
from elasticrl.run.config import CheckpointConfig
from elasticrl.run.evaluations import read_evaluations
from elasticrl.run.folder import newest_header
from elasticrl.run.identity import Identity, identity_of

log = logging.getLogger(__name__)

#: These say where a run is and how it is watched, and never tell groups apart by themselves.
INCIDENTAL = frozenset(
    [
        *(
            each.name
            for part in (ReportingConfig, CheckpointConfig)
            for each in dataclasses.fields(part)
        ),
        *("seed", "connect", "connect_timeout", "advertise_host", "ports", "auto_version"),
        "env_defaults",
    ]
)
#: As a setting of a fork: the steps of its parent.
FORKED_AT = "forked_at"
#: Begins a setting that lists the values which a key had before resumes changed it.
EARLIER = "earlier"
Settings = dict[str, Any]


class Described(NamedTuple):
    """A run, as its checkpoint has it."""

    savedir: Path
    flags: dict[str, Any]
    parent: dict[str, Any] | None
    #: None until it has saved.
    identity: Identity | None

    @property
    def settings(self) -> Settings:
        """By dotted key, with no secrets."""
        forked_at = (self.parent or {}).get("steps")
        earlier: dict[str, list[Any]] = {}
        for change in self.identity.changes if self.identity else ():
            if change.key != "total_steps" and change.steps != forked_at:
                earlier.setdefault(f"{EARLIER}.{change.key}", []).append(change.was)
        return _flat(disguised(self.flags)) | {FORKED_AT: forked_at} | earlier


class RunGroup(NamedTuple):
    label: str
    #: Those that tell it from the other groups.
    settings: Settings
    runs: list[Path]


def find_runs(folder: Path) -> list[Path]:
    """Every savedir in or below it, in order of their paths."""
    found = sorted(entries(folder))
    logs = (in_each_folder(folder / "peers", name) for name in ("meta.json", "metrics.jsonl"))
    is_run = any(each.name == CHECKPOINT for each in found) or (bool(found) and any(logs))
    below = (each for each in found if each.is_dir() and not each.is_symlink())
    inner = (each for each in below if not (is_run and each.name == "peers"))
    return [folder] * is_run + [run for each in inner for run in find_runs(each)]


def require_runs(folder: Path) -> list[Path]:
    """`find_runs`, for a folder that the user has named."""
    if not (savedirs := find_runs(folder)):
        raise UserError(f"There is no run in or below {folder}.")
    return savedirs


def describe_run(savedir: Path) -> Described:
    """Before its first checkpoint, the peer that started last speaks for it."""
    if savedir.is_dir() and (header := newest_header(savedir)):
        parent = header["learner_state"].get("parent")
        return Described(savedir, header["flags"], parent, identity_of(header))
    files = in_each_folder(savedir / "peers", "meta.json")
    for file in sorted(files, key=lambda file: file.stat().st_mtime, reverse=True):
        with contextlib.suppress(ValueError):  # a peer may have died while writing it
            meta = dict(json.loads(file.read_bytes()))
            return Described(savedir, meta.get("flags", {}), meta.get("parent"), None)
    return Described(savedir, {}, None, None)


def distinct_runs(savedirs: Sequence[Path]) -> list[Described]:
    """Of folders that hold one run, as copies and peers' own disks do, the one that is furthest."""
    every = list(map(describe_run, savedirs))
    kept = set(_once_each(every, _contains))
    return [run for run in every if run.savedir in kept]


def _once_each(
    every: list[Described], is_same: Callable[[Described, Described], bool]
) -> list[Path]:
    """Only folders with one run id are compared."""
    by_id: dict[str, list[Described]] = {}
    for run in every:
        if run.identity:
            by_id.setdefault(run.identity.run_id, []).append(run)
    repeats = set()
    for copies in (each for each in by_id.values() if len(each) > 1):
        copies.sort(key=_standing, reverse=True)
        for later, run in enumerate(copies):
            if same := next((each for each in copies[:later] if is_same(each, run)), None):
                log.warning("%s holds the same run as %s, which alone counts.", run[0], same[0])
                repeats.add(run.savedir)
    return [run.savedir for run in every if run.savedir not in repeats]


def _standing(run: Described) -> tuple[Any, ...]:
    assert run.identity
    scored = [row["steps"] for row in read_evaluations(run.savedir, run.identity)]
    return run.identity.position, scored[-1:], len(scored)


def _contains(run: Described, other: Described) -> bool:
    """A copy that was trained on with other settings has become a run of its own."""
    assert run.identity and other.identity
    return run.identity.includes(other.identity) and run.identity.changes == other.identity.changes


def differing_keys(runs: Collection[Settings]) -> list[str]:
    """A key that a run lacks altogether is from another release or component, and tells nothing."""
    keys = dict.fromkeys(key for run in runs for key in run)
    keys = {key: None for key in keys if key.partition(".")[0] not in INCIDENTAL}
    return [
        key
        for key in keys
        if len({_spelled(run.get(key)) for run in runs if key in run or "." in key}) > 1
    ]


def group_runs(savedirs: Sequence[Path], by: Sequence[str] = ()) -> list[RunGroup]:
    """In order of their settings. Without `by`, all that differ but for the seed are used."""
    runs = {run.savedir: run for run in distinct_runs(savedirs)}
    settings = {savedir: run.settings for savedir, run in runs.items()}
    known = {key for each in settings.values() for key in each}
    for key in set(by) - known:
        raise UserError(f"No run has the setting '{key}'.{suggestion(key, known)}")
    keys = list(by) or differing_keys(settings.values())
    groups: dict[str, RunGroup] = {}
    paths = [str(each.resolve()).rpartition("://")[2] for each in savedirs]
    are_of_one_kind = len({each[:1] == "/" for each in paths}) == 1
    common = Path(os.path.commonpath(paths) if are_of_one_kind else "")
    for savedir, own in settings.items():
        telling = {key: own.get(key) for key in keys}
        label = ", ".join(f"{key}={_spelled(value)}" for key, value in telling.items())
        if len(own) == 1:  # nothing says that it is like any other
            label = str(savedir)
        label = label or common.name
        groups.setdefault(label, RunGroup(label, telling, [])).runs.append(savedir)
    for group in groups.values() if not by else ():
        group.runs[:] = _once_each([runs[each] for each in group.runs], lambda *_: True)
        seeds = Counter(settings[run].get("seed") for run in group.runs)
        for seed in (seed for seed, count in seeds.items() if count > 1 and seed is not None):
            log.warning(
                "%s has seed=%s more than once, and each counts as a run.", group.label, seed
            )
    return sorted(groups.values(), key=lambda group: list(map(_order, group.settings.values())))


def _flat(values: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in values.items():
        is_nested = isinstance(value, dict)
        flat |= _flat(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat


def _spelled(value: Any) -> str:
    """As on a command line. Text that looks like another value is quoted, to differ from it."""
    if isinstance(value, str):
        try:
            json.loads(value)
        except ValueError:
            return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _order(value: Any) -> tuple[bool, float, str]:
    is_number = isinstance(value, int | float)
    return not is_number, value if is_number else 0, _spelled(value)
