"""Who a game was played as, and whether that fits a `character` setting."""

import re

from elasticrl.errors import UserError, suggestion
from elasticrl.nethack.config import ALIGNMENTS, GENDERS, RACES, ROLES

_ESCAPE = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_WELCOME = re.compile(
    rb"You\s+are\s+an?\s+(lawful|neutral|chaotic)\s+(?:(male|female)\s+)?"
    rb"(human|elven|dwarven|gnomish|orcish)\s+([A-Z][a-z]+)"
)


def character_welcomed(output: bytes) -> str | None:
    """The character, as in `mon-hum-neu-mal`, that the game's first message greets."""
    found = _WELCOME.search(_ESCAPE.sub(b" ", output))
    if not found:
        return None
    alignment, gender, race, role = (word.decode().lower() for word in found.groups(b""))
    # The message leaves out a gender that the role's name implies.
    gender = gender or ("female" if role in ("cavewoman", "priestess", "valkyrie") else "male")
    return "-".join(word[:3] for word in (role, race.replace("elv", "elf"), alignment, gender))


def required_traits(character: str) -> frozenset[str]:
    """The role and race that `character` names; none for `@`.

    As in hihack, alignment and gender choose no games: `mon-hum-neu-mal` means every monk.
    """
    known = (*ROLES, *RACES, *ALIGNMENTS, *GENDERS)
    traits = set()
    for word in character.lower().split("-"):
        trait = word.replace("elv", "elf")[:3]
        if trait in known and word != "random":
            traits.add(trait)
        elif word not in ("@", "*", "random"):
            raise UserError(
                f"character={character}: '{word}' is no role, race, alignment or gender."
                f"{suggestion(trait, known)} Use a form like mon-hum-neu-mal, or @ for any."
            )
    return frozenset(traits.intersection(ROLES + RACES))


def has_traits(character: str | None, traits: frozenset[str]) -> bool:
    return traits.issubset(character.split("-") if character else ())
