"""Composes a YAML file with Hydra, and merges it and the overrides onto the schema."""

import inspect
import os
import re
import socket
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_origin

import coolname

from elasticrl import registry
from elasticrl.config.composing import compose, with_names
from elasticrl.config.limits import check_values
from elasticrl.config.overrides import is_for_hydra, key_of, parse_value, uninterpolated
from elasticrl.config.references import from_variables, referring, remembering, resolved
from elasticrl.config.schedules import refuse_overruled
from elasticrl.config.schema import Components, Config, Doubts, Reference
from elasticrl.config.typed import settled, with_typed_arguments
from elasticrl.config.values import alternatives, build, key_types, unknown_key
from elasticrl.config.yaml_files import composed
from elasticrl.errors import UserError, suggestion
from elasticrl.files import FORK_CONFIG, absolute, as_path, is_url, on_disk
from elasticrl.privacy import by_place, references_in
from elasticrl.run.folder import newest_header

DEFAULT_CONFIG = "nethack"
NAMING_KEYS = (*registry.KEYS.values(), "env", "tasks")
# hihack's file leaves these null for the user to fill in.
NULL_MEANS_DEFAULT = ("savedir", "group", "project")


def shipped_configs() -> Path:
    """Beside the package in a checkout, and inside it in a wheel."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "experiment_configs"
    return installed if installed.is_dir() else package.parent / "experiment_configs"


def load_config(
    name: str | None = DEFAULT_CONFIG,
    folder: str | None = None,
    overrides: Sequence[str] = (),
    changes: Mapping[str, Any] | None = None,
    *,
    checked: bool = True,
) -> Config:
    """`name` is a YAML file in `folder`, which defaults to the shipped configs.

    With no file, the run is named after its environment, if it is given one.

    `overrides` are `key=value` texts. `changes` are values from Python, by key, with objects for
    components if you like. Unless `checked`, only keys and types must be right.
    """
    file = find_config_file(name, folder) if name else None
    written = {"group": None} | (_written_in(file) if file else {})
    schema, values = _filled(written, overrides, changes or {}, {}, drops_unknown=False)
    if values["group"] is None and file:
        values["group"] = file.stem
    elif values["group"] is None and {"env", "env.name"} & {
        *map(key_of, overrides),
        *(changes or ()),
    }:
        values["group"] = _group_for(build(schema, resolved(_with_uid(_without_nulls(values)))))
    if isinstance(values["savedir"], str) and is_url(named := as_path(values["savedir"])):
        values["savedir"] = str(named)  # `latest` may stand for one
    values = _with_uid(_without_nulls(values))
    config: Config = build(schema, resolved(values))
    if checked:
        config.check()
        refuse_overruled(config, [*(changes or ()), *map(key_of, overrides)])
    for key, path in config.paths().items():
        is_local = key == "localdir" and is_url(path)
        setattr(config, key, str(on_disk(path) if is_local else absolute(path)))
    return remembering(config, from_variables(values))


def _written_in(file: Path) -> dict[str, Any]:
    """A fork's own file means the folder that it lies in, wherever that has been taken."""
    written = composed(file, shipped_configs())
    if file.name == FORK_CONFIG and "savedir" in written:
        header = newest_header(file.parent)
        if header and header["learner_state"].get("parent"):
            written["savedir"] = uninterpolated(str(file.parent))
    return written


def _group_for(config: Config) -> str:
    name = re.split(r"[:.]", config.env.name.partition(" ")[0])[-1]
    return re.sub(r"[^\w-]+", "-", name).strip("-") or "run"


def from_flags(
    flags: Mapping[str, Any],
    overrides: Sequence[str] = (),
    changes: Mapping[str, Any] | None = None,
    given: Components | None = None,
    doubts: Doubts = Config.doubts,
) -> Config:
    """The settings in a checkpoint, ours or hihack's. Keys that we do not know are left out.

    `given` are objects for the names that cannot be imported. No variable is read yet.
    """
    schema, values = _filled(
        flags, overrides, changes or {}, given or {}, drops_unknown=True, unimported=doubts.values
    )
    config: Config = build(schema, _without_nulls(values))
    then, now = by_place(flags), by_place(values)
    marks = {
        at: mark for at, mark in references_in(flags).items() if at and now.get(at) == then.get(at)
    }
    marks |= {at: "" for at, text in from_variables(values).items() if text != then.get(at)}
    references = {
        at: Reference(now[at], now[at], marks[at]) for at in marks if isinstance(now.get(at), str)
    }
    config = referring(config, references)
    return config.extended(doubts=doubts) if doubts.values else config


