"""Plays games and stores each in a folder of its own, laid out as NLE's dataset tools expect."""

import errno
import itertools
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from elasticrl.errors import UserError
from elasticrl.nethack.config import GameConfig
from elasticrl.nethack.dataset.ttyrec import Scan, scan_file
from elasticrl.nethack.dataset.xlogfile import TRAIT_FIELDS, read_xlogfile
from elasticrl.nethack.environment import nethack_factory

#: Chooses an action from an observation, the reward that led to it, and whether it is the first.
Player = Callable[[dict[str, np.ndarray], float, bool], int]


class Recorded(NamedTuple):
    path: Path
    frames: int
    score: int


def record_games(
    out: Path,
    *,
    episodes: int,
    seed: int | None = None,
    player: Player | None = None,
    num_actions: int | None = None,
    task: str = "challenge",
    config: GameConfig | None = None,
    max_episode_steps: int | None = None,
    kwargs: dict[str, Any] | None = None,
) -> Iterator[Recorded]:
    """Yields each game once it is in place. What `out` already holds is kept.

    With no `player`, actions are uniformly random. `num_actions` is how many the player knows.
    """
    rng = np.random.default_rng(None if seed is None else seed % 2**63)
    numbers = itertools.count(1)
    for _ in range(episodes):
        # NLE holds the xlogfile's path in a short buffer, and an interrupted game should not
        # reach `out`: so games are played elsewhere.
        with tempfile.TemporaryDirectory(prefix="elasticrl-record-") as scratch:
            options = {**(kwargs or {}), "savedir": scratch, "save_ttyrec_every": 1}
            create = nethack_factory(task, config or GameConfig(), max_episode_steps, options)
            with create() as env, warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*smooth quitting")  # See _ensure_logged.
                if num_actions not in (None, len(env.actions)):
                    raise UserError(
                        f"The agent knows {num_actions} actions, but the task '{task}' has "
                        f"{len(env.actions)}. Choose a task like the one it was trained on."
                    )
                _make_folder(out)
                summary = _play(env, player, rng)
            (ttyrec,) = Path(scratch).glob("*.bz2")
            (xlogfile,) = Path(scratch).glob("*.xlogfile")
            scan = scan_file(ttyrec)
            score = _ensure_logged(xlogfile, ttyrec, scan, summary)
            yield Recorded(
                _store((ttyrec, xlogfile), out, numbers) / ttyrec.name, scan.frames, score
            )


def _play(env: Any, player: Player | None, rng: np.random.Generator) -> dict[str, int]:
    observation, _ = env.reset(seed=int(rng.integers(2**63)))
    reward, first = 0.0, True
    while True:
        action = player(observation, reward, first) if player else rng.integers(len(env.actions))
        observation, reward, terminated, truncated, summary = env.step(int(action))
        if terminated or truncated:
            return summary
        first = False


def _ensure_logged(xlogfile: Path, ttyrec: Path, scan: Scan, summary: dict[str, int]) -> int:
    """Returns the logged score. NetHack logs no game that it could not quit, as from a menu."""
    if outcome := read_xlogfile(xlogfile)["outcomes"].get(ttyrec.name):
        return outcome["score"] or 0
    traits = scan.character.title().split("-") if scan.character else ()
    fields = {
        "points": summary["score"],
        "deathlev": summary["depth"],
        **dict(zip(TRAIT_FIELDS, traits, strict=False)),
        "name": "Agent",
        "death": "aborted",
        "turns": summary["turns"],
        "ttyrecname": ttyrec.name,  # NLE's indexer needs it to come last.
    }
    xlogfile.write_text("\t".join(f"{key}={value}" for key, value in fields.items()) + "\n")
    return summary["score"]


def _make_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cannot_write(out, error) from error


def _store(files: tuple[Path, ...], out: Path, numbers: Iterator[int]) -> Path:
    """Move the files, all at once, into the first free numbered folder. Others may record too."""
    staging = out / f".{uuid.uuid4().hex}.partial"
    try:
        staging.mkdir()
        for file in files:
            shutil.copyfile(file, staging / file.name)
        while True:
            folder = out / f"{next(numbers):06d}"
            try:
                return staging.rename(folder)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                    raise
    except OSError as error:
        raise _cannot_write(out, error) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _cannot_write(out: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write games to {out}: {error.strerror}. Choose another folder.")
