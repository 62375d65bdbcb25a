"""Errors that end a command with one message and no traceback."""

import difflib
import importlib
import logging
from collections.abc import Iterable
from types import ModuleType


class RunError(RuntimeError):
    """The run cannot go on. The message names the cause and the cure."""

    exit_status = 1


class UserError(RunError):
    """The user's input is at fault: a setting, an address, a file."""

    exit_status = 2


class StorageError(RunError):
    """The storage has kept failing, in a way that may pass."""


class MissingCheckpoint(UserError):
    """There is no such file."""


class DamagedCheckpoint(UserError):
    """The file is there, but its bytes are not a whole checkpoint."""


def suggestion(name: str, valid: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest valid name; or nothing."""
    nearest = difflib.get_close_matches(name, list(valid), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def cause_of(error: Exception) -> str:
    return (str(getattr(error, "strerror", None) or error) or type(error).__name__).rstrip(".")


def unwritable_savedir(folder: object, error: Exception) -> UserError:
    return UserError(
        f"Cannot write to {folder}: {cause_of(error)}. "
        "Set savedir to a folder that you can write to, on a disk with free space."
    )


def require_positive(config: object, *keys: str, or_zero: bool = False) -> None:
    """Refuse settings that are not above zero. One that is null or "auto" passes."""
    for key in keys:
        value = getattr(config, key)
        if isinstance(value, int | float) and not (value >= 0 if or_zero else value > 0):
            raise UserError(f"{key} must be {'0 or more' if or_zero else 'above 0'}, not {value}.")


def require_choice(key: str, value: str | None, valid: tuple[str, ...]) -> None:
    if value is not None and value not in valid:
        raise UserError(
            f"{key} must be {' or '.join(valid)}, not '{value}'.{suggestion(value, valid)}"
        )


def require_between(config: object, low: float, high: float, *keys: str) -> None:
    """Refuse settings outside the closed range."""
    for key in keys:
        if not low <= (value := getattr(config, key)) <= high:
            raise UserError(f"{key} must be between {low} and {high}, not {value}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs the '{extra}' extra ({error}). "
            f"Install it from the elasticrl checkout with: pip install -e '.[{extra}]'"
        ) from error


def import_compiled(module: str, otherwise: str) -> ModuleType | None:
    """Import one of our compiled modules, or warn of what happens `otherwise`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        logging.getLogger(__name__).warning(
            "%s (%s). Reinstall elasticrl with a C++ compiler at hand.", otherwise, error
        )
        return None
