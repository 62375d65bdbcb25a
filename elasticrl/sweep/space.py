"""What a sweep may vary, and how a value is written on a command line."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

from elasticrl.config.overrides import spelled
from elasticrl.config.values import alternatives
from elasticrl.errors import UserError, suggestion

if TYPE_CHECKING:
    from optuna import Trial

_FORMS = "Write a list of choices, or {low: A, high: B} with `log: true` or a `step` if you like."


@dataclasses.dataclass(frozen=True)
class Choices:
    values: list[Any]

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def extremes(self) -> list[Any]:
        return self.values

    def draw(self, trial: "Trial", key: str) -> Any:
        return trial.suggest_categorical(key, self.values)


@dataclasses.dataclass(frozen=True)
class Range:
    """Both ends are included. It holds whole numbers only if `low` is an int."""

    low: Any
    high: Any
    log: bool = False
    step: Any = None

    def __contains__(self, value: Any) -> bool:
        if not (_is_number(value) and self.low <= value <= self.high):
            return False
        step = self.step or (1 if isinstance(self.low, int) else None)
        return not step or abs(math.remainder((value - self.low) / step, 1)) < 1e-8

    def extremes(self) -> list[Any]:
        return [self.low, self.high]

    def draw(self, trial: "Trial", key: str) -> Any:
        if isinstance(self.low, int):
            return trial.suggest_int(key, self.low, self.high, log=self.log, step=self.step or 1)
        return trial.suggest_float(key, self.low, self.high, log=self.log, step=self.step)


Dimension = Choices | Range


def read_dimension(key: str, written: Any, kind: Any) -> Dimension:
    """`kind` is the key's type, if it has one."""
    if isinstance(written, dict) and {"low", "high"} <= set(written):
        return _read_range(key, written, kind)
    if not (isinstance(written, list) and written):
        raise UserError(f"space.{key} is {written!r}. {_FORMS}")
    if any(isinstance(value, list | dict) or value != value for value in written):
        raise UserError(f"The choices of space.{key} must be numbers, text, booleans or null.")
    return Choices(written)


def _read_range(key: str, written: dict[str, Any], declared: Any) -> Range:
    names = [field.name for field in dataclasses.fields(Range)]
    for name in set(written) - set(names):
        raise UserError(f"space.{key} has no '{name}'.{suggestion(str(name), names)} {_FORMS}")
    log = written.get("log", False)
    numbers = {name: value for name, value in written.items() if name != "log"}
    if not (all(map(_is_number, numbers.values())) and isinstance(log, bool)):
        raise UserError(f"In space.{key}, low, high and step are numbers and log is true or false.")
    kind = _number_type(declared, list(numbers.values()))
    if any(kind(value) != value for value in numbers.values()):
        raise UserError(f"{key} is a whole number, so its low, high and step must be too.")
    found = Range(log=log, **{name: kind(value) for name, value in numbers.items()})
    if not found.low < found.high:
        raise UserError(f"In space.{key}, low ({found.low}) must be below high ({found.high}).")
    if log and (found.low <= 0 or found.step is not None):
        raise UserError(f"With log, space.{key} needs a low above 0, and no step.")
    if found.step is not None and (found.step <= 0 or found.high not in found):
        raise UserError(f"In space.{key}, step must be above 0 and lead from low exactly to high.")
    return found


def _number_type(own: Any, numbers: list[Any]) -> type:
    """The key's own type. Where it has none, as in env.kwargs, the type that the ends have."""
    kinds = alternatives(own)
    declared = [kind for kind in (float, int) if kind in kinds]
    return declared[0] if declared else int if all(type(n) is int for n in numbers) else float


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def as_overrides(values: dict[str, Any]) -> list[str]:
    """`key=value` words that give back exactly these values."""
    return [f"{key}={spelled(value)}" for key, value in values.items()]
