"""Reads checkpoint files, ours and hihack's, and exported folders. Nothing in them is run."""

import hashlib
import json
import logging
import os
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from elasticrl.errors import UserError
from elasticrl.files import CHECKPOINT

log = logging.getLogger(__name__)

FORMAT = 1
EXPORT_FORMAT = 1
EXPORTED_WEIGHTS = "model.safetensors"
EXPORTED_CONFIG = "config.json"
Checkpoint = dict[str, Any]


class DamagedCheckpoint(UserError):
    """The file is there, but its bytes are not a whole checkpoint."""


def read_checkpoint(path: str | os.PathLike[str], *, header_only: bool = False) -> Checkpoint:
    """`{"format", "learner_state", "flags"}`, from any layout; a run's folder means its newest.

    An exported folder gives a `learner_state` with no optimizer. With `header_only`, a
    checkpoint file's tensors are neither read nor verified.
    """
    path = Path(path).expanduser()
    if folder := _exported_folder(path):
        return _read_export(folder)
    if os.path.isdir(path):
        path /= CHECKPOINT
    try:
        # One descriptor for both reads, as the leader may replace the file at any time.
        with path.open("rb") as file:
            _verify(zipfile.ZipFile(file), header_only)
            file.seek(0)
            loaded = torch.load(file, "meta" if header_only else "cpu", weights_only=True)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except pickle.UnpicklingError as error:
        raise DamagedCheckpoint(
            f"{path} is damaged, or holds objects other than tensors and plain data, "
            "which are never loaded."
        ) from error
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise DamagedCheckpoint(f"{path} is damaged or not a checkpoint ({cause}).") from error
    return _in_current_layout(loaded, path)


def _verify(archive: zipfile.ZipFile, header_only: bool) -> None:
    """torch never looks at the checksums, but reading a part through zipfile does."""
    for part in archive.infolist():
        if part.filename.endswith(".pkl") or not header_only:
            archive.read(part)


def _in_current_layout(loaded: Any, path: Path) -> Checkpoint:
    if isinstance(loaded, dict) and loaded.get("format", 0) > FORMAT:
        raise UserError(
            f"{path} has checkpoint format {loaded['format']}, and this elasticrl reads up to "
            f"{FORMAT}. Upgrade elasticrl."
        )
    # hihack's published checkpoints keep the model at the top level.
    state = loaded.get("learner_state", loaded) if isinstance(loaded, dict) else None
    if not isinstance(state, dict) or "model" not in state or "flags" not in loaded:
        raise DamagedCheckpoint(f"{path} is not a checkpoint: it lacks a model or its flags.")
    return {"format": loaded.get("format", 0), "learner_state": state, "flags": loaded["flags"]}


def _exported_folder(path: Path) -> Path | None:
    if path.name in (EXPORTED_WEIGHTS, EXPORTED_CONFIG) and os.path.isfile(path):
        return path.parent
    has_export = any(os.path.exists(path / name) for name in (EXPORTED_WEIGHTS, EXPORTED_CONFIG))
    return path if has_export and not os.path.exists(path / CHECKPOINT) else None


def _read_export(folder: Path) -> Checkpoint:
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
            "%s was exported without %s, which pointed into its author's machine. Set your own "
            "if the environment needs it.",
            *(folder, ", ".join(map(str, withheld))),
        )
    state = {"model": weights, "progress": described["progress"]}
    return {"format": FORMAT, "learner_state": state, "flags": described["flags"]}


def _read_description(path: Path) -> dict[str, Any]:
    try:
        described = json.loads(_read_bytes(path))
    except ValueError as error:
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


def read_weights(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A checkpoint's state dict and the settings that it was trained with."""
    checkpoint = read_checkpoint(path)
    return checkpoint["learner_state"]["model"], checkpoint["flags"]


def misfit(model: nn.Module, weights: Mapping[str, Tensor]) -> str | None:
    """Why `weights` are not this model's, in a few words; None if they are."""
    own = model.state_dict()
    for name, tensor in weights.items():
        if name not in own:
            return f"the model has no '{name}'"
        if own[name].shape != tensor.shape:
            return f"'{name}' is {list(tensor.shape)} there and {list(own[name].shape)} here"
    missing = [name for name, _ in model.named_parameters() if name not in weights]
    return f"it lacks '{missing[0]}'" if missing else None
