"""What a word means depends on the setting that it is given to, so its text is kept until then.

YAML reads `1.10` as 1.1, `010` as 8, `12:30` as 750 and `no` as false, whatever they are for.
"""

import ast
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Any, get_args, get_origin

from elasticrl.config.values import alternatives, key_types
from elasticrl.errors import UserError

_YES, _NO = ("yes", "on"), ("no", "off")
_PADDED, _CLOCK = r"[-+]?0[\d_]+", r"[-+]?\d[\d_]*(:[0-5]?\d)+(\.[\d_]*)?"
_DOUBTFUL = re.compile(rf"yes|no|on|off|none|[-+]?inf|nan|{_PADDED}|{_CLOCK}|[(\[{{].*", re.I)
_KINDS = (bool, int, float, str, tuple, list)

#: The parameters that an environment's name takes; empty if they cannot be known.
Signatures = Callable[[str], Mapping[str, inspect.Parameter]]


@dataclass(frozen=True)
class Typed:
    text: str
    #: As YAML, or Hydra's command line, reads it.
    value: Any
    in_file: bool


def typed(text: str, value: Any, in_file: bool) -> Any:
    """For a word that had no quotes: `value`, unless the text could mean something else."""
    if isinstance(value, str):
        is_plain = "${" in text or not _DOUBTFUL.fullmatch(text)
    else:
        is_plain = value is None or (text == str(value).lower() and not _DOUBTFUL.fullmatch(text))
    return value if is_plain else Typed(text, value, in_file)


def as_key(word: Any) -> Any:
    """Of a mapping, where nothing says what it should be."""
    if not isinstance(word, Typed):
        return word
    return word.text if _DOUBTFUL.fullmatch(word.text) else word.value


def with_typed_arguments(values: dict[str, Any]) -> dict[str, Any]:
    """With a `Typed` for the plainest numbers in `env.kwargs` too, as a parameter may take text."""
    env = values.get("env")
    if not (isinstance(env, dict) and isinstance(env.get("kwargs"), dict)):
        return values
    kwargs = {
        name: Typed(str(each).lower(), each, False) if isinstance(each, int | float) else each
        for name, each in env["kwargs"].items()
    }
    return values | {"env": env | {"kwargs": kwargs}}


def settled(values: dict[str, Any], schema: type, signatures: Signatures = lambda _: {}) -> dict:
    """`values`, with each `Typed` as what it means to its key."""
    kinds = key_types(schema)
    env = values.get("env")
    usual_name = env.get("name") if isinstance(env, dict) else None

    def settle(key: str, value: Any) -> Any:
        if key == "env.kwargs":
            return _arguments(key, value, lambda: signatures(str(usual_name)))
        if key in ("tasks", "env.wrappers") and isinstance(value, list):
            return [_entry(key, entry, usual_name, signatures) for entry in value]
        if key not in kinds and isinstance(value, dict):
            return {name: settle(f"{key}.{name}", each) for name, each in value.items()}
        return _for_setting(key, value, kinds.get(key, str))

    return {key: settle(key, value) for key, value in values.items()}


def _entry(key: str, entry: Any, usual_name: Any, signatures: Signatures) -> Any:
    """A task or a wrapper: a name, or a mapping with its arguments."""
    if not isinstance(entry, dict):
        return _for_setting(key, entry, str)
    name = str(entry.get("name", usual_name))
    parameters = (lambda: signatures(name)) if key == "tasks" else dict
    return {
        field: _arguments(f"{key}.{field}", value, parameters)
        if isinstance(value, dict)
        else _for_setting(f"{key}.{field}", value, str)
        for field, value in entry.items()
    }


def _for_setting(key: str, value: Any, kind: Any) -> Any:
    kinds = alternatives(kind)
    if not isinstance(value, Typed):
        takes_names = isinstance(value, list) and any(get_args(each) == (str,) for each in kinds)
        return (
            [_for_setting(key, each, str) for each in value] if takes_names else _free(key, value)
        )
    if value.text == "None" and NoneType in kinds:
        return None
    if str in kinds or list[str] in kinds or re.fullmatch(f"{_PADDED}|{_CLOCK}", value.text):
        return value.text  # which a number is then read from, in decimal
    is_free = any((get_origin(each) or each) in (Any, list, tuple, dict) for each in kinds)
    return _free(key, value) if is_free else value.value


