"""How large and how deep settings may be. The libraries that read them are slow far below this."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from elasticrl.errors import UserError

MOST_BYTES = 2**20
MOST_VALUES = 20_000
MOST_LEVELS = 20


def require_small(what: str, values: int, levels: int) -> None:
    if levels > MOST_LEVELS:
        raise UserError(f"{what} is nested over {MOST_LEVELS} levels deep, which is the limit.")
    if values > MOST_VALUES:
        raise UserError(f"{what} has over {MOST_VALUES:,} values, which is the limit.")


def check_yaml(what: str, text: str) -> None:
    """Before anything is built from it. An alias counts as all that it stands for."""
    count = 0
    anchors: dict[str | None, tuple[int, int]] = {}
    # For each open list or mapping: its anchor, the count at its start, and the levels below it.
    opened: list[list[Any]] = [[None, 0, 0]]
    for event in yaml.parse(text, yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader):
        levels = 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = 0, MOST_LEVELS + 1  # as an alias inside it would be
            opened.append([event.anchor, count, 0])
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, below = opened.pop()
            count, levels = count + 1, below + 1
            anchors[anchor] = count - start, levels
        elif isinstance(event, yaml.AliasEvent):
            size, levels = anchors.get(event.anchor, (1, 0))
            count += size
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        opened[-1][2] = max(opened[-1][2], levels)
        require_small(what, count, len(opened) - 1 + levels)


def check_override(key: str, text: str) -> None:
    levels = deepest = 0
    for bracket in re.findall(r"[][{}()]", text):
        levels += 1 if bracket in "[{(" else -1
        deepest = max(deepest, levels)
    require_small(f"The setting {key[:60]}", text.count(","), key.count(".") + deepest)


def check_values(what: str, values: Any, follow_references: bool = False) -> None:
    """A reference, `${key}`, counts as all that it stands for, and as a level."""
    count = 0
    waiting: list[tuple[Any, int, tuple]] = [(values, 0, ())]
    while waiting:
        value, level, parents = waiting.pop()
        children: list[tuple[Any, tuple]] = []
        if isinstance(value, dict | list | tuple):
            level += 1
            inner = value.values() if isinstance(value, dict) else value
            children = [(child, (*parents, value)) for child in inner]
        elif follow_references and isinstance(value, str):
            level += bool(children := list(_referred_to(value, parents)))
        count += len(children)
        require_small(what, count, level)
        waiting += [(child, level, above) for child, above in children]


def _referred_to(text: str, parents: tuple) -> Iterator[tuple[Any, tuple]]:
    for dots, path in re.findall(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]-]+)\s*\}", text):
        chain = list(parents[: len(parents) + 1 - len(dots)] if dots else parents[:1])
        try:
            for step in re.findall(r"[\w-]+", path):
                chain.append(chain[-1][step if isinstance(chain[-1], dict) else int(step)])
            yield chain[-1], tuple(chain[:-1])
        except (LookupError, TypeError, ValueError):
            continue  # for OmegaConf to report
