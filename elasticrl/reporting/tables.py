"""The scores of groups as text, Markdown or CSV. No name is ever read as markup or a formula."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

from elasticrl.reporting.sink import Row
from elasticrl.reporting.text import number, printable

_FIGURES = (
    "metric",
    "runs",
    "steps",
    "mean",
    "mean_low",
    "mean_high",
    "iqm",
    "iqm_low",
    "iqm_high",
)


def as_text(rows: Sequence[Row]) -> str:
    cells = _cells(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in cells)


def as_markdown(rows: Sequence[Row]) -> str:
    heading, *lines = ([_escaped(cell) for cell in line] for line in _cells(rows))
    return "".join(
        f"| {' | '.join(line)} |\n" for line in (heading, ["---"] * len(heading), *lines)
    )


def as_csv(rows: Sequence[Row]) -> str:
    """A column for each figure, with all its digits."""
    output = io.StringIO()
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    columns = _columns(rows)
    for line in [columns] + [[row.get(key) for key in columns] for row in rows]:
        writer.writerow(map(_inert, line))
    return output.getvalue()


def _columns(rows: Sequence[Row]) -> list[str]:
    return [*dict.fromkeys(key for row in rows for key in row if key not in _FIGURES), *_FIGURES]


def _cells(rows: Sequence[Row]) -> list[list[str]]:
    settings = _columns(rows)[: -len(_FIGURES)]
    shown = {"mean": rows[0]["metric"]}
    shown |= {"iqm": "IQM"} if any(row["iqm"] is not None for row in rows) else {}
    lines = [[*settings, "runs", "steps", *(f"{title} (95% interval)" for title in shown.values())]]
    for row in rows:
        names = [_text(row.get(key)) for key in settings]
        steps = "-" if row["steps"] is None else f"{row['steps']:,}"
        lines.append([*names, str(row["runs"]), steps, *(_figure(row, name) for name in shown)])
    return [list(map(printable, line)) for line in lines]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _figure(row: Row, name: str) -> str:
    value, low, high = (row[f"{name}{end}"] for end in ("", "_low", "_high"))
    if value is None:
        return "-"
    return number(value) + ("" if low is None else f" ({number(low)} to {number(high)})")


def _escaped(cell: str) -> str:
    """An underscore inside a word means nothing to Markdown."""
    return re.sub(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell)


def _inert(value: Any) -> Any:
    """Spreadsheets run text that begins like a formula, unless an apostrophe comes first."""
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    text = printable(_text(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
