"""Progress as one line of the text log per interval."""

import logging

from elasticrl.reporting.sink import STEPS, Row, Sink
from elasticrl.reporting.text import duration, number

log = logging.getLogger(__name__)


def summary(row: Row, total_steps: int) -> str:
    steps, rate = row[STEPS], row["global/SPS"]
    parts = [f"{steps:,} steps ({steps / total_steps:.1%})", f"{rate:,.0f} steps/s"]
    if (mean_return := row["global/mean_episode_return"]) is not None:
        parts.append(f"return {mean_return:.4g}")
    if (score := row.get("global/env/score")) is not None:
        parts.append(f"score {number(score)}")
    if (accuracy := row.get("global/action_accuracy")) is not None:
        parts.append(f"action accuracy {accuracy:.1%}")
    parts += [f"version {row['model_version']}", f"peers {row['num_peers']}"]
    if rate and steps < total_steps:
        parts.append(f"{duration((total_steps - steps) / rate)} left")
    return ", ".join(parts)


class PlainLines(Sink):
    def __init__(self, total_steps: int) -> None:
        self._total_steps = total_steps

    def write(self, row: Row) -> None:
        log.info("%s", summary(row, self._total_steps))
