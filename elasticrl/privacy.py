"""Which settings are secrets, and how settings are shown or compared without them."""

import hashlib
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

#: Among stored settings: `[place, fingerprint]` for each that is written as `${oc.env:NAME}`.
FROM_ENVIRONMENT = "from_environment"
WITHHELD = "<withheld>"
#: The keys and indices that lead to a value.
Place = tuple[Any, ...]

_PASSWORD = re.compile(r"pass_?(word|wd|phrase|code)|(^|_)(pwd?|pass|pin)$")
_SECRET_TEXT = re.compile(
    r"(^|_)(secrets?|credentials?|creds|auth|authorization|bearer)(_|$)"
    r"|(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!mask_)token$|secret$|(^|_)(cookies?|dsn)$"
    r"|(api|access|private|licen[cs]e|ssh|account|signing|encryption|app|client|service)_?key"
)
#: A URL with a password or a signature, or how some services' tokens begin.
_SECRET_VALUE = re.compile(
    r"://[^/\s:]*:[^/\s]*@|\b(password|passwd|pwd|secret|\w*token|api_?key|sig|signature)=\S"
    r"|^Bearer \S|^(sk-|hf_|gh[opsu]_|github_pat_|glpat-|xox.-)[\w-]{16}|^A[KS]IA\w{16}$"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY",
    re.IGNORECASE,
)


def words_of(key: object) -> str:
    """`apiKey`, `API-KEY` and `api.key` all give `api_key`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W+", "_", str(key)).lower()


def is_secret(key: object, value: Any) -> bool:
    """By its name, or by its looks. A mapping or a list is one if it has a secret's name."""
    if isinstance(value, bool | None) or value in ("", [], {}):
        return False
    if _PASSWORD.search(words_of(key)):
        return True
    if isinstance(value, int | float):  # such as the secret of a guessing game
        return False
    return bool(
        _SECRET_TEXT.search(words_of(key))
        or (isinstance(value, str) and _SECRET_VALUE.search(value))
    )


def holds_secret(key: object, value: Any) -> bool:
    """At any depth. A reference to a variable is none."""
    return bool(without_secrets({key: value}) != {key: value})


def without_secrets(flags: Mapping[Any, Any]) -> dict[Any, Any]:
    """For others' eyes. What is written as `${oc.env:NAME}` stays so."""

    def shown(place: Place, value: Any) -> Any:
        is_reference = isinstance(value, str) and re.fullmatch(r"\$\{[\w.:]+\}", value)
        return WITHHELD if is_secret(place[-1], value) and not is_reference else value

    return replaced({k: v for k, v in flags.items() if k != FROM_ENVIRONMENT}, shown)


def disguised(flags: Mapping[str, Any], also: Collection[Place] = ()) -> dict[str, Any]:
    """For comparing: each secret, each reference and each place in `also` is a fingerprint."""
    marks = references_in(flags)

    def shown(place: Place, value: Any) -> Any:
        if place in marks or place in also or is_secret(place[-1], value):
            return f"<hidden {marks.get(place) or fingerprint(value)}>"
        return value

    return replaced({k: v for k, v in flags.items() if k != FROM_ENVIRONMENT}, shown)


def references_in(flags: Mapping[str, Any]) -> dict[Place, str]:
    """With their fingerprints."""
    try:
        return {tuple(place): str(mark) for place, mark in flags.get(FROM_ENVIRONMENT, ())}
    except (TypeError, ValueError):
        return {}


def fingerprint(value: Any) -> str:
    """Tells values apart, and is too short and too slow to find one by."""
    text = repr(value).encode(errors="replace")
    return hashlib.scrypt(text, salt=b"elasticrl", n=2**12, r=8, p=1, dklen=3).hex()


def replaced(values: Any, change: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    """A copy, with `change(place, value)` for each value, from the outside in."""
    if place and (new := change(place, values)) is not values:
        return new
    if isinstance(values, Mapping):
        return {key: replaced(each, change, (*place, key)) for key, each in values.items()}
    if isinstance(values, list | tuple):
        return type(values)(replaced(v, change, (*place, i)) for i, v in enumerate(values))
    return values


def by_place(values: Any) -> dict[Place, Any]:
    """Every value, at any depth."""
    found: dict[Place, Any] = {}
    replaced(values, found.setdefault)
    return found
