"""Training from Python, and runs as objects."""

import contextlib
import functools
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from elasticrl.catalog import family_of
from elasticrl.checkpoint.folder import read_header
from elasticrl.checkpoint.format import Checkpoint, contents, read_checkpoint
from elasticrl.config import DEFAULT_CONFIG, Config, load_config
from elasticrl.config.composing import dotted
from elasticrl.errors import UserError
from elasticrl.files import CHECKPOINT, absolute, as_path
from elasticrl.models.contract import Model
from elasticrl.registry import UNIMPORTABLE
from elasticrl.reporting.grid import (
    describe_run,
    differing_keys,
    group_runs,
    require_runs,
    settings_of,
)
from elasticrl.reporting.history import NoRows, read_evaluations, read_history
from elasticrl.reporting.scores import LAST_SHARE, score_groups
from elasticrl.reporting.sink import Row, Sink
from elasticrl.reporting.watchers import Callback, ProgressBar
from elasticrl.saved import Agent, PathLike, config_of, configured_agent
from elasticrl.signals import StopRequest, stop_request
from elasticrl.training.assembly import Assembly
from elasticrl.training.launch import run_peer


class Run:
    """What `train` and `load_run` give. Its weights and its logs are read when first asked for."""

    def __init__(self, savedir: Path, config: Config) -> None:
        #: Its folder.
        self.savedir = savedir
        #: Every setting, as an attribute.
        self.config = config

    @functools.cached_property
    def agent(self) -> Agent:
        """The policy with its environment: `agent.evaluate(100)`, `agent.player()`."""
        return configured_agent(self.config, read_checkpoint(self.savedir), self.savedir)

    @property
    def model(self) -> Model:
        """On the CPU, in evaluation mode."""
        return self.agent.model

    @functools.cached_property
    def metrics(self) -> list[Row]:
        """A flat dict for each log interval, in order of steps, merged over peers and resumes."""
        try:
            return read_history(self.savedir).rows
        except NoRows:
            return []

    @functools.cached_property
    def evaluations(self) -> list[Row]:
        """A flat dict for each periodic evaluation, with the `steps` of the weights it played."""
        return read_evaluations(self.savedir)

    @property
    def parent(self) -> dict[str, Any] | None:
        """Of a fork: its first `checkpoint`, with that one's `run_id`, `version` and `steps`."""
        return _description(self.savedir)["learner_state"].get("parent")

    def __repr__(self) -> str:
        return f"Run({str(self.savedir)!r})"


class Runs(list[Run]):
    """A grid's runs. Its tables are lists of flat dicts, which pandas takes as they are."""

    @property
    def metrics(self) -> list[Row]:
        """The rows of all runs, each after its `run`, its `seed` and the settings that differ."""
        return [own | row for run, own in self._with_settings() for row in run.metrics]

    @property
    def evaluations(self) -> list[Row]:
        """As `metrics`. The seed that an evaluation played with is `eval_seed` here."""
        return [
            own | {("eval_seed" if key == "seed" else key): value for key, value in row.items()}
            for run, own in self._with_settings()
            for row in run.evaluations
        ]

    def table(
        self, metric: str | None = None, *, last: float = LAST_SHARE, by: Sequence[str] = ()
    ) -> list[Row]:
        """What `elasticrl table --format csv` gives: a row for each group of runs, over its seeds.

        Args:
            metric: what is scored. By default the last evaluation, or else the return.
            last: the share of a run's steps, at its end, over which the metric is averaged.
            by: the settings to group by. By default all that differ, but for the seed.
        """
        return score_groups(group_runs([run.savedir for run in self], by), metric, last)

    def _with_settings(self) -> Iterator[tuple[Run, Row]]:
        settings = [settings_of(run.savedir) for run in self]
        keys = [*differing_keys(settings), "seed"]
        for run, own in zip(self, settings, strict=True):
            yield run, {"run": str(run.savedir)} | {key: own.get(key) for key in keys}