def _filled(
    written: Mapping[str, Any],
    overrides: Sequence[str],
    changes: Mapping[str, Any],
    given: Components,
    *,
    drops_unknown: bool,
    unimported: Collection[str] = (),
) -> tuple[type[Config], dict[str, Any]]:
    """The schema that the named components make, and a value for each of its keys."""
    for part in (written, changes):
        check_values("The config", dict(part))
    changes, objects = with_names(changes)
    changed: dict[str, Any] = {}
    for key, value in changes.items():
        changed = _merged(changed, _nested(key, _plain(value)))
    naming = [each for each in overrides if key_of(each) in NAMING_KEYS]
    names = _merged(_overridden(dict(written), naming, Config), changed)
    is_env_trusted = not {"env.name", "tasks"} & {*unimported}
    trusted = {key: each for key, each in names.items() if key not in unimported}
    schema, failures = compose(
        trusted if is_env_trusted else trusted | {"env": {}}, {**given, **objects}
    )
    defaults = schema().to_flags()
    if drops_unknown:
        env = {k: v for k, v in written.get("env", {}).items() if k in defaults["env"]}
        written = {key: value for key, value in written.items() if key in defaults} | {"env": env}
    keys = {*written, *changed, *(key_of(each).partition(".")[0] for each in overrides)}
    if failures and not all(key in defaults or key.startswith("hydra") for key in keys):
        raise failures[0]  # the keys that are unknown may be that component's
    values = _overridden(_merged(defaults, written), overrides, schema)
    values = _merged(values if drops_unknown else with_typed_arguments(values), changed)
    values = settled(
        values, schema, partial(_parameters, schema) if is_env_trusted else lambda _: {}
    )
    if isinstance(schedules := values["schedules"] or {}, dict):  # null takes a schedule off
        values["schedules"] = {key: each for key, each in schedules.items() if each is not None}
    return schema, values


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return values | {key: getattr(Config, key) for key in NULL_MEANS_DEFAULT if values[key] is None}


def find_config_file(name: str, folder: str | None) -> Path:
    is_path = (
        folder is None and name.endswith((".yaml", ".yml")) and Path(name).expanduser().exists()
    )
    directory = Path(folder).expanduser() if folder else Path() if is_path else shipped_configs()
    file = directory / Path(name).expanduser()
    for candidate in (file, Path(f"{file}.yaml"), Path(f"{file}.yml")):
        if candidate.is_file():
            if candidate.suffix != ".yaml":
                raise UserError(f"Hydra reads only files that end in .yaml: rename {candidate}.")
            return candidate.absolute()
    names = sorted(path.stem for path in directory.glob("*.yaml"))
    hint = suggestion(name, names) or f" It has: {', '.join(names) or 'no .yaml file'}."
    raise UserError(f"There is no config '{name}' in {directory.absolute()}.{hint}")


def config_options(file: Path) -> list[str]:
    """The words that choose this file, from any working directory."""
    folder = [] if file.parent == shipped_configs() else [f"--config-path={file.parent}"]
    return [*folder, f"--config-name={file.stem}"]


def _overridden(values: dict[str, Any], overrides: Sequence[str], schema: type) -> dict[str, Any]:
    kinds = key_types(schema)
    free = tuple(f"{key}." for key, kind in kinds.items() if (get_origin(kind) or kind) is dict)
    for override in overrides:
        key, text = key_of(override), override.partition("=")[2]
        if "=" not in override:
            raise UserError(f"'{override}' is not a setting: write key=value.")
        if is_for_hydra(key):
            continue
        if key not in kinds and key != "env" and not key.startswith(free):
            raise unknown_key(key, kinds)
        value = parse_value(key, text, is_text=str in alternatives(kinds.get(key)))
        values = _merged(values, _nested(key, value))
    return values


def _nested(key: str, value: Any) -> dict[str, Any]:
    for part in reversed(key.split(".")):
        value = {part: value}
    return dict(value)


def _plain(value: Any) -> Any:
    """A value from Python as YAML would give it."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parameters(schema: type[Config], name: str) -> Mapping[str, inspect.Parameter]:
    """Those of the function or class that builds this environment, where that can be found."""
    from elasticrl.envs.factory import parameters_of  # only if there is an argument to read

    if registry.registered("environments", name):
        return {}
    return parameters_of(name, schema.outside.get(("environments", name)))


def _merged(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        is_group = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if is_group else value
    return merged


def _with_uid(values: dict[str, Any]) -> dict[str, Any]:
    """`${uid:}` is drawn once, so that all its uses agree."""
    uid = f"{socket.gethostname().partition('.')[0]}-{os.getpid()}-{coolname.generate_slug(2)}"
    return {k: v.replace("${uid:}", uid) if isinstance(v, str) else v for k, v in values.items()}
