"""An exported folder: weights as safetensors, and their description as JSON."""

import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from elasticrl import __version__
from elasticrl.errors import DamagedCheckpoint, UserError
from elasticrl.files import CHECKPOINT

log = logging.getLogger(__name__)

EXPORT_FORMAT = 1
EXPORTED_WEIGHTS = "model.safetensors"
EXPORTED_CONFIG = "config.json"
#: JSON's keys are all text, so a mapping with others is written as its pairs, under this one.
_PAIRS = "__pairs__"


def write_exported(
    folder: Path, weights: Mapping[str, Any], about: dict[str, Any]
) -> dict[str, Any]:
    """`about` has the `flags` and the `progress`, at least. Returns the whole description."""
    import safetensors.torch
    from torch import Tensor

    tensors = {}
    for name, value in weights.items():
        if not isinstance(value, Tensor):
            raise UserError(f"The model's '{name}' is not a tensor, so safetensors cannot hold it.")
        tensors[name] = value.cpu().contiguous().clone()  # the format refuses shared memory
    data = safetensors.torch.save(tensors, {"format": "pt"})
    described = {
        "elasticrl_export_format": EXPORT_FORMAT,
        "elasticrl_version": __version__,
        "weights_sha256": hashlib.sha256(data).hexdigest(),
        **about,
    }
    (folder / EXPORTED_WEIGHTS).write_bytes(data)
    (folder / EXPORTED_CONFIG).write_text(
        json.dumps(_with_pairs(described), indent=1) + "\n", "utf-8"
    )
    return described


def _with_pairs(value: Any) -> Any:
    if isinstance(value, dict):
        own = {key: _with_pairs(each) for key, each in value.items()}
        return own if all(isinstance(key, str) for key in own) else {_PAIRS: list(own.items())}
    return list(map(_with_pairs, value)) if isinstance(value, list) else value


def _from_pairs(value: dict[str, Any]) -> dict:
    return dict(value[_PAIRS]) if value.keys() == {_PAIRS} else value


def exported_folder(path: Path) -> Path | None:
    names = (EXPORTED_WEIGHTS, EXPORTED_CONFIG)
    if path.name in names and path.is_file():
        return path.parent
    has_export = path.is_dir() and any((path / name).exists() for name in names)
    return path if has_export and not (path / CHECKPOINT).exists() else None


def read_exported(folder: Path) -> dict[str, Any]:
    """As a checkpoint, with no optimizer."""
    import safetensors.torch

    described = _read_description(folder / EXPORTED_CONFIG)
    data = _read_bytes(folder / EXPORTED_WEIGHTS)
    if hashlib.sha256(data).hexdigest() != described["weights_sha256"]:
        is_pointer = data.startswith(b"version https://git-lfs")
        cure = "It is a Git LFS pointer: run `git lfs pull`." if is_pointer else "Fetch it again."
        raise DamagedCheckpoint(
            f"{folder / EXPORTED_WEIGHTS} does not match the checksum in {EXPORTED_CONFIG}. {cure}"
        )
    try:
        weights = safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise DamagedCheckpoint(f"{folder / EXPORTED_WEIGHTS} is damaged ({error}).") from error
    if withheld := described.get("withheld"):
        log.warning(
            "%s was exported without %s, as secret or pointing into its author's machine. Set "
            "your own if the environment needs it.",
            *(folder, ", ".join(map(str, withheld))),
        )
    state = {"model": weights, "progress": described["progress"]}
    state |= {key: described[key] for key in ("spaces", "wrapper_statistics") if key in described}
    return {"learner_state": state, "flags": described["flags"], "seal": described.get("seal")}


def _read_description(path: Path) -> dict[str, Any]:
    try:
        described = json.loads(_read_bytes(path), object_hook=_from_pairs)
    except (ValueError, TypeError, RecursionError) as error:
        raise DamagedCheckpoint(f"{path} is damaged: it is not JSON ({error}).") from error
    version = described.get("elasticrl_export_format") if isinstance(described, dict) else None
    if not isinstance(version, int):
        raise DamagedCheckpoint(f"{path} was not written by `elasticrl export`.")
    if version > EXPORT_FORMAT:
        raise UserError(
            f"{path} has export format {version}, and this elasticrl reads up to "
            f"{EXPORT_FORMAT}. Upgrade elasticrl."
        )
    for key, kind in (("flags", dict), ("progress", dict), ("weights_sha256", str)):
        if not isinstance(described.get(key), kind):
            raise DamagedCheckpoint(f"{path} is damaged: it lacks '{key}'.")
    return described


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. "
            f"An exported folder holds {EXPORTED_WEIGHTS} and {EXPORTED_CONFIG}."
        ) from error
