"""Writes a policy as a folder that holds no pickle: weights, settings and a model card."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from elasticrl import __version__
from elasticrl.cluster import Progress
from elasticrl.errors import UserError
from elasticrl.files import CHECKPOINT
from elasticrl.saved import Agent
from elasticrl.sharing.card import model_card
from elasticrl.sharing.flags import public_flags
from elasticrl.sharing.video import FORMATS
from elasticrl.weights import EXPORT_FORMAT, EXPORTED_CONFIG, EXPORTED_WEIGHTS

CARD = "README.md"
REPLAYS = tuple(f"replay.{kind}" for kind in FORMATS)
#: Every name that an export may have.
FILES = (EXPORTED_WEIGHTS, *REPLAYS, CARD, EXPORTED_CONFIG)


@contextlib.contextmanager
def drafting(folder: Path, overwrite: bool = False) -> Iterator[Path]:
    """An empty folder, whose files go into `folder` only if the block ends well."""
    if os.path.exists(folder / CHECKPOINT):
        raise UserError(f"{folder} is a run's own folder. Export into another one.")
    taken = [name for name in FILES if os.path.lexists(folder / name)]
    if taken and not overwrite:
        raise UserError(
            f"{folder} already has {', '.join(taken)}. Choose another folder, or add --overwrite."
        )
    is_new = not os.path.lexists(folder)
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        draft = tempfile.TemporaryDirectory(prefix=".export-", dir=folder)
    try:
        with draft:
            yield Path(draft.name)
            with _writing(folder):
                for name in FILES:
                    if (file := Path(draft.name, name)).exists():
                        file.replace(folder / name)
                    else:
                        (folder / name).unlink(missing_ok=True)  # another policy's replay
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()  # only if it is empty


def write_export(
    agent: Agent,
    progress: Progress,
    evaluation: dict[str, Any],
    folder: Path,
    license_id: str | None = None,
) -> list[str]:
    """`evaluation` is a summary of returns, with its `seed` and `greedy`. The card shows any
    replay that is already in `folder`. Returns the settings that were held back.
    """
    weights = _as_safetensors(agent)
    flags, withheld = public_flags(agent.config)
    described = {
        "elasticrl_export_format": EXPORT_FORMAT,
        "elasticrl_version": __version__,
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
        "parameters": sum(parameter.numel() for parameter in agent.model.parameters()),
        "progress": {"version": progress.version, "steps": progress.steps},
        "replay": next((name for name in REPLAYS if (folder / name).exists()), None),
        "withheld": withheld,
        "flags": flags,
        "evaluation": evaluation,
    }
    with _writing(folder):
        (folder / EXPORTED_WEIGHTS).write_bytes(weights)
        (folder / EXPORTED_CONFIG).write_text(json.dumps(described, indent=1) + "\n", "utf-8")
        (folder / CARD).write_text(model_card(agent.config, described, license_id), "utf-8")
    return withheld


def _as_safetensors(agent: Agent) -> bytes:
    tensors = {}
    for name, value in agent.model.state_dict().items():
        if not isinstance(value, torch.Tensor):
            raise UserError(f"The model's '{name}' is not a tensor, so safetensors cannot hold it.")
        tensors[name] = value.cpu().contiguous().clone()  # the format refuses shared memory
    return safetensors.torch.save(tensors, {"format": "pt"})


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from error