def train(
    recipe: PathLike | None = None,
    *,
    callback: Callable[[Row], bool | None] | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Run:
    """Train one peer in this process, resuming whatever `savedir` holds.

    Ctrl-C saves and raises KeyboardInterrupt. Any other signal to leave saves and raises
    SystemExit(0).

    Args:
        recipe: a shipped config's name, or a YAML file.
        callback: called with each row of metrics. If it returns True, the peer saves and stops.
        progress: whether to show a progress bar. By default, in a terminal or a notebook.
        settings: any setting, by its key; `env={"kwargs": ...}` or `**{"env.kwargs.x": 1}` for
            dotted ones. `env`, `model`, `algorithm`, `optimizer` and each of `addons` take a name,
            a class or a function.
    """
    config = _configured(recipe, {"dashboard": False} | settings)
    assemblies: list[Assembly] = []
    with _process_as_it_was(), stop_request() as stop, contextlib.ExitStack() as stack:
        sinks: list[Sink] = [Callback(callback, stop.request)] if callback else []
        if (
            ProgressBar.suits_the_screen() and not config.dashboard
            if progress is None
            else progress
        ):
            sinks.append(ProgressBar(config.total_steps))
        for sink in sinks:
            stack.enter_context(contextlib.closing(sink))
        run_peer(config, stop, sinks, assemblies.append)
    _pass_on(stop)
    if not assemblies:
        return _finished_run(config)
    config, task, replica = assemblies[-1]
    run = Run(as_path(config.savedir), config)
    run.agent = Agent(config, task, replica.runner.model.cpu().eval())
    return run


def load_run(savedir: PathLike, **settings: Any) -> Run:
    """A run, finished or not.

    Args:
        savedir: its folder.
        settings: changes to its own, as `train` takes them. Only `agent` and `model` need the
            environment and the model's class, so pass those that cannot be imported, such as
            lambdas.
    """
    folder = absolute(savedir)
    checkpoint = _description(folder)
    config = config_of(checkpoint, changes=settings)
    for key in checkpoint["flags"].keys() - vars(config).keys():
        if not hasattr(config, key):  # the key of a component that cannot be imported here
            setattr(config, key, checkpoint["flags"][key])
    return Run(folder, config)


def load_runs(folder: PathLike, **settings: Any) -> Runs:
    """Every run in or below `folder`, in order of their paths. `settings` are as `load_run`'s."""
    return Runs(load_run(savedir, **settings) for savedir in require_runs(absolute(folder)))


def _description(savedir: Path) -> Checkpoint:
    """The checkpoint without its tensors; or, before the first is saved, only its flags."""
    if (savedir / CHECKPOINT).exists():
        return read_checkpoint(savedir, header_only=True)
    if meta := describe_run(savedir):
        return contents({}, meta["flags"])
    raise UserError(f"{savedir} holds no run. Give a savedir, such as runs/elasticrl/cartpole.")


def _configured(recipe: PathLike | None, settings: Mapping[str, Any]) -> Config:
    settings = dotted(settings)
    if callable(settings.get("env.name")):  # which makes one environment, whatever the recipe's did
        settings = {"env.vectorized": False} | settings
    if recipe is not None or not any(key.partition(".")[0] == "env" for key in settings):
        return load_config(os.fspath(recipe or DEFAULT_CONFIG), changes=settings)
    first = load_config(None, changes={"model": "auto"} | dict(settings))
    group = re.sub(r"[^\w-]+", "-", re.split(r"[:.]", first.env.name.partition(" ")[0])[-1]).strip(
        "-"
    )
    usual = {"model": family_of(first).default_model, "group": group or "run"}
    return load_config(None, changes=usual | dict(settings))


def _finished_run(config: Config) -> Run:
    """A loop over settings that forgot to change the folder must not get one run many times."""
    savedir = as_path(config.savedir)
    header = read_header(savedir / CHECKPOINT) or read_checkpoint(savedir)
    saved = config_of(header, given=config.given)
    advice = "Give this one its own group or savedir, or call load_run."
    keys = [key for key, role in config.roles().items() if role.export or role.path]
    passed_over = {"total_steps", "savedir", "localdir"}
    passed_over |= saved.model_settings().keys() if config.warmstart_from_path else set()
    changes = config.changes_since(saved, also=[*keys, "autocast"])
    if told := [
        text for key, text in changes.items() if key not in passed_over and not config.connect
    ]:
        raise UserError(
            f"{savedir} holds a finished run with other settings ({', '.join(told)}). {advice}"
        )
    if not config.connect and any(name.startswith(UNIMPORTABLE) for _, name in config.given):
        raise UserError(
            f"{savedir} holds a finished run, and there is no telling whether it had the same "
            f"lambdas or local classes. {advice}"
        )
    return Run(savedir, saved)


@contextlib.contextmanager
def _process_as_it_was() -> Iterator[None]:
    threads, interval = torch.get_num_threads(), sys.getswitchinterval()
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        sys.setswitchinterval(interval)


def _pass_on(stop: StopRequest) -> None:
    """To return would start a script's next run."""
    if stop.signal == signal.SIGINT:
        raise KeyboardInterrupt
    if stop.signal:
        raise SystemExit(0)
