"""Which settings are secrets, and how settings are shown or compared without them."""

import hashlib
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from elasticrl.errors import RunError

#: Among stored settings: `[place, fingerprint]` for each that is written as `${oc.env:NAME}`.
FROM_ENVIRONMENT = "from_environment"
WITHHELD = "<withheld>"
#: The keys and indices that lead to a value.
Place = tuple[Any, ...]

#: Names that can only be a credential's.
_CREDENTIAL = re.compile(
    r"pass_?(word|wd|phrase|code)|^(pwd?|pass|pin|jwt)$"
    r"|(^|_)(credentials?|creds|authorization)(_|$)"
    r"|(api|access|auth|bearer|private|licen[cs]e|ssh|account|signing|encryption|app|client|service"
    r"|session|refresh|secret|hf)_?(key|token|secret)"
)
#: Names that a game has too. With a value of some length, they count.
_MAY_BE_ONE = re.compile(
    r"(^|_)(secrets?|auth|bearer|jwt|(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!mask_)token)(_|$)"
    r"|_(pwd?|pass|pin)$|(^|_)(cookies?|dsn)$|[a-z](token|secret)$"
)
#: A login, a URL with a signature, a command's option, or how some services' tokens begin.
_SECRET_VALUE = re.compile(
    r"://[^/\s]+@|^[^\s:/]+:[^\s/]+@\w"
    r"|\b(password|passwd|pwd|secret|\w*token|api_?key|sig|signature)=\S"
    r"|--[\w-]*(password|token|secret|api-?key) \S|^(Bearer|Authorization:?) \S"
    r"|^(sk-|hf_|gh[opsu]_|github_pat_|glpat-|xox.-)[\w-]{16}|^A[KS]IA\w{16}$"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY",
    re.IGNORECASE,
)
_RANDOM_LOOKING = re.compile(r"(?=.*\d.*\d)(?=.*[A-Za-z])\S{12,}")


def words_of(key: object) -> str:
    """`apiKey`, `API-KEY` and `api.key` all give `api_key`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W+", "_", str(key)).lower()


def is_credential(key: object) -> bool:
    return bool(_CREDENTIAL.search(words_of(key)))


def is_secret(key: object, value: Any) -> bool:
    """By its name, or by its looks. A mapping or a list is one if it has a secret's name."""
    if isinstance(value, bool | None) or value in ("", [], {}):
        return False
    if is_credential(key):
        return True
    name = words_of(key)
    if isinstance(value, int | float):  # such as the secret of a guessing game, or a reward
        return isinstance(value, int) and value >= 10**6 and name in ("token", "key")
    if _MAY_BE_ONE.search(name) and len(str(value)) > 3:
        return True
    if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        return any(_SECRET_VALUE.search(f"{a} {b}") for a, b in itertools.pairwise(value))
    if not isinstance(value, str):
        return False
    is_key = name.split("_")[-1] == "key" and _RANDOM_LOOKING.fullmatch(value)
    return bool(is_key or _SECRET_VALUE.search(value))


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


def masked(text: str, private: Collection[str]) -> str:
    for each in sorted(private, key=len, reverse=True):
        text = text.replace(each, WITHHELD)
    return text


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


@contextmanager
def withholding(private: Collection[str]) -> Iterator[None]:
    """Takes these texts out of the message of an error that ends the run."""
    try:
        yield
    except RunError as error:
        error.args = (masked(str(error), private),)
        raise
