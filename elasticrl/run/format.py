"""What a checkpoint holds, and how ours and hihack's are read. Nothing in them is run."""

import dataclasses
import io
import pickle
import time
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

import xxhash

from elasticrl.cluster.progress import Progress
from elasticrl.errors import DamagedCheckpoint, MissingCheckpoint, UserError, cause_of
from elasticrl.files import Spool, is_url
from elasticrl.nest import leaves
from elasticrl.run.exported import exported_folder, read_exported
from elasticrl.run.header import without_tensors
from elasticrl.run.retrying import patiently
from elasticrl.run.seal import seal_of

if TYPE_CHECKING:  # tables and figures read headers, and never load torch
    from torch import Tensor, nn

T = TypeVar("T")

FORMAT = 1
_BLOCK_BYTES = 4 << 20
Checkpoint = dict[str, Any]
_MAPPINGS = ("model", "optimizer", "progress", "global_stats", "addons", "experiment")


@dataclasses.dataclass
class Bookkeeping:
    """Passed on with the state, though each peer keeps it by its own clock."""

    train_time: float = 0.0
    last_checkpoint: float = 0.0
    last_checkpoint_history: float = 0.0
    num_previous_leaders: int = 0
    #: Of a fork: the `checkpoint` that it began from, with its `run_id`, `version` and `steps`.
    parent: dict[str, Any] | None = None
    #: The running statistics of one environment's wrappers.
    wrapper_statistics: dict[str, Any] | None = None


def read_file(path: Path, *, header_only: bool = False) -> Checkpoint:
    """`format`, `learner_state`, `flags`, `seal`, `time` and its `path`, from any layout.

    An exported folder gives a `learner_state` with no optimizer. With `header_only`, a
    checkpoint file's tensors are neither read nor verified.
    """
    try:
        return patiently(lambda: _read(path, header_only), "read", path)
    except OSError as error:
        kind = UserError if isinstance(error, PermissionError) else MissingCheckpoint
        cause = "No such file" if isinstance(error, FileNotFoundError) else cause_of(error)
        raise kind(f"Cannot read {error.filename or path}: {cause}. Check the path.") from error


class _Watched(io.RawIOBase):
    """Remembers a failed read, which zipfile and torch would report as a damaged file."""

    def __init__(self, file: IO[bytes]) -> None:
        self.failure: Exception | None = None
        self._file = file

    def read(self, size: int = -1) -> bytes:
        return self._watch(self._file.read, size)

    def readinto(self, buffer: Any) -> int:
        return self._watch(self._file.readinto, buffer)  # type: ignore[attr-defined]

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if offset < 0:  # a damaged file may lead before its start, which is no I/O error
            offset, whence = max(0, self._watch(self._file.seek, 0, whence) + offset), 0
        return self._watch(self._file.seek, min(offset, 1 << 40), whence)

    def tell(self) -> int:
        return self._file.tell()

    def _watch(self, call: Callable[..., T], *arguments: Any) -> T:
        try:
            return call(*arguments)
        except Exception as error:
            self.failure = error
            raise


def _read(path: Path, header_only: bool) -> Checkpoint:
    if folder := exported_folder(path):
        return _in_current_layout({"format": FORMAT} | read_exported(folder), folder)
    # One descriptor for both reads, as the leader may replace the file at any time.
    with path.open("rb", **{"block_size": _BLOCK_BYTES} if is_url(path) else {}) as file:  # type: ignore[call-overload]
        watched = _Watched(file)
        try:
            return _in_current_layout(_parsed(watched, path, header_only), path)
        finally:
            if watched.failure:
                raise watched.failure


def _parsed(file: Any, path: Path, header_only: bool) -> Any:
    try:
        archive = zipfile.ZipFile(file)
        if header_only:
            return without_tensors(archive)
        import torch

        _verify(archive)
        file.seek(0)
        return torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DamagedCheckpoint(
            f"{path} is damaged, or holds objects other than tensors and plain data, "
            "which are never loaded."
        ) from error
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise DamagedCheckpoint(f"{path} is damaged or not a checkpoint ({cause}).") from error


def _verify(archive: zipfile.ZipFile) -> None:
    """torch never looks at the checksums, but reading a part through zipfile does."""
    for part in archive.infolist():
        with archive.open(part) as stream:
            while stream.read(_BLOCK_BYTES):
                pass


