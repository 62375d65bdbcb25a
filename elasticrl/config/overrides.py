"""Reads the values of `key=value` settings."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from elasticrl.config.limits import check_override
from elasticrl.config.values import as_key, word
from elasticrl.errors import UserError

_MARK = "?|?"
#: A text in quotes, which is passed over; or else what comes before a word that has none.
_BARE_WORD = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|[\[{,:]\s*(?=[^\s\[\]{}'"])""")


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
    if not is_quoted and (is_text or not re.search(r"[,\[{(\\]", text)):
        return word(text if is_text else text.strip())
    # Hydra reads numbers and forgets quotes, unless each bare word has a mark to make it text.
    is_nested = text.lstrip().startswith(("[", "{"))
    marked = _BARE_WORD.sub(lambda at: at[1] or at[0] + _MARK, text) if is_nested else text
    try:
        parsed = OverridesParser.create().parse_override(f"key={marked}")
    except HydraException:
        return word(text)
    if parsed.is_sweep_override():
        raise UserError(f"'{text}' is several values. Add --multirun to run each of them.")
    return _unmarked(parsed.value())


def _unmarked(value: Any) -> Any:
    if isinstance(value, dict):
        return {as_key(_unmarked(key)): _unmarked(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_unmarked, value))
    is_bare = isinstance(value, str) and _MARK in value
    return word(value.replace(_MARK, "")) if is_bare else value


def quoted(text: str) -> str:
    """As a string in Hydra's grammar."""
    return "'" + re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + ("\\'" if m[2] else ""), text) + "'"


def spelled(value: Any) -> str:
    """What `parse_value` reads as exactly this."""
    if isinstance(value, str):
        is_plain = re.fullmatch(r"[A-Za-z][\w./-]*", value, re.ASCII)
        return value if is_plain and word(value) == value else quoted(value)
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spelled(each)}" for key, each in value.items()) + "}"
    return "null" if value is None else repr(value).lower()


def as_words(values: Mapping[str, Any]) -> str:
    """Settings as a user would type them into a shell."""

    def typed(value: Any) -> str:
        is_name = isinstance(value, str) and re.fullmatch(r"[\w.]+:[\w./-]+", value, re.ASCII)
        return value if is_name else spelled(value)

    words = shlex.join(f"{key}={typed(value)}" for key, value in values.items())
    return words if words.isprintable() else ascii(words)


def uninterpolated(text: str) -> str:
    """Escaped, so that no `${` in it is a reference."""
    return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + r"\${", text)