def _arguments(key: str, values: Any, parameters: Callable[[], Mapping]) -> Any:
    if not isinstance(values, dict):
        return _free(key, values)
    return {
        name: _for_parameter(f"{key}.{name}", value, parameters().get(name))
        if isinstance(value, Typed)
        else _for_names(f"{key}.{name}", value, parameters().get(name))
        if isinstance(value, list) and not all(isinstance(each, str) for each in value)
        else _free(f"{key}.{name}", value)
        for name, value in values.items()
    }


def _for_names(key: str, words: list, parameter: inspect.Parameter | None) -> list:
    """A list for a parameter that takes only texts. Hydra's grammar has not kept a number's."""
    if parameter is None or not re.search(r"\[str(, \.\.\.)?\]", str(parameter.annotation)):
        return list(_free(key, words))
    if any(isinstance(each, float) for each in words):
        raise UserError(f"{key} takes texts: put each in quotes, as in ['1.10'].")
    texts = (each.text if isinstance(each, Typed) else each for each in words)
    return [str(each) if type(each) is int else _free(key, each) for each in texts]


def _for_parameter(key: str, word: Typed, parameter: inspect.Parameter | None) -> Any:
    if parameter is None or word.text == "None":
        return _free(key, word)
    annotation = "" if parameter.annotation is parameter.empty else str(parameter.annotation)
    named = {kind for kind in _KINDS if re.search(rf"\b{kind.__name__}\b", annotation, re.I)}
    named |= {str} if "Literal['" in annotation.replace('"', "'") else set()
    kinds, text = named or {type(parameter.default)}, word.text.lower()
    if named == {str} or (kinds == {str} and text in (*_YES, *_NO, "none")):
        return word.text
    if kinds == {str} and re.fullmatch(rf"{_PADDED}|\d+\.\d*0", text):
        return _either(key, word, "a number") if not isinstance(word.value, str) else word.text
    if kinds == {bool} and text in (*_YES, *_NO):
        return text in _YES
    if kinds <= {int, float, bool} and text == "none":
        return None
    if kinds <= {int, float} and re.fullmatch(_PADDED, text):
        return int(text, 10)
    if kinds == {float} and re.fullmatch(r"[-+]?inf|nan", text):
        return float(text)
    if kinds == {int} and "e" in text and isinstance(word.value, float) and word.value.is_integer():
        return int(word.value)
    return _free(key, word)


def _free(key: str, value: Any) -> Any:
    """For a value of which nothing says what it should be."""
    if isinstance(value, dict):
        return {name: _free(f"{key}.{name}", each) for name, each in value.items()}
    if isinstance(value, list):
        return [_free(key, each) for each in value]
    if not isinstance(value, Typed):
        return value
    if value.text == "None":
        return None
    if value.text.lower() in (*_YES, *_NO) and not value.in_file:
        _either(key, value, str(value.text.lower() in _YES).lower())
    if re.fullmatch(_PADDED, value.text) and value.in_file:
        _either(key, value, str(int(value.text.replace("_", ""))))
    if value.text.startswith(("(", "[", "{")):
        return _python_literal(value.text)
    return value.text if re.fullmatch(_CLOCK, value.text) else value.value


def _python_literal(text: str) -> Any:
    """As `(84, 84)`. Anything else is text."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return text
    return plain(value) if isinstance(value, list | tuple | dict) else text


def _either(key: str, word: Typed, other: str) -> None:
    quoted = f"'{word.text}'" if word.in_file else f"\"'{word.text}'\""
    raise UserError(
        f"{key} is {word.text}, which could be text or {other}. Write {quoted} for the text, or "
        f"{other if other != 'a number' else f'{float(word.text):g}'}."
    )
