"""Fits the values that people write to the types of the schema."""

import dataclasses
import math
import types
import typing
from typing import Any, Literal

from elasticrl.errors import UserError, suggestion

WORDS = types.MappingProxyType(
    {
        int: "a whole number",
        float: "a number",
        bool: "true or false",
        str: "text",
        dict: "a mapping",
        list: "a list",
        tuple: "a list",
    }
)


def key_types(schema: type, prefix: str = "") -> dict[str, Any]:
    """The type of each key, with nested ones dotted."""
    found: dict[str, Any] = {}
    for name, kind in typing.get_type_hints(schema).items():
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            found |= key_types(kind, f"{prefix}{name}.")
        else:
            found[prefix + name] = kind
    return found


def alternatives(kind: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return typing.get_args(kind) if is_union else (kind,)


def build(schema: type, values: dict[str, Any], prefix: str = "") -> Any:
    """An instance of the dataclass `schema`; an unknown key or an unfit value is a UserError."""
    hints, arguments = typing.get_type_hints(schema), {}
    for name, value in values.items():
        key, kind = f"{prefix}{name}", hints.get(name)
        if kind is None:
            raise unknown_key(key, key_types(schema, prefix))
        if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
            arguments[name] = _convert(key, value, kind)
        elif isinstance(value, dict):
            arguments[name] = build(kind, value, f"{key}.")
        else:
            raise UserError(f"{key} is a group of keys. Did you mean {key}.name={value}?")
    return schema(**arguments)


def unknown_key(key: str, valid: typing.Iterable[str]) -> UserError:
    return UserError(f"Unknown key '{key}'.{suggestion(key, valid)}")


def _convert(key: str, value: Any, kind: Any) -> Any:
    for alternative in alternatives(kind):
        try:
            return _as(alternative, value)
        except (ValueError, TypeError, OverflowError):
            continue
    expected = " or ".join(map(_describe, alternatives(kind)))
    raise UserError(f"{key} must be {expected}, not {'null' if value is None else repr(value)}.")


def _as(kind: Any, value: Any) -> Any:
    origin = typing.get_origin(kind) or kind
    if origin is Literal:
        if value in typing.get_args(kind):
            return value
    elif origin is bool:
        word = str(value).lower()
        if word in ("true", "false", "1", "0", "yes", "no", "on", "off"):
            return word in ("true", "1", "yes", "on")
    elif origin in (int, float):
        number = value if isinstance(value, int) else float(value)
        if not isinstance(value, bool) and math.isfinite(number) and origin(number) == number:
            return origin(number)
    elif origin is str:
        if isinstance(value, str | int | float) and not isinstance(value, bool):
            return str(value)
    elif kind == list[str]:  # one name needs no brackets
        names = [value] if isinstance(value, str) else [] if value is None else value
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return names
    elif origin is list and isinstance(value, str) and kind == list[Any] and "[" not in value:
        return [value]
    elif origin is tuple and isinstance(value, list):
        return tuple(value)
    elif origin is Any or isinstance(value, origin):
        return value
    raise ValueError(value)


def _describe(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return " or ".join(typing.get_args(kind))
    if kind == list[str]:
        return "a list of names"
    return WORDS.get(typing.get_origin(kind) or kind, "null")
