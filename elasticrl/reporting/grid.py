"""Finds the runs in a folder, and groups those that differ only in their seed."""

import contextlib
import dataclasses
import json
import logging
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from elasticrl.checkpoint.config import CheckpointConfig
from elasticrl.errors import UserError, suggestion
from elasticrl.files import CHECKPOINT, entries
from elasticrl.reporting.config import ReportingConfig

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
    ]
)
#: As a setting of a fork: the steps of its parent.
FORKED_AT = "forked_at"
Settings = dict[str, Any]


class RunGroup(NamedTuple):
    label: str
    #: Those that tell it from the other groups.
    settings: Settings
    runs: list[Path]


def find_runs(folder: Path) -> list[Path]:
    """Every savedir in or below it, in order of their paths."""
    logs = (folder.glob(f"peers/*/{name}") for name in ("meta.json", "metrics.jsonl"))
    is_run = folder.is_dir() and ((folder / CHECKPOINT).exists() or any(map(any, logs)))
    below = (each for each in sorted(entries(folder)) if each.is_dir() and not each.is_symlink())
    inner = (each for each in below if not (is_run and each.name == "peers"))
    return [folder] * is_run + [run for each in inner for run in find_runs(each)]


def require_runs(folder: Path) -> list[Path]:
    """`find_runs`, for a folder that the user has named."""
    if not (savedirs := find_runs(folder)):
        raise UserError(f"There is no run in or below {folder}.")
    return savedirs


def describe_run(savedir: Path) -> dict[str, Any]:
    """The `meta.json` of the peer that started last; empty if there is none."""
    files = sorted(savedir.glob("peers/*/meta.json"), key=lambda file: file.stat().st_mtime)
    for file in reversed(files):
        with contextlib.suppress(ValueError):  # a peer may have died while writing it
            return dict(json.loads(file.read_bytes()))
    return {}


def settings_of(savedir: Path) -> Settings:
    """By dotted key."""
    meta = describe_run(savedir)
    return _flat(meta.get("flags", {})) | {FORKED_AT: (meta.get("parent") or {}).get("steps")}


def differing_keys(runs: Collection[Settings]) -> list[str]:
    """A key that a run lacks altogether is from another release or component, and tells nothing."""
    keys = dict.fromkeys(key for run in runs for key in run if key not in INCIDENTAL)
    return [
        key
        for key in keys
        if len({_spelled(run.get(key)) for run in runs if key in run or "." in key}) > 1
    ]


def group_runs(savedirs: Sequence[Path], by: Sequence[str] = ()) -> list[RunGroup]:
    """In order of their settings. Without `by`, all that differ but for the seed are used."""
    settings = {savedir: settings_of(savedir) for savedir in savedirs}
    known = {key for each in settings.values() for key in each}
    for key in set(by) - known:
        raise UserError(f"No run has the setting '{key}'.{suggestion(key, known)}")
    keys = list(by) or differing_keys(settings.values())
    groups: dict[str, RunGroup] = {}
    for savedir, own in settings.items():
        telling = {key: own.get(key) for key in keys}
        label = ", ".join(f"{key}={_spelled(value)}" for key, value in telling.items())
        if len(own) == 1:  # nothing says that it is like any other
            label = str(savedir)
        label = label or Path(os.path.commonpath([str(each.resolve()) for each in savedirs])).name
        groups.setdefault(label, RunGroup(label, telling, [])).runs.append(savedir)
    for group in groups.values() if not by else ():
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
