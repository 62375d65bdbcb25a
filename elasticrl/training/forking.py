"""Begins a new run from another run's checkpoint, with its optimizer and its counters."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from elasticrl.checkpoint.fencing import write_fenced
from elasticrl.checkpoint.folder import history_files, load_newest, read_header, why_unwritten
from elasticrl.checkpoint.format import (
    Checkpoint,
    contents,
    progress_of,
    read_checkpoint,
    serialised,
)
from elasticrl.cluster import create_uid
from elasticrl.config import Config, load_config
from elasticrl.config.overrides import key_of
from elasticrl.config.yaml_files import as_written
from elasticrl.errors import UserError
from elasticrl.files import CHECKPOINT, on_disk, replacing
from elasticrl.saved import config_of
from elasticrl.training.assembly import assemble

log = logging.getLogger(__name__)

#: In a fork's folder: its settings, as a config that any command takes.
CONFIG = "config.yaml"
#: A fork takes these from neither its parent nor the peer that made it.
_OF_ONE_PEER = ("connect", "advertise_host", "local_name", "localdir")


def fork(source: Path, savedir: Path, overrides: Sequence[str]) -> Path:
    """Returns the fork's config file. One that is there already takes only the settings."""
    torch.set_num_threads(1)  # a process that has started torch's threads cannot be forked
    if any(key_of(each) == "savedir" for each in overrides):
        raise UserError(f"The fork goes to {savedir}: leave savedir out of the settings.")
    source = source / CHECKPOINT if (source / CHECKPOINT).is_file() else source
    file, latest = on_disk(savedir) / CONFIG, savedir / CHECKPOINT
    if latest.exists() or history_files(savedir):
        parent = (read_header(latest) or {}).get("learner_state", {}).get("parent") or {}
        # Training has moved `./latest` from the parent to the fork.
        is_same = parent.get("checkpoint") == str(source) or source.is_relative_to(savedir)
        if not (parent and is_same and file.exists()):
            raise UserError(f"{savedir} holds another run. Give the fork a new folder.")
        config = load_config(file.name, str(file.parent), overrides)
        if _settings(config) != file.read_bytes():
            assemble(config, load_newest(savedir), torch.device("cpu"))  # they must fit
            with _writing_to(savedir), replacing(file) as stream:
                stream.write(_settings(config))
        log.info("%s was forked at %s steps, and goes on.", savedir, f"{parent['steps']:,}")
        return file

    checkpoint = read_checkpoint(source)
    state, progress = checkpoint["learner_state"], progress_of(checkpoint)
    if "optimizer" not in state:
        raise UserError(f"{source} has no optimizer. Train with warmstart_from_path={source}.")
    config = _configured(checkpoint, savedir, overrides)
    if progress.steps >= config.total_steps:
        raise UserError(
            f"{source} has {progress.steps:,} steps, and a fork goes on counting from there. "
            "Give it a total_steps above that."
        )
    replica = assemble(config, (source, checkpoint), torch.device("cpu")).replica
    parent = {key: getattr(progress, key) for key in ("run_id", "version", "steps")}
    replica.books.parent = {"checkpoint": str(source)} | parent
    replica.books.num_previous_leaders = 0
    own = dataclasses.replace(progress, run_id=create_uid(), lineage=create_uid())
    forked = serialised(contents(replica.learner_state(own), config.to_flags()))
    with _writing_to(savedir):
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as stream:
            stream.write(_settings(config))
        write_fenced(latest, forked, latest.exists)
    log.info("Forked %s at %s steps. Its settings are in %s", source, f"{progress.steps:,}", file)
    return file


def _settings(config: Config) -> bytes:
    flags = config.to_flags()
    return as_written({key: flags[key] for key in flags if key not in _OF_ONE_PEER}).encode()


@contextlib.contextmanager
def _writing_to(savedir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(why_unwritten(savedir, error)) from error


def _configured(checkpoint: Checkpoint, savedir: Path, overrides: Sequence[str]) -> Config:
    inherited = config_of(checkpoint).to_flags() | {"group": savedir.name, "savedir": str(savedir)}
    with tempfile.TemporaryDirectory() as folder:
        written = {key: value for key, value in inherited.items() if key not in _OF_ONE_PEER}
        Path(folder, CONFIG).write_text(as_written(written), encoding="utf-8")
        return load_config(CONFIG, folder, overrides)
