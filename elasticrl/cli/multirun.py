"""`--multirun`: Hydra's own sweeper and launchers, with our peer as the job."""

import argparse
import functools
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from hydra.errors import HydraException
from omegaconf import DictConfig

from elasticrl.cli.lifetime import Train, run_until_stopped
from elasticrl.cli.pinning import literal
from elasticrl.cli.settings import config_from
from elasticrl.config.limits import check_override
from elasticrl.config.loading import NAMING_KEYS
from elasticrl.config.overrides import quoted
from elasticrl.errors import UserError
from elasticrl.signals import LEAVE_SIGNALS


def run_all(args: argparse.Namespace, train: Train) -> int:
    """Hydra sees only its own settings and the swept ones; each job loads the rest as usual."""
    for_hydra = [
        word for word in args.overrides if word.lstrip("+").startswith(("hydra.", "hydra/"))
    ]
    sweeps = {key: values for key, values in map(_sweep, args.overrides) if values}
    sweeps = {key: values for key, values in sweeps.items() if not key.startswith("hydra")}
    fixed = [w for w in args.overrides if w not in for_hydra and _sweep(w)[0] not in sweeps]
    base = argparse.Namespace(**vars(args) | {"overrides": fixed})
    # A swept component may be what declares another key.
    named = [f"{key}={values[0]}" for key, values in sweeps.items() if key in NAMING_KEYS]
    for key, values in sweeps.items():
        for value in values:
            config_from(base, *named, f"{key}={value}")  # refuse a mistake before any job starts

    unswept = config_from(base, *named).savedir
    folder = Path(unswept, "multirun")
    choices = [f"+choice{n}=range({len(values)})" for n, values in enumerate(sweeps.values())]
    sys.argv[1:] = ["--multirun", f"hydra.sweep.dir={quoted(str(folder))}", *for_hydra, *choices]

    @functools.wraps(run_all)  # Hydra names the job after the function's module
    def job(chosen: DictConfig) -> None:
        GlobalHydra.instance().clear()  # so that the job can compose a config of its own
        picks = [
            f"{key}={values[chosen[f'choice{n}']]}"
            for n, (key, values) in enumerate(sweeps.items())
        ]
        overrides = [*fixed, *picks, *_own_savedir(base, picks, unswept)]
        _run_one(argparse.Namespace(**vars(base) | {"overrides": overrides}), train)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra turns every error into a traceback and status 1
    try:
        hydra.main(version_base=None, config_path=None)(job)()
    except HydraException as error:
        cause = " ".join(str(error).partition("Config search path")[0].split())
        raise UserError(f"Hydra cannot launch this: {cause}") from error
    return 0


def _run_one(args: argparse.Namespace, train: Train) -> None:
    handlers = {number: signal.getsignal(number) for number in LEAVE_SIGNALS}
    finished = True
    try:
        finished = run_until_stopped(functools.partial(train, args))
    finally:
        if finished:  # or failed: either way the sweep goes on
            for number, handler in handlers.items():
                signal.signal(number, handler)
    if not finished:
        # To return would start the sweep's next job, and tell submitit that this one is done.
        sys.exit(0)


def _sweep(override: str) -> tuple[str, list[str]]:
    """The key, and its values if it has several."""
    key, _, text = override.lstrip("+").partition("=")
    check_override(key, text)
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        return key, []
    is_finite = parsed.is_sweep_override() and parsed.is_discrete_sweep()
    if is_finite and re.fullmatch(r"[\w.:+-]+(,[\w.:+-]+)+", text):
        return key, text.split(",")  # as they were typed: Hydra would make 1.1 of 1.10
    return key, list(map(str, parsed.sweep_iterator(_spelled))) if is_finite else []


def _spelled(value: Any) -> Any:
    """Text goes as it is, since Hydra's spelling would escape the colon of module:Class."""
    return value if isinstance(value, str) else Transformer.str(value)


def _own_savedir(base: argparse.Namespace, picks: list[str], unswept: str) -> list[str]:
    """Jobs that connect to a broker are peers of one run. Others would resume each other's."""
    config = config_from(base, *picks)
    if config.connect or not picks or config.savedir != unswept:
        return []
    name = ",".join(picks).replace("/", "_")
    savedir, group = Path(config.savedir, name), f"{config.group}-{name}"
    return [literal("savedir", str(savedir)), literal("group", group)]
