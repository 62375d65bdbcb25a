"""Reads the values of `key=value` settings."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString
from hydra.errors import HydraException

from elasticrl.config.limits import check_override
from elasticrl.config.typed import typed
from elasticrl.errors import UserError
from elasticrl.nest import map_leaves

_NOT_TEXT = ("null", "true", "false", "inf", "nan")


def key_of(override: str) -> str:
    """Without Hydra's `+`, which makes no difference here."""
    return override.partition("=")[0].lstrip("+")


def is_for_hydra(key: str) -> bool:
    """These steer --multirun, and nothing else."""
    return key.startswith(("hydra.", "hydra/"))


def hydra_cause(error: Exception) -> str:
    """On one line, and without Hydra's search path."""
    return " ".join(str(error).partition("Config search path")[0].split())


def parse_value(key: str, text: str, *, is_text: bool) -> Any:
    """By Hydra's grammar, except that text needs no quotes, whatever it holds."""
    is_quoted = re.fullmatch(r"""(['"]).*\1""", text, re.DOTALL)
    check_override(key, "" if is_text or is_quoted else text)
    if is_text and not is_quoted:
        return None if text == "null" else typed(text, text, in_file=False)
    if re.fullmatch(r"0|[1-9][0-9]{0,99}", text):
        return int(text)
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return typed(text, text, in_file=False)
    if parsed.is_sweep_override():
        raise UserError(f"'{text}' is several values. Add --multirun to run each of them.")
    value = parsed._value  # `value()` forgets which words had quotes
    if isinstance(value, int | float):
        return typed(text.strip(), value, in_file=False)
    return map_leaves(_word, value)


def _word(value: Any) -> Any:
    if isinstance(value, QuotedString):
        return value.text
    return typed(value, value, in_file=False) if isinstance(value, str) else value


def quoted(text: str) -> str:
    """As a string in Hydra's grammar."""
    return "'" + re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + ("\\'" if m[2] else ""), text) + "'"


def spelled(value: Any) -> str:
    """What `parse_value` reads as exactly this."""
    if isinstance(value, str):
        is_plain = re.fullmatch(r"[A-Za-z][\w./-]*", value, re.ASCII)
        return value if is_plain and value.lower() not in _NOT_TEXT else quoted(value)
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spelled(each)}" for key, each in value.items()) + "}"
    return "null" if value is None else repr(value).lower()


def as_words(values: Mapping[str, Any]) -> str:
    """Settings as a user would type them into a shell."""

    def word(value: Any) -> str:
        is_name = isinstance(value, str) and re.fullmatch(r"[\w.]+:[\w./-]+", value, re.ASCII)
        return value if is_name else spelled(value)

    words = shlex.join(f"{key}={word(value)}" for key, value in values.items())
    return words if words.isprintable() else ascii(words)


def uninterpolated(text: str) -> str:
    """Escaped, so that no `${` in it is a reference."""
    return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + r"\${", text)
