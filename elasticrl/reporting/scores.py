"""Final scores of runs, and what the seeds of a group say together."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from elasticrl.errors import UserError
from elasticrl.reporting.grid import RunGroup, describe_run
from elasticrl.reporting.history import Curves, NoRows
from elasticrl.reporting.metrics import choose_keys, spellings
from elasticrl.reporting.sink import EVALUATED, HEADLINES, Row

log = logging.getLogger(__name__)

RESAMPLES = 10_000
#: With fewer, the interquartile mean would leave none out.
FEWEST_FOR_IQM = 4
LAST_SHARE = 0.1


class Ending(NamedTuple):
    savedir: Path
    steps: int
    is_finished: bool
    #: By key: the final score, and the steps at which the rows that make it begin.
    scores: dict[str, tuple[float, float]]


def score_groups(
    groups: Sequence[RunGroup], metric: str | None = None, last: float = LAST_SHARE
) -> list[Row]:
    """A flat dict for each group, with its settings first. What weakens a figure is logged.

    Args:
        groups: as `group_runs` gives them.
        metric: by default the last evaluation, if every run has one, or else the return.
        last: the share of a run's steps, at its end, over which a metric is averaged.
    """
    if not 0 < last <= 1:
        raise UserError(f"The last share of a run is above 0 and at most 1, not {last}.")
    wanted = spellings([metric] if metric else HEADLINES)
    endings = [_finished_if_any(_endings(group.runs, wanted, last)) for group in groups]
    if not (every := [ending for each in endings for ending in each]):
        raise NoRows("No run has saved beyond its first row of metrics yet.")
    if not metric and all(EVALUATED in ending.scores for ending in every):
        metric = EVALUATED
    present = {key for ending in every for key in ending.scores}
    present -= set() if metric else {EVALUATED}
    (key,) = choose_keys([metric] if metric else [], present, every[0].savedir)
    _warn_of_gaps(every, key, last)
    rows = []
    for group, own in zip(groups, endings, strict=True):
        scored = [ending for ending in own if key in ending.scores]
        about = {"metric": key.removeprefix("global/"), "runs": len(scored)}
        steps = {"steps": min((ending.steps for ending in scored), default=None)}
        summary = summarise(np.array([ending.scores[key][0] for ending in scored]))
        rows.append((group.settings or {"group": group.label}) | about | steps | summary)
    return rows


def summarise(scores: np.ndarray) -> dict[str, float | None]:
    """None where there are too few scores for a figure."""
    summary: dict[str, float | None] = {}
    kinds = ("mean", _mean, 1), ("iqm", interquartile_mean, FEWEST_FOR_IQM)
    for name, statistic, fewest in kinds:
        summary |= dict.fromkeys([name, f"{name}_low", f"{name}_high"])
        if len(scores) >= fewest:
            summary[name] = float(statistic(scores))
        if len(scores) >= max(2, fewest):
            summary[f"{name}_low"], summary[f"{name}_high"] = interval(scores, statistic)
    return summary


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Over the last axis, without a quarter of the scores, rounded down, at either end."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def _mean(scores: np.ndarray) -> np.ndarray:
    return scores.mean(-1)


def interval(
    scores: np.ndarray,
    statistic: Callable[[np.ndarray], np.ndarray] = _mean,
    resamples: int = RESAMPLES,
) -> tuple[float, float]:
    """The 95% percentile bootstrap interval. The same scores give the same one, in any order."""
    draws = np.random.default_rng(0).integers(len(scores), size=(resamples, len(scores)))
    estimates = np.sort(statistic(np.sort(scores)[draws]))
    return float(estimates[resamples // 40]), float(estimates[-1 - resamples // 40])


def final_score(curves: Curves, key: str, last: float, since: int = 0) -> tuple[float, float]:
    """With the steps at which its rows begin. Each weighs as the last steps that it covers.

    Steps up to `since` were trained with other settings.
    """
    steps, _, values = curves.series(key)
    final = np.flatnonzero(~np.isnan(values))[-1]
    if key == EVALUATED:
        return float(values[final]), float(steps[final])
    start = max(steps[-1] * (1 - last), since)
    first = min(final, np.searchsorted(steps, start, "right"))
    edges = np.append(steps[first - 1] if first else curves.first_steps, steps[first:])
    weights = np.diff(edges.clip(min=start)) * ~np.isnan(values[first:])
    if not weights.any():
        return float(values[final]), float(edges[0])
    return float(np.nansum(values[first:] * weights) / weights.sum()), float(edges[0])


def _endings(savedirs: Sequence[Path], keys: Sequence[str], last: float) -> list[Ending]:
    endings = []
    for savedir in savedirs:
        try:
            curves = Curves(savedir, keys, only_saved=True)
        except NoRows:
            log.warning("%s is left out: it has no rows of metrics up to its checkpoint.", savedir)
            continue
        _, flags, _, identity = describe_run(savedir)
        scored = [each["steps"] for each in curves.evaluations]
        steps = int(max(curves.steps[-1], *scored, identity.steps if identity else 0))
        changes = identity.changes if identity else ()
        since = max((each.steps for each in changes if each.key != "total_steps"), default=0)
        scores = {key: final_score(curves, key, last, since) for key in keys if key in curves}
        scores = {key: each for key, each in scores.items() if _is_since(curves, key, since)}
        total = flags.get("total_steps", 0)
        if EVALUATED in scores and (played := int(scores[EVALUATED][1])) < steps:
            if identity and not flags.get("eval_interval"):
                del scores[EVALUATED]  # the run has gone on without them
            else:  # its last one is still to come
                steps = played
        endings.append(Ending(savedir, steps, steps >= total, scores))
    return endings


def _is_since(curves: Curves, key: str, since: int) -> bool:
    steps, _, values = curves.series(key)
    return not since or bool((steps[~np.isnan(values)] > since).any())


def _finished_if_any(endings: list[Ending]) -> list[Ending]:
    """A seed that stopped early would pull its group down."""
    finished = [ending for ending in endings if ending.is_finished]
    for ending in endings:
        if not ending.is_finished:
            fate = "is left out" if finished else "is scored as it stands"
            log.warning(
                "%s is unfinished, at %s steps, and %s.", ending.savedir, f"{ending.steps:,}", fate
            )
    return finished or endings


def _warn_of_gaps(endings: Sequence[Ending], key: str, last: float) -> None:
    name, early = key.removeprefix("global/"), []
    for ending in endings:
        if key not in ending.scores:
            log.warning("%s is left out: it has no value of %s.", ending.savedir, name)
        elif ending.scores[key][1] < ending.steps * (1 - 2 * last):
            early.append(ending)
    if early:
        log.warning(
            "The %s of %d run(s) is not from their end alone: for %s it goes back to %s of %s "
            "steps. Set log_interval_steps or eval_interval, and let runs finish.",
            *(name, len(early), early[0].savedir),
            *(f"{early[0].scores[key][1]:,.0f}", f"{early[0].steps:,}"),
        )
