"""What some games of NetHack came to, in words."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from elasticrl.nethack.actions import Action
from elasticrl.reporting.text import printable

DEATHS_SHOWN = 6
WIDTH = 100
PERCENTILES = {"least": 0, "10%": 10, "25%": 25, "median": 50, "75%": 75, "90%": 90, "most": 100}


def describe(
    records: Sequence[dict[str, Any]], actions: Sequence[Action], counts: Sequence[int]
) -> list[str]:
    """Lines on the spread of scores and depths, the commonest deaths, and the actions taken."""
    lines = ["".join([" " * 6, *(f"{name:>9}" for name in ("mean", "±", *PERCENTILES))])]
    for key in ("score", "depth", "turns"):
        values = np.array([record[key] for record in records])
        error = f"{values.std(ddof=1) / len(values) ** 0.5:,.1f}" if len(values) > 1 else ""
        spread = np.percentile(values, list(PERCENTILES.values()))
        cells = (f"{values.mean():,.1f}", error, *(f"{each:,.0f}" for each in spread))
        lines.append("".join([f"{key.title():<6}", *(f"{cell:>9}" for cell in cells)]))

    deaths = Counter(printable(record["death"]) for record in records)
    taken: Counter[str] = Counter()
    for action, count in zip(actions, counts, strict=True):
        taken[action.name] += count
    return lines + _shares("Deaths", deaths, DEATHS_SHOWN) + _shares("Actions", taken, None)


def _shares(title: str, counts: Counter[str], most: int | None) -> list[str]:
    shown = [f"{name} {100 * n / counts.total():.3g}%" for name, n in counts.most_common(most) if n]
    shown += [f"{name} never" for name, n in counts.items() if not n]
    unbroken = ", ".join(each.replace(" ", "\0") for each in shown)
    lines = textwrap.wrap(f"{title}: {unbroken}.", WIDTH, subsequent_indent="  ")
    return [line.replace("\0", " ") for line in lines]
