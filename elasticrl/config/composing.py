"""Extends the schema with the settings of the outside components that a run names."""

import dataclasses
import typing
from collections.abc import Iterator, Mapping
from types import MappingProxyType, NoneType
from typing import Any, Literal, NamedTuple

from elasticrl import registry
from elasticrl.config.schema import Components, Config, settings_of, without_ancestors
from elasticrl.config.values import WORDS, alternatives
from elasticrl.envs.config import task_names
from elasticrl.errors import UserError
from elasticrl.settings import ARCHITECTURE, own_fields

#: The types that a checkpoint can hold as plain data.
STORABLE = (*WORDS, NoneType, Literal, Any)


class Composed(NamedTuple):
    schema: type[Config]
    #: Why components could not be loaded. That need not matter: `eval` uses no algorithm, and a
    #: login node may lack a job's modules.
    failures: list[UserError]


def compose(values: Mapping[str, Any], given: Components) -> Composed:
    """`values` are the settings as written, and `given` the objects that were passed by hand."""
    outside, failures = dict(given), []
    for kind, name in _named(values):
        if (kind, name) not in outside and _may_be_outside(kind, name):
            try:
                outside[kind, name] = registry.load(kind, name)
            except UserError as error:
                failures.append(error)
    if not outside:
        return Composed(Config, failures)
    declared = {key: each for key in outside if (each := settings_of(outside[key]))}
    added = {key: each for key, each in declared.items() if each not in Config.__mro__}
    _check_keys(added)
    of_models = [each for (kind, _), each in added.items() if kind == "models"]
    namespace = {
        "check": Config.check,  # which calls the others
        "outside": MappingProxyType(outside),
        "given": MappingProxyType(dict(given)),
        "usual_roles": {part: ARCHITECTURE for each in of_models for part in _new_parts(each)},
    }
    bases = (*without_ancestors(list(dict.fromkeys(added.values()))), Config)
    schema = dataclasses.make_dataclass("Config", [], bases=bases, namespace=namespace)
    return Composed(schema, failures)


def dotted(changes: Mapping[str, Any]) -> dict[str, Any]:
    """With `env` as `env.name`, or as a key for each of its entries."""
    result = dict(changes)
    env = result.pop("env", {})
    entries = env if isinstance(env, Mapping) else {"name": env}
    return {f"env.{key}": value for key, value in entries.items()} | result


def with_names(changes: Mapping[str, Any]) -> tuple[dict[str, Any], Components]:
    """Settings from Python with a name in place of each object, and those objects."""
    given: dict[tuple[str, str], Any] = {}

    def named(kind: str, value: Any) -> Any:
        if isinstance(value, str):
            return value
        if kind == "wrappers" and isinstance(value, Mapping):
            return {**value, "name": named(kind, value["name"])} if "name" in value else value
        if not callable(value) or (hasattr(value, "state_dict") and not isinstance(value, type)):
            raise UserError(
                f"{registry.ALL_KEYS[kind].removesuffix('.name')} takes a name, a class or a "
                f"function that builds one, not an instance of {type(value).__name__}."
            )
        name = registry.name_of(value)
        while given.setdefault((kind, name), value) is not value:  # two lambdas, say
            name += "'"
        return name

    result = dotted(changes)
    for kind, key in registry.ALL_KEYS.items():
        if kind in ("addons", "wrappers") and isinstance(result.get(key), list | tuple):
            result[key] = [named(kind, value) for value in result[key]]
        elif result.get(key) is not None:
            result[key] = named(kind, result[key])
    return result, given


def _named(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Whatever is malformed is passed over here, and refused when the values are checked."""
    env, addons = values.get("env"), values.get("addons")
    found = [("environments", env.get("name") if isinstance(env, dict) else None)]
    found += [("environments", name) for name in task_names(values.get("tasks"))]
    found += [("models", values.get("model")), ("algorithms", values.get("algorithm"))]
    found += [("addons", name) for name in (addons if isinstance(addons, list) else [addons])]
    return ((kind, name) for kind, name in found if isinstance(name, str))


def _may_be_outside(kind: str, name: str) -> bool:
    if registry.is_built_in(kind, name):
        return False
    if kind != "environments":
        return True
    module, _, attribute = name.rpartition(":")
    return attribute.isidentifier() if module else bool(registry.registered(kind, name))


def _new_parts(settings: type) -> list[type]:
    return [each for each in settings.__mro__ if each not in Config.__mro__]


def _check_keys(added: Mapping[tuple[str, str], type]) -> None:
    owners: dict[str, type] = dict.fromkeys([*Config.__dataclass_fields__, *dir(Config)], Config)
    for (kind, name), settings in added.items():
        whose = f"{registry.KEYS[kind]}={name}"
        options = vars(settings).get("__dataclass_params__")
        if options is None or options.frozen:
            raise UserError(f"The Settings of {whose} must be a plain dataclass: add @dataclass.")
        for part in _new_parts(settings):
            for field in own_fields(part):
                about = f"The setting '{field.name}' of {whose}"
                _check_field(part, field, about)
                is_inherited = any(_declares(base, field.name) for base in part.__bases__)
                if not is_inherited and owners.setdefault(field.name, part) is not part:
                    raise UserError(
                        f"{about} is already a key. Rename it; or, to change a default, derive "
                        "Settings from the class that has it."
                    )


def _declares(settings: type, key: str) -> bool:
    return key in getattr(settings, "__dataclass_fields__", ())


def _check_field(owner: type, field: dataclasses.Field, about: str) -> None:
    if field.default is field.default_factory is dataclasses.MISSING:
        raise UserError(f"{about} needs a default.")
    kinds = alternatives(typing.get_type_hints(owner)[field.name])
    if not all((typing.get_origin(kind) or kind) in STORABLE for kind in kinds):
        raise UserError(f"{about} must be a number, a bool, text, a list or a dict.")
