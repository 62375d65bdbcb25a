"""A sweep's YAML file, read and checked before any trial starts."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from elasticrl.config import DEFAULT_CONFIG, Config
from elasticrl.config.filling import naming_keys
from elasticrl.config.overrides import key_of
from elasticrl.config.unread import excuses, require_read
from elasticrl.config.values import build, key_types, settled
from elasticrl.config.yaml_files import config_options, find_config_file, read_yaml
from elasticrl.defaults import load_settings
from elasticrl.errors import UserError, require_between, require_positive
from elasticrl.sweep.space import Dimension, as_overrides, read_dimension

#: What keeps the trials apart.
OWN_KEYS = ("savedir", "localdir", "group", "connect", "min_peers")


@dataclass
class SweepConfig:
    #: The config that every trial starts from, as `--config-name` takes it.
    config_name: str = DEFAULT_CONFIG
    #: The folder of that config, relative to the sweep's file. Null means a shipped config.
    config_path: str | None = None
    #: Settings that are the same in every trial.
    settings: dict[str, Any] = field(default_factory=dict)
    #: For each setting to vary, a list of choices or a range.
    space: dict[str, Any] = field(default_factory=dict)
    #: Values for the first trial, which is never pruned.
    start: dict[str, Any] = field(default_factory=dict)
    #: The statistic that scores a trial. It is the `global/` one unless it says otherwise.
    metric: str = "mean_episode_return"
    #: Which way is better.
    direction: Literal["maximize", "minimize"] = "maximize"
    #: The score is the metric's mean over this last share of a trial's steps.
    score_over: float = 0.2
    #: What the Pareto front sets against the score.
    cost: Literal["seconds", "steps"] = "seconds"
    #: How many trials there are in all, pruned and failed ones included.
    trials: int = 20
    #: How many run side by side, each with its share of the cores and GPUs.
    parallel: int = 1
    #: Trials that are drawn at random, before TPE takes over.
    random_trials: int = 5
    #: The share of its steps that a trial runs before it may be pruned. Null never prunes.
    prune_after: float | None = 0.3
    #: Trials that must be complete before any is pruned.
    prune_after_trials: int = 3
    #: Seconds after its start at which a trial is stopped and counted as failed.
    trial_timeout: float | None = None
    #: Seeds the sampler. The trials' own seed belongs in `settings`.
    seed: int | None = None

    def check(self) -> None:
        require_positive(self, "trials", "parallel", "score_over", "trial_timeout")
        require_positive(self, "random_trials", "prune_after_trials", "seed", or_zero=True)
        require_between(self, 0, 1, "score_over")
        if self.prune_after is not None:
            require_between(self, 0, 1, "prune_after")
        if not self.space:
            raise UserError("There is nothing to vary. Name at least one setting under `space`.")


class Plan:
    def __init__(self, sweep: SweepConfig, overrides: Sequence[str] = ()) -> None:
        """`overrides` are further fixed settings, as `key=value`."""
        sweep.check()
        self.sweep = sweep
        self.start = _dotted(sweep.start)
        self.fixed = [*as_overrides(_dotted(sweep.settings)), *overrides]
        is_scoped = sweep.metric.startswith(("global/", "local/", "time/"))
        self.metric = sweep.metric if is_scoped else f"global/{sweep.metric}"
        self._file = find_config_file(sweep.config_name, sweep.config_path)
        kinds = self._key_types()
        self.space: dict[str, Dimension] = {
            key: read_dimension(key, written, kinds.get(key))
            for key, written in _dotted(sweep.space).items()
        }
        self._check_keys()
        self._possible = self._possible_values()
        self._base = self.config(self._possible)
        self._base_values = self._read_base()

    @functools.cached_property
    def most_steps(self) -> float:
        if steps := self.space.get("total_steps"):
            return max(map(float, steps.extremes()))
        is_given = "total_steps" in self._base.typed_keys
        return self.config(self._possible, may_build=not is_given).total_steps

    def arguments(self, values: dict[str, Any]) -> list[str]:
        """What follows `elasticrl train` to train with these values."""
        words = [*self.fixed, *as_overrides(values), *excuses(self.config(values))]
        return [*config_options(self._file), *words]

    def config(
        self, values: dict[str, Any], *, checked: bool = True, may_build: bool = False
    ) -> Config:
        """Raises UserError if the values do not go together."""
        file, words = self._file, [*self.fixed, *as_overrides(values)]
        options = {"checked": checked, "may_build": may_build, "among_others": True, "is_new": True}
        return load_settings(file.name, str(file.parent), words, None, **options)

    def identity(self) -> dict[str, Any]:
        """What must stay the same for scores to be comparable."""
        defaults = self._base.env_defaults
        return {
            "base config": self._base_values,
            "set of defaults": defaults if len(defaults) > 1 else None,
            **{f"settings.{key}": text for key, text in self._fixed_texts().items()},
            **{f"space.{key}": dataclasses.asdict(each) for key, each in self.space.items()},
            "metric": self.metric,
            "direction": self.sweep.direction,
            "score_over": self.sweep.score_over,
        }

    def require_same_base(self) -> None:
        """Each trial reads the base config for itself, so an edit would reach only later ones."""
        if self._read_base() != self._base_values:
            raise UserError(
                f"{self._file} changed during the sweep, so scores would not compare. "
                "Undo the change, and the same command goes on."
            )

    def _read_base(self) -> str | None:
        try:
            read_yaml(self._file)  # which refuses what OmegaConf would take too long over
            return repr(OmegaConf.load(self._file))
        except (UserError, OSError, OmegaConfBaseException):
            return None

    def _key_types(self) -> dict[str, Any]:
        """Of all the components that a trial may have."""
        naming = {
            key: choices
            for key, choices in _dotted(self.sweep.space).items()
            if key in naming_keys() and isinstance(choices, list)
        }
        picks = [{}, *({key: each} for key, choices in naming.items() for each in choices)]
        configs = (self.config(each, checked=False) for each in picks)
        return {key: kind for each in configs for key, kind in key_types(type(each)).items()}

    def _fixed_texts(self) -> dict[str, str]:
        return {key_of(word): word.partition("=")[2] for word in self.fixed}

    def _check_keys(self) -> None:
        fixed, corners = self._fixed_texts(), []
        for key in OWN_KEYS:
            if key in fixed or key in self.space:
                raise UserError(
                    f"The sweep sets {key} for each trial: leave it out. --dir moves the sweep."
                )
        for key, dimension in self.space.items():
            if key in fixed:
                raise UserError(f"{key} is both fixed and in the space. Choose one.")
            corners += [self._corner(0) | {key: value} for value in dimension.extremes()]
        require_read(*(self.config(each, checked=False).unread for each in corners))
        for key, value in self.start.items():
            if key not in self.space or value not in self.space[key]:
                raise UserError(f"start.{key} is {value!r}, which is not in the space.")

    def _corner(self, end: int) -> dict[str, Any]:
        return {key: each.extremes()[end] for key, each in self.space.items()}

    def _possible_values(self) -> dict[str, Any]:
        """The fixed settings may make sense only together with values from the space."""
        try:
            self.config(self.start)
            return self.start
        except UserError:
            for end in (0, -1):
                with contextlib.suppress(UserError):
                    self.config(values := self._corner(end) | self.start)
                    return values
            raise


def read_plan(file: Path, overrides: Sequence[str] = (), **changes: Any) -> Plan:
    """`changes` that are not None replace the file's own keys."""
    written = read_yaml(file)
    given = {key: value for key, value in changes.items() if value is not None}
    try:
        written = settled({str(key): value for key, value in written.items()}, SweepConfig)
        sweep: SweepConfig = build(SweepConfig, written | given)
        if sweep.config_path:
            sweep.config_path = str((file.parent / Path(sweep.config_path).expanduser()).resolve())
        return Plan(sweep, overrides)
    except UserError as error:
        raise UserError(f"{file}: {error}") from error


def _dotted(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """`env: {name: X}` may stand for `env.name: X`."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        is_group = key in ("env", "env.kwargs") and isinstance(value, dict)
        flat |= _dotted(value, f"{key}.") if is_group else {key: value}
    return flat
