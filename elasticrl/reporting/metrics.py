"""From the name that a user gives a metric to its key in the rows."""

from collections.abc import Collection, Sequence
from pathlib import Path

from elasticrl.errors import UserError, suggestion
from elasticrl.reporting.history import sample_keys
from elasticrl.reporting.sink import HEADLINES


def spellings(metrics: Sequence[str]) -> list[str]:
    """The keys that they may have, the likeliest first."""
    return [key for name in metrics for key in (f"global/{name}", name, f"global/env/{name}")]


def choose_keys(metrics: Sequence[str], present: Collection[str], example: Path) -> list[str]:
    """Without `metrics`, the main curve. The run `example` lends its names to a suggestion."""
    if not metrics:
        defaults = [f"global/{metric}" for metric in HEADLINES]
        return [next((key for key in defaults if key in present), defaults[0])]
    keys = []
    for metric in metrics:
        if not (found := [key for key in spellings([metric]) if key in present]):
            names = {key.removeprefix("global/") for key in sample_keys(example)} - {metric}
            raise UserError(f"No run has a value of '{metric}'.{suggestion(metric, names)}")
        keys.append(found[0])
    return keys
