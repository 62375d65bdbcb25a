"""Chooses a peer's device. A job that was given a GPU never falls back to the CPU."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any, cast

import torch

from elasticrl.errors import RunError, UserError

log = logging.getLogger(__name__)

_GRANTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE", "CUDA_VISIBLE_DEVICES")
_NONE_VISIBLE = ("", "-1", "NoDevFiles")


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings(record=True) as said:  # torch only warns of a failing driver
        warnings.simplefilter("always")
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus:
        return _without_gpu(name, " ".join(str(each.message) for each in said))
    # The tasks of one srun may all see all of the node's GPUs.
    own = int(os.environ.get("SLURM_LOCALID", "0")) % gpus
    index = int(name.partition(":")[2] or own)
    if index >= gpus:
        raise UserError(f"device={name}, but torch sees only {gpus} GPU(s). Use device=auto.")
    _try_out(device := torch.device("cuda", index))
    return device


@contextlib.contextmanager
def multiplying_in_tf32(is_allowed: bool) -> Iterator[None]:
    """torch's older switches set its newer ones too, but cannot be read once those were set."""
    matmul, cudnn = cast(Any, torch.backends.cuda.matmul), cast(Any, torch.backends.cudnn)
    before = {each: each.fp32_precision for each in (matmul, cudnn.conv, cudnn.rnn)}
    try:
        matmul.allow_tf32 = cudnn.allow_tf32 = is_allowed
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = (
            before[each] == "tf32" for each in (matmul, cudnn.conv)
        )
        for each, was in before.items():
            each.fp32_precision = was


def _without_gpu(name: str, said: str) -> torch.device:
    """A torch without CUDA fails on every node. A driver may fail on this one alone."""
    has_cuda = torch.version.cuda is not None
    cause = " ".join(said.split()) or "the driver shows none"
    cause = cause if has_cuda else f"torch {torch.__version__} was built without CUDA"
    if name != "auto":
        raise UserError(
            f"device={name}, but torch sees no GPU: {cause}. Use device=cpu or device=auto."
        )
    if grant := _grant():
        raise (RunError if has_cuda else UserError)(
            f"This job was given a GPU ({grant}), and torch cannot use it: {cause}. "
            "To train without it, set device=cpu."
        )
    if os.path.exists("/dev/nvidia0") and "CUDA_VISIBLE_DEVICES" not in os.environ:
        log.warning("This machine has a GPU, and the CPU is used, since %s.", cause)
    return torch.device("cpu")


def _grant() -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _NONE_VISIBLE:
        return None
    # In the others, 0 names the first GPU.
    granted = (n for n in _GRANTS if os.environ.get(n) and (n, os.environ[n]) != (_GRANTS[2], "0"))
    return next((f"{name}={os.environ[name]}" for name in granted), None)


def _try_out(device: torch.device) -> None:
    """torch may see a GPU that it has no code for, or that another process holds alone."""
    try:
        torch.cuda.set_device(device)
        torch.ones(8, 8, device=device).square().sum().item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if "no kernel image" in cause:
            major, minor = torch.cuda.get_device_capability(device)
            raise UserError(
                f"This torch has no code for {device}, which is sm_{major}{minor}. It has: "
                f"{' '.join(torch.cuda.get_arch_list())}. Volta and older need its CUDA 12.6 build."
            ) from error
        raise RunError(f"{device} cannot be used: {cause}") from error
