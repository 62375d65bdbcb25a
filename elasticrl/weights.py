"""Reads checkpoint files, ours and hihack's, and loads their weights into a model."""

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

FORMAT = 1
Checkpoint = dict[str, Any]


class DamagedCheckpoint(UserError):
    """The file is there, but its bytes are not a whole checkpoint."""


def read_checkpoint(path: str | os.PathLike[str], *, header_only: bool = False) -> Checkpoint:
    """`{"format", "learner_state", "flags"}`, from any layout; a run's folder means its newest.

    With `header_only`, tensors are neither read nor verified.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        path /= "checkpoint.tar"
    try:
        # One descriptor for both reads, as the leader may replace the file at any time.
        with path.open("rb") as file:
            if not header_only and (bad := zipfile.ZipFile(file).testzip()):
                raise zipfile.BadZipFile(f"the checksum of its part '{bad}' is wrong")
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