def _in_current_layout(loaded: Any, path: Path) -> Checkpoint:
    version = loaded.get("format", 0) if isinstance(loaded, dict) else 0
    if type(version) is not int or version < 0:
        raise DamagedCheckpoint(f"{path} is not a checkpoint: its format is {version!r:.40}.")
    if version > FORMAT:
        raise UserError(
            f"{path} has checkpoint format {loaded['format']}, and this elasticrl reads up to "
            f"{FORMAT}. Upgrade elasticrl."
        )
    # hihack's published checkpoints keep the model at the top level.
    state = loaded.get("learner_state", loaded) if isinstance(loaded, dict) else None
    if not isinstance(state, dict) or "model" not in state or "flags" not in loaded:
        raise DamagedCheckpoint(f"{path} is not a checkpoint: it lacks a model or its flags.")
    _check_parts(state, loaded["flags"], path)
    about = {key: loaded.get(key) for key in ("flags", "seal", "time")}
    return {"format": version, "learner_state": state, **about, "path": path}


def _check_parts(state: dict[str, Any], flags: Any, path: Path) -> None:
    mappings = {"flags": flags, "env": flags.get("env", {}) if isinstance(flags, dict) else {}}
    mappings |= {key: state[key] for key in _MAPPINGS if key in state}
    mappings |= {key: state[key] for key in ("spaces", "wrapper_statistics") if state.get(key)}
    if isinstance(optimizer := state.get("optimizer"), dict):
        groups = optimizer.get("param_groups")
        mappings["optimizer's state"] = optimizer.get("state")
        mappings["optimizer's first group"] = groups[0] if groups and type(groups) is list else None
    for key in ("global_stats", "addons"):
        entries = state[key].items() if isinstance(state.get(key), dict) else ()
        mappings |= {f"{key}/{name}": entry for name, entry in entries}
    for name, part in mappings.items():
        if not isinstance(part, dict):
            raise DamagedCheckpoint(
                f"{path} is not a checkpoint: its '{name}' is {part!r:.40}, not a mapping."
            )
    for key, default in dataclasses.asdict(Bookkeeping()).items():
        if default is not None and not isinstance(state.get(key, default), int | float):
            raise DamagedCheckpoint(f"{path} is damaged: its '{key}' is {state[key]!r:.40}.")
    usual = dataclasses.asdict(Progress())
    for key, value in state.get("progress", {}).items():
        if type(value) is not type(usual.get(key)):
            raise DamagedCheckpoint(f"{path} is damaged: its progress has {key}={value!r:.40}.")


def contents(
    learner_state: dict[str, Any], flags: dict[str, Any], *, sealed: bool = True
) -> Checkpoint:
    """`sealed` vouches for all code that `flags` name."""
    about = {"flags": flags, "seal": seal_of(flags) if sealed else None, "time": time.time()}
    return {"format": FORMAT, "learner_state": learner_state, **about}


def serialised(checkpoint: Checkpoint) -> Spool:
    """A copy that later updates leave alone, and that another thread can write out."""
    import torch

    size = sum(getattr(leaf, "nbytes", 0) for leaf in leaves(checkpoint["learner_state"]))
    return Spool.of(partial(torch.save, {k: v for k, v in checkpoint.items() if k != "path"}), size)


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


def position(checkpoint: Checkpoint) -> tuple[int, int]:
    """Later checkpoints of a run compare greater."""
    progress = progress_of(checkpoint)
    return progress.steps, progress.version


def misfit(model: "nn.Module", weights: Mapping[str, "Tensor"]) -> str | None:
    """Why `weights` are not this model's, in a few words; None if they are."""
    import torch

    own = model.state_dict()
    for name, tensor in weights.items():
        if name not in own:
            return f"the model has no '{name}'"
        if not torch.is_tensor(tensor):
            if torch.is_tensor(own[name]):
                return f"'{name}' is no tensor there"
        elif own[name].shape != tensor.shape:
            return f"'{name}' is {list(tensor.shape)} there and {list(own[name].shape)} here"
    missing = [name for name, _ in model.named_parameters() if name not in weights]
    return f"it lacks '{missing[0]}'" if missing else None
