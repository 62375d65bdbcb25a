"""Whether a command goes on with the run in its folder, or means another experiment."""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from elasticrl.errors import UserError
from elasticrl.run.identity import Change, Identity

_NEW_RUN = "For a new run, add group=NAME, or savedir=FOLDER if you set that."


def differences(then: Mapping[str, Any], now: Mapping[str, Any], steps: int = 0) -> list[Change]:
    keys = (key for key in {**then, **now} if then.get(key) != now.get(key))
    return [Change(steps, key, then.get(key), now.get(key)) for key in keys]


def renamings(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[Change]:
    """Of what names an experiment. A command that gives no seed takes the run's."""
    changes = (each for each in differences(then, now) if (each.key, each.now) != ("seed", None))
    return [each for each in changes if not _has_left_its_script(each)]


def _has_left_its_script(change: Change) -> bool:
    module, _, name = str(change.was).partition(":")
    return module == "__main__" and str(change.now).endswith(f":{name}")


def require_same_experiment(savedir: Path, changes: Sequence[Change]) -> None:
    if changes:
        raise UserError(
            f"{savedir} holds another experiment ({_listed(changes)}). {_NEW_RUN} "
            f"{_forking(savedir, changes)}"
        )


def require_same_spaces(savedir: Path, run: Identity, spaces: Mapping[str, str]) -> None:
    """A checkpoint from before spaces were recorded passes."""
    require_same_experiment(savedir, differences(run.spaces or spaces, spaces))


def require_same_settings(savedir: Path, changes: Sequence[Change]) -> None:
    """Of a finished run: a loop that forgot to change the folder must not get it many times."""
    if changes:
        raise UserError(
            f"{savedir} holds a finished run with other settings ({_listed(changes)}). {_NEW_RUN} "
            "To train this one on with the new settings, raise total_steps."
        )


def has_only_moved(change: Change, savedir: Path) -> bool:
    """Of a setting that names a file. Training moves `./latest` to the run's own folder, too."""
    if not (change.was and change.now):
        return False
    is_gone = "://" not in change.was and not os.path.exists(change.was)
    return is_gone or Path(change.now).is_relative_to(str(savedir))


def _listed(changes: Sequence[Change]) -> str:
    return ", ".join(map(str, changes))


def _forking(savedir: Path, changes: Sequence[Change]) -> str:
    words = [f"{each.key}={each.now}" for each in changes if each.key in ("seed", "algorithm")]
    if len(words) < len(changes):
        return f"It can begin from these weights, if they fit: warmstart_from_path={savedir}"
    command = shlex.join(["elasticrl", "fork", str(savedir), "NEW_SAVEDIR", *words])
    return f"To branch off from this one: {command}"
