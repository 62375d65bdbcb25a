"""A run's schema: the core, and the settings of each component that it names, built in or not."""

import contextlib
import typing
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from elasticrl import registry
from elasticrl.algorithms.config import ImpalaConfig
from elasticrl.config.schema import Components, Config, schema_of, settings_of
from elasticrl.config.values import TYPE_NAMES, alternatives, read
from elasticrl.envs.config import EnvConfig, task_names
from elasticrl.errors import UserError
from elasticrl.models.config import AutoConfig
from elasticrl.settings import ARCHITECTURE, has_default, own_fields

#: The types that a checkpoint can hold as plain data.
STORABLE = (*TYPE_NAMES, Literal, Any)


class Composed(NamedTuple):
    schema: type[Config]
    #: The environment's, for a run that names none.
    default_model: str
    #: Why components could not be loaded. That need not matter: `eval` uses no algorithm, and a
    #: login node may lack a job's modules.
    failures: list[UserError]


def compose(values: Mapping[str, Any], given: Components) -> Composed:
    """`values` are the settings as written, and `given` the objects that were passed by hand.

    Whatever is malformed is passed over here, and refused when the values are checked.
    """
    used, failures = dict(given), []

    def use(kind: str, name: Any) -> Any:
        if isinstance(name, str) and (kind, name) not in used and _is_component(kind, name):
            try:
                used[kind, name] = _lightly(kind, name)
            except UserError as error:
                failures.append(error)
        return used.get((kind, name)) if isinstance(name, str) else None

    families = [use("environments", name) for name in _environments(values)]
    default_model = getattr(families[0], "default_model", Config.model)
    algorithm = use("algorithms", values.get("algorithm", Config.algorithm))
    model = values.get("model", default_model)
    if is_algorithms_own := model == "auto" and getattr(algorithm, "auto_model", None):
        used["models", "auto"] = algorithm.auto_model
    use("models", model)
    for name in addons if isinstance(addons := values.get("addons"), list) else [addons]:
        use("addons", name)
    for key in registry.switches():
        if read(key, values.get(key), bool, float):
            use("switches", key)

    outside = {key: each for key, each in used.items() if not registry.is_built_in(*key)}
    if is_algorithms_own and any(kind == "algorithms" for kind, _ in outside):
        outside["models", "auto"] = algorithm.auto_model
    declared = {key: settings_of(used[key]) for key in {**outside, **used}}
    _check_keys(declared)
    parts = [part for each in declared.values() for part in each]
    # There is no telling which of its kind's usual keys someone's component reads.
    models = (
        getattr(each, "func", each) for (kind, _), each in outside.items() if kind == "models"
    )
    homes = (str(getattr(each, "__module__", "")) for each in models)
    parts += [AutoConfig] * any(not home.startswith("elasticrl.") for home in homes)
    parts += [ImpalaConfig] * any(key[0] == "algorithms" and not declared[key] for key in outside)
    of_models = (each for key in outside if key[0] == "models" for each in declared[key])
    roles = {part: ARCHITECTURE for each in of_models for part in _own_parts(each)}
    schema = schema_of(parts, outside=outside, given=dict(given), usual_roles=roles)
    return Composed(schema, default_model, failures)


def readers() -> dict[str, list[str]]:
    """For each key of a built-in component, the settings that bring it in. This imports them."""
    found: dict[str, list[str]] = {}
    for kind, naming in registry.KEYS.items():
        for point in registry.built_in(kind) if kind != "optimizers" else ():
            with contextlib.suppress(ImportError):
                for key in {key for part in settings_of(point.load()) for key in _keys_of(part)}:
                    found.setdefault(key, []).append(f"{naming}={point.name}")
    return found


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


def _lightly(kind: str, name: str) -> Any:
    """A built-in component's `Settings` may be registered apart, to spare a supervisor torch."""
    if registry.is_built_in("settings", own := f"{kind}.{name}"):
        return SimpleNamespace(Settings=registry.load("settings", own))
    return registry.load(kind, name)


def _environments(values: Mapping[str, Any]) -> list[Any]:
    env = values.get("env")
    usual = env.get("name", EnvConfig.name) if isinstance(env, dict) else EnvConfig.name
    return [name or usual for name in task_names(values.get("tasks"))] or [usual]


def _is_component(kind: str, name: str) -> bool:
    """A Gymnasium id is none."""
    module, _, attribute = name.rpartition(":")
    is_callable = bool(module) and attribute.isidentifier()
    return kind != "environments" or is_callable or bool(registry.registered(kind, name))


def _own_parts(settings: type) -> Iterator[type]:
    return (each for each in settings.__mro__[:-1] if each not in Config.__mro__)


def _keys_of(settings: type) -> Iterator[str]:
    return iter(getattr(settings, "__dataclass_fields__", ()))


def _check_keys(declared: Mapping[tuple[str, str], list[type]]) -> None:
    owners: dict[str, type] = dict.fromkeys([*_keys_of(Config), *dir(Config)], Config)
    for (kind, name), classes in reversed([*declared.items()]):  # the built-in ones first
        whose = f"{registry.KEYS.get(kind, kind)}={name}"
        for settings in reversed(classes):
            options = vars(settings).get("__dataclass_params__")
            if options is None or options.frozen:
                raise UserError(
                    f"The Settings of {whose} must be a plain dataclass: add @dataclass."
                )
            for part in _own_parts(settings):
                _check_fields(part, whose, owners)


def _check_fields(part: type, whose: str, owners: dict[str, type]) -> None:
    hints, inherited = typing.get_type_hints(part), {k for b in part.__bases__ for k in _keys_of(b)}
    for field in own_fields(part):
        about = f"The setting '{field.name}' of {whose}"
        if not has_default(field):
            raise UserError(f"{about} needs a default.")
        if any(
            (typing.get_origin(k) or k) not in STORABLE for k in alternatives(hints[field.name])
        ):
            raise UserError(f"{about} must be a number, a bool, text, a list or a dict.")
        if field.name not in inherited and owners.setdefault(field.name, part) is not part:
            raise UserError(
                f"{about} is already a key. Rename it; or, to change a default, derive Settings "
                "from the class that has it."
            )
