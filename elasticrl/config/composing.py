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
    # A model's own keys build it, unless they say otherwise.
    own = [each for (kind, _), each in added.items() if kind == "models"]
    namespace = {
        "check": Config.check,
        "outside": MappingProxyType(outside),
        "given": MappingProxyType(dict(given)),
        "usual_roles": {
            base: ARCHITECTURE
            for each in own
            for base in each.__mro__
            if base not in Config.__mro__
        },
    }
    bases = (*without_ancestors(list(dict.fromkeys(added.values()))), Config)
    return Composed(
        dataclasses.make_dataclass("Config", [], bases=bases, namespace=namespace), failures
    )


def with_names(changes: Mapping[str, Any]) -> tuple[dict[str, Any], Components]:
    """Settings from Python with a name in place of each object, and those objects."""
    given: dict[tuple[str, str], Any] = {}

    def named(kind: str, value: Any) -> Any:
        if isinstance(value, str):
            return value
        if not callable(value) or (hasattr(value, "state_dict") and not isinstance(value, type)):
            raise UserError(
                f"{registry.KEYS[kind].removesuffix('.name')} takes a name, a class or a function "
                f"that builds one, not an instance of {type(value).__name__}."
            )
        name = registry.name_of(value)
        while given.setdefault((kind, name), value) is not value:  # two lambdas, say
            name += "'"
        return name

    result = dict(changes)
    if "env" in result and not isinstance(result["env"], Mapping):
        result["env.name"] = result.pop("env")
    for kind, key in registry.KEYS.items():
        if key in result:
            is_list = kind == "addons"
            values = (
                result[key] if is_list and isinstance(result[key], list | tuple) else [result[key]]
            )
            names = [named(kind, value) for value in values]
            result[key] = names if is_list else names[0]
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


def _check_keys(added: Mapping[tuple[str, str], type]) -> None:
    owners: dict[str, type] = {}
    for (kind, name), settings in added.items():
        whose = f"{registry.KEYS[kind]}={name}"
        if "__dataclass_fields__" not in vars(settings):
            raise UserError(f"The Settings of {whose} must be a dataclass: add @dataclass.")
        for part in (each for each in settings.__mro__ if each not in Config.__mro__):
            inherited = {
                key for base in part.__bases__ for key in getattr(base, "__dataclass_fields__", ())
            }
            for field in own_fields(part):
                key, about = field.name, f"The setting '{field.name}' of {whose}"
                is_taken = key in Config.__dataclass_fields__ or hasattr(Config, key)
                if key not in inherited and (is_taken or owners.setdefault(key, part) is not part):
                    raise UserError(
                        f"{about} is already a key. Rename it; or, to change a default, derive "
                        "Settings from the class that has it."
                    )
                if field.default is field.default_factory is dataclasses.MISSING:
                    raise UserError(f"{about} needs a default.")
                kinds = alternatives(typing.get_type_hints(part)[key])
                if any(
                    (typing.get_origin(k) or k) not in (*WORDS, NoneType, Literal, Any)
                    for k in kinds
                ):
                    raise UserError(f"{about} must be a number, a bool, text, a list or a dict.")
