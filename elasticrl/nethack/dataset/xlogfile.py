"""NetHack's xlogfile: a line of tab-separated `key=value` fields for each finished game."""

from pathlib import Path
from typing import TypedDict

#: The fields that make up a character, in the order of `mon-hum-neu-mal`.
TRAIT_FIELDS = ("role", "race", "align", "gender")
_MAX_LINE_BYTES = 1 << 16


class GameOutcome(TypedDict):
    character: str | None
    score: int | None
    turns: int | None
    death: str | None


class Xlog(TypedDict):
    #: By the name of the game's ttyrec file.
    outcomes: dict[str, GameOutcome]
    problems: list[str]


def read_xlogfile(path: Path) -> Xlog:
    outcomes: dict[str, GameOutcome] = {}
    lines = nameless = 0
    with path.open("rb") as file:
        while raw := file.readline(_MAX_LINE_BYTES):
            line = raw.decode("utf-8-sig", "replace").strip()
            if not line:
                continue
            lines += 1
            fields = {key: value for key, _, value in (f.partition("=") for f in line.split("\t"))}
            if name := fields.get("ttyrecname"):
                outcomes.setdefault(name, _outcome(fields))
            else:
                nameless += 1
    problems = []
    if not lines:
        problems.append("empty")
    if nameless:
        problems.append(f"{nameless:,} of {lines:,} lines name no ttyrec, and are ignored")
    return Xlog(outcomes=outcomes, problems=problems)


def _outcome(fields: dict[str, str]) -> GameOutcome:
    traits = [fields.get(key, "").lower() for key in TRAIT_FIELDS]
    return GameOutcome(
        character="-".join(filter(None, traits)) if all(traits[:2]) else None,
        score=_integer(fields.get("points", "")),
        turns=_integer(fields.get("turns", "")),
        death=fields.get("death"),
    )


def _integer(text: str) -> int | None:
    try:
        return int(text)
    except ValueError:
        return None
