"""What a sweep has found: every trial, the best one, and the Pareto front."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from optuna.trial import FrozenTrial, TrialState

from elasticrl.reporting.text import compact, printable
from elasticrl.sweep.plan import Plan
from elasticrl.sweep.process import trial_folder
from elasticrl.sweep.space import as_overrides


class Outcome(NamedTuple):
    number: int
    #: complete, pruned, failed or unfinished.
    state: str
    #: For a pruned trial, its value at its last rung.
    score: float | None
    steps: float | None
    seconds: float | None
    values: dict[str, Any]
    #: Why it failed.
    reason: str | None
    savedir: str


class SweepReport:
    def __init__(self, plan: Plan, folder: Path, trials: Sequence[FrozenTrial]) -> None:
        self._plan, self._folder = plan, folder
        self.outcomes = [_outcome(trial, folder) for trial in trials]
        sweep = plan.sweep
        complete = [each for each in self.outcomes if each.state == "complete"]
        self.front = pareto_front(complete, sweep.cost, sweep.direction == "maximize")
        #: Of those with the highest score, the cheapest.
        self.best = self.front[-1] if self.front else None

    def command(self, outcome: Outcome) -> str:
        """For a shell. It has a group of its own, or it would resume some other run."""
        own = as_overrides({"group": f"{self._folder.name}-best-{outcome.number}"})
        return shlex.join(["elasticrl", "train", *self._plan.arguments(outcome.values), *own])

    def as_data(self) -> dict[str, Any]:
        return {
            "metric": self._plan.metric,
            "direction": self._plan.sweep.direction,
            "cost": self._plan.sweep.cost,
            "trials": [each._asdict() for each in self.outcomes],
            "pareto_front": [each.number for each in self.front],
            "best": self.best.number if self.best else None,
            "command": self.command(self.best) if self.best else None,
        }

    def as_text(self) -> str:
        lines = self._table(self.outcomes)
        if failed := [each for each in self.outcomes if each.reason]:
            lines += ["", *(f"Trial {each.number} failed: {each.reason}" for each in failed)]
        if not (best := self.best):
            return "\n".join(map(printable, [*lines, "", "No trial is complete."]))
        first, verdict = self.outcomes[0], f"{self._plan.metric} {_cell(best.score)}"
        if self._plan.start and first.state == "complete" and first is not best:
            verdict += f", against {_cell(first.score)} at the starting point"
        lines += [
            "",
            f"Pareto front of score against {self._plan.sweep.cost}, cheapest first:",
            *self._table(self.front),
            "",
            f"Best: trial {best.number}, with {verdict}.",
            f"Its checkpoint is in {best.savedir}. To train it again:",
        ]
        return "\n".join([*map(printable, lines), f"  {self.command(best)}"])

    def _table(self, outcomes: Sequence[Outcome]) -> list[str]:
        keys = list(self._plan.space)
        rows = [["trial", "state", "score", "steps", "seconds", *keys]]
        for each in outcomes:
            figures = map(_cell, (each.score, each.steps, each.seconds))
            values = (_value(each.values[key]) if key in each.values else "-" for key in keys)
            rows.append([str(each.number), each.state, *figures, *values])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def pareto_front(outcomes: Sequence[Outcome], cost: str, maximize: bool) -> list[Outcome]:
    """Those that nothing as cheap outscores and nothing cheaper equals, cheapest first."""

    def merit(outcome: Outcome) -> float:
        return (outcome.score or 0.0) * (1 if maximize else -1)

    front: list[Outcome] = []
    for outcome in sorted(outcomes, key=lambda each: (getattr(each, cost), -merit(each))):
        if not front or merit(outcome) > merit(front[-1]):
            front.append(outcome)
    return front


def in_brief(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={_value(value)}" for key, value in values.items())


def _outcome(trial: FrozenTrial, folder: Path) -> Outcome:
    states = {
        TrialState.COMPLETE: "complete",
        TrialState.PRUNED: "pruned",
        TrialState.FAIL: "failed",
    }
    facts = trial.user_attrs
    return Outcome(
        trial.number,
        states.get(trial.state, "unfinished"),
        trial.value,
        facts.get("steps"),
        facts.get("seconds"),
        trial.params,
        facts.get("reason"),
        str(trial_folder(folder, trial.number)),
    )


def _cell(figure: float | None) -> str:
    return "-" if figure is None else compact(figure)


def _value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else as_overrides({"": value})[0][1:]
