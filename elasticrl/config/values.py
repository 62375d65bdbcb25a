"""The one place where text becomes a value, of the type that its key or its parameter has.

YAML and Hydra would read `1.10` as 1.1 and `no` as false, whatever they are for. So a word that had
no quotes stays a `Word` until it gets here.
"""

import ast
import contextlib
import dataclasses
import inspect
import json
import math
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType, NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

import msgspec

from elasticrl.errors import UserError, suggestion

TYPE_NAMES = MappingProxyType(
    {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    | {dict: "a mapping", list: "a list", tuple: "a list", NoneType: "null"}
)
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_PADDED = re.compile(r"[-+]?0[\d_]+")
_MAY_BE_NO_TEXT = re.compile(rf"{'|'.join(_TRUTHS)}|none|inf|nan|[-+.\d(\[{{].*", re.I | re.ASCII)
_CONTAINERS = (list, tuple, dict)

#: The parameters that an environment's name takes; empty if they cannot be known.
Signatures = Callable[[str], Mapping[str, inspect.Parameter]]


@dataclasses.dataclass(frozen=True)
class Word:
    text: str
    in_file: bool = False


def word(text: str, in_file: bool = False) -> Word | str | None:
    """For what was written without quotes."""
    if text in ("null", "Null", "NULL"):
        return None
    return Word(text, in_file) if _MAY_BE_NO_TEXT.fullmatch(text) and "${" not in text else text


def as_key(key: Any) -> Any:
    """Of a mapping, where nothing says what it should be."""
    if not isinstance(key, Word):
        return key
    is_plain = _number(key.text) is not None and not _PADDED.fullmatch(key.text)
    is_plain = (is_plain and not key.text.isalpha()) or key.text.lower() in ("true", "false")
    return _untyped("A key", key) if is_plain else key.text


def key_types(schema: type, prefix: str = "") -> dict[str, Any]:
    """The type of each key, with nested ones dotted."""
    found: dict[str, Any] = {}
    for name, kind in _field_types(schema).items():
        is_group = dataclasses.is_dataclass(kind)
        found |= key_types(kind, f"{prefix}{name}.") if is_group else {prefix + name: kind}
    return found


def alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (typing.Union, UnionType) else (kind,)


#: What Stable-Baselines3 and CleanRL call some of ours, where the spelling would mislead.
_ELSEWHERE = MappingProxyType(
    {
        theirs: ours
        for ours, names in (
            ("discounting", "gamma"),
            ("ppo_clip", "clip_range clip_coef"),
            ("baseline_cost", "vf_coef"),
            ("grad_norm_clipping", "max_grad_norm"),
            ("actor_batch_size", "n_envs num_envs"),
            ("unroll_length", "n_steps num_steps"),
            ("adam_learning_rate", "lr"),
            ("model", "policy"),
        )
        for theirs in names.split()
    }
)


def unknown_key(key: str, valid: Iterable[str]) -> UserError:
    return UserError(f"Unknown key '{key}'.{suggestion(_ELSEWHERE.get(key, key), valid)}")


def settled(values: dict[str, Any], schema: type, signatures: Signatures = lambda _: {}) -> dict:
    """`values`, with each `Word` as what it means there. Nothing is checked yet."""
    kinds, env = key_types(schema), values.get("env")
    usual_name = env.get("name") if isinstance(env, dict) else None

    def arguments(key: str, given: Any, name: Any) -> Any:
        if not (isinstance(given, dict) and given):
            return read(key, given, Any)
        takes = signatures(str(name)) if name else {}
        return {k: _argument(f"{key}.{k}", each, takes.get(k)) for k, each in given.items()}

    def entry(key: str, written: Any) -> Any:
        """A task or a wrapper: a name, or a mapping with its arguments."""
        if not isinstance(written, dict):
            return read(key, written, str)
        name = written.get("name", usual_name) if key == "tasks" else None
        return {
            field: arguments(f"{key}.{field}", each, name)
            if isinstance(each, dict)
            else read(f"{key}.{field}", each, str)
            for field, each in written.items()
        }

    def settle(key: str, value: Any) -> Any:
        if key == "env.kwargs":
            return arguments(key, value, usual_name)
        if key in ("tasks", "env.wrappers") and isinstance(value, list):
            return [entry(key, each) for each in value]
        if key not in kinds and isinstance(value, dict):
            return {name: settle(f"{key}.{name}", each) for name, each in value.items()}
        return read(key, value, *alternatives(kinds.get(key, str)))

    return {key: settle(key, value) for key, value in values.items()}


def read(key: str, value: Any, *kinds: Any) -> Any:
    """As the first of these types that its words can be. `Any` takes what they look like."""
    takes_names = any(
        get_args(each)[:1] == (str,) and get_origin(each) is not dict for each in kinds
    )
    if isinstance(value, dict):
        return {name: read(f"{key}.{name}", each, Any) for name, each in value.items()}
    if isinstance(value, list):
        return [read(key, each, str if takes_names else Any) for each in value]
    if not isinstance(value, Word):
        return value
    text, number = value.text, _number(value.text)
    if text == "None" and {NoneType, Any} & {*kinds}:
        return None
    if str in kinds or (takes_names and not text.startswith("(")):
        return text
    if text.lower() == "none" and NoneType in kinds:
        return None
    if bool in kinds and text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    if number is not None and {int, float} & {*kinds}:
        return int(number) if float not in kinds and number % 1 == 0 else number
    is_free = any((get_origin(each) or each) in (Any, *_CONTAINERS) for each in kinds)
    return _untyped(key, value) if is_free else text


def build(schema: type, values: dict[str, Any], prefix: str = "") -> Any:
    """An instance of the dataclass `schema`; an unknown key or an unfit value is a UserError."""
    kinds, arguments = _field_types(schema), {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in kinds:
            raise unknown_key(key, key_types(schema, prefix))
        if not dataclasses.is_dataclass(kinds[name]):
            arguments[name] = _checked(key, value, alternatives(kinds[name]))
        elif isinstance(value, dict):
            arguments[name] = build(kinds[name], value, f"{key}.")
        else:
            raise UserError(f"{key} is a group of keys. Did you mean {key}.name={value}?")
    return schema(**arguments)


def _field_types(schema: type) -> dict[str, Any]:
    hints = typing.get_type_hints(schema)
    return {field.name: hints[field.name] for field in dataclasses.fields(schema)}


def _checked(key: str, given: Any, kinds: tuple[Any, ...]) -> Any:
    value = given
    if isinstance(value, str) and {bool, int, float} & {*kinds} and str not in kinds:
        value = read(key, Word(value), *kinds)  # from a variable, from Python, or in quotes
    elif type(value) in (int, float) and str in kinds and not {int, float} & {*kinds}:
        value = str(value)
    elif isinstance(value, str) and {list[str], list[Any]} & {*kinds} and "[" not in value:
        value = [value]  # one name needs no brackets
    elif value is None and kinds == (list[str],):
        value = []
    for strict, kind in ((strict, kind) for strict in (True, False) for kind in kinds):
        is_open = get_origin(kind) in _CONTAINERS and kind != list[str]
        with contextlib.suppress(msgspec.ValidationError):
            result = msgspec.convert(value, get_origin(kind) if is_open else kind, strict=strict)
            if kind is not float or math.isfinite(result):
                return result
    expected = " or ".join(map(_in_words, kinds))
    raise UserError(f"{key} must be {expected}, not {'null' if given is None else repr(given)}.")


def _in_words(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(map(str, get_args(kind)))
    return "a list of names" if kind == list[str] else TYPE_NAMES[get_origin(kind) or kind]


def argument_from_text(key: str, text: str, parameter: inspect.Parameter, is_variable: bool) -> Any:
    """A variable holds only text, so it is read as a word would be. Other text was meant."""
    named, kinds = _kinds_of(parameter)
    if is_variable and kinds <= {bool, int, float}:
        return _argument(key, word(text), parameter)
    if kinds == {bool} and (named or text.lower() in _TRUTHS):
        raise UserError(
            f"{key} is the text {text!r}, which Python takes for {str(bool(text)).lower()}. "
            "Give true or false, with no quotes."
        )
    return text


def _kinds_of(parameter: inspect.Parameter) -> tuple[set[type], set[type]]:
    """Those that its annotation names; and those, or else its default's type."""
    annotation = "" if parameter.annotation is parameter.empty else str(parameter.annotation)
    plain = (bool, int, float, str, tuple, list)
    named: set[type] = {
        kind for kind in plain if re.search(rf"\b{kind.__name__}\b", annotation, re.I)
    }
    named |= {str} if re.search("Literal\\[['\"]", annotation) else set()
    return named, named or {type(parameter.default)}


def _argument(key: str, value: Any, parameter: inspect.Parameter | None) -> Any:
    if parameter is None:
        return read(key, value, Any)
    if isinstance(value, list) and re.search(r"\[str(, \.\.\.)?\]", str(parameter.annotation)):
        return read(key, value, list[str])
    named, kinds = _kinds_of(parameter)
    if kinds == {str} and not named and isinstance(value, Word):
        if re.fullmatch(r"\d+\.\d*0", value.text):
            raise _in_doubt(key, value, "a number", f"{float(value.text):g}")
        kinds = {str} if value.text.lower() in ("yes", "on", "no", "off", "none") else set()
    if kinds and kinds <= {bool, int, float}:
        return read(key, value, *kinds, NoneType, Any)
    return read(key, value, *(kinds if kinds == {str} else ()), Any)


def _untyped(key: str, written: Word) -> Any:
    """By its looks, as YAML has them in a file and Hydra on a command line."""
    text, in_file, number = written.text, written.in_file, _number(written.text)
    if (truth := _TRUTHS.get(text.lower())) is not None:
        if in_file or text.lower() in ("true", "false"):
            return truth
        raise _in_doubt(key, written, *[str(truth).lower()] * 2)
    if _PADDED.fullmatch(text) and in_file:
        raise _in_doubt(key, written, *[str(number)] * 2)
    if text.startswith(("(", "[", "{")):  # as Python writes them
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            if isinstance(value := ast.literal_eval(text), _CONTAINERS):
                return value if isinstance(value, dict) else json.loads(json.dumps(value))
    is_text = re.fullmatch(r"[-+]?(inf|nan)" if in_file else r"[-+]?0[\dxbo_]\w*", text, re.I)
    return text if number is None or is_text else number


def _number(text: str) -> int | float | None:
    """In decimal, unless it says otherwise."""
    for parse in (int, lambda each: int(each, 0), float):
        with contextlib.suppress(ValueError):
            return parse(re.sub(r"\.(?=inf$|nan$)", "", text, flags=re.I))
    return None


def _in_doubt(key: str, written: Word, other: str, spelling: str) -> UserError:
    quoted = f"'{written.text}'" if written.in_file else f"\"'{written.text}'\""
    return UserError(
        f"{key} is {written.text}, which could be text or {other}. Write {quoted} for the text, "
        f"or {spelling}."
    )
