"""Schedules: functions of the number of updates applied so far, for float arguments.

A skipped step, or one that `accumulate` only holds, is not an update. With `per_epoch=n`, every
count in a schedule is in epochs of n updates, and the value changes once an epoch.
"""

from __future__ import annotations

import bisect
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gradweld.errors import RecipeError

__all__ = [
    "Schedule",
    "inverse_time",
    "milestones",
    "piecewise",
    "polynomial",
    "step",
    "until",
    "warmup_cosine",
    "warmup_linear",
    "warmup_stable_decay",
]


@dataclass(frozen=True, repr=False, eq=False)
class Schedule:
    """A function from the update count to a number. Unlike a lambda, it prints and pickles."""

    _name: str
    _formula: Callable[..., float]
    _arguments: dict[str, Any]
    _per_epoch: int | None

    def __post_init__(self) -> None:
        for key, value in self._arguments.items():
            if key == "schedule":
                self._require(callable(value), "schedule must be a function of the update count")
                continue
            for item in value if isinstance(value, tuple) else [value]:
                number = isinstance(item, numbers.Real) and not isinstance(item, bool)
                if isinstance(item, int) and item.bit_length() > 64:
                    raise RecipeError(f"{self._name}: {key} must be below 2**64")
                self._require(number and math.isfinite(item), f"{key} must be finite numbers")
                self._require(key not in _COUNTS or item >= 0, f"{key} must not be negative")
        per_epoch = 1 if self._per_epoch is None else self._per_epoch
        whole = isinstance(per_epoch, numbers.Integral) and per_epoch > 0
        self._require(whole, "per_epoch must be a whole number of updates above 0")

    def __call__(self, updates: int) -> float:
        """The value after `updates` updates have been applied, so the first update uses 0."""
        try:
            return float(self._formula(updates // (self._per_epoch or 1), **self._arguments))
        except OverflowError:
            raise RecipeError(f"{self!r} overflows after {updates} updates") from None

    def __repr__(self) -> str:
        first, *rest = self._arguments.items()
        rest += [("per_epoch", self._per_epoch)]
        shown = [f"{k}={v!r}" for k, v in rest if v or k not in ("start", "end", "per_epoch")]
        return f"{self._name}({', '.join([repr(first[1]), *shown])})"

    def __reduce__(self) -> Any:
        # As a call of the public function, so that a pickle names nothing internal.
        make = globals()[self._name]
        return functools.partial(make, **self._arguments, per_epoch=self._per_epoch), ()

    def _require(self, holds: bool, problem: str) -> Schedule:
        if not holds:
            raise RecipeError(f"{self!r}: {problem}")
        return self


_COUNTS = frozenset({"warmup", "total", "decay", "every", "at", "power"})


def warmup_cosine(
    peak: float,
    warmup: float,
    total: float,
    *,
    start: float = 0.0,
    end: float = 0.0,
    per_epoch: int | None = None,
) -> Schedule:
    """A line from `start` to `peak` at `warmup`, then half a cosine to `end` at `total`."""
    return _warmup("warmup_cosine", _cosine, per_epoch, peak, warmup, total, start=start, end=end)


def warmup_linear(
    peak: float,
    warmup: float,
    total: float,
    *,
    start: float = 0.0,
    end: float = 0.0,
    per_epoch: int | None = None,
) -> Schedule:
    """A line from `start` to `peak` at `warmup`, then a line to `end` at `total`."""
    return _warmup("warmup_linear", _linear, per_epoch, peak, warmup, total, start=start, end=end)


def warmup_stable_decay(
    peak: float,
    warmup: float,
    total: float,
    decay: float,
    *,
    start: float = 0.0,
    end: float = 0.0,
    per_epoch: int | None = None,
) -> Schedule:
    """Warms up to `peak` and stays there, then falls in a line over the last `decay` updates."""
    name, rest = "warmup_stable_decay", {"decay": decay, "start": start, "end": end}
    schedule = _warmup(name, _linear, per_epoch, peak, warmup, total, **rest)
    return schedule._require(warmup + decay <= total, "warmup + decay must not exceed total")


def milestones(
    value: float, at: Sequence[int], factor: float = 0.1, *, per_epoch: int | None = None
) -> Schedule:
    """`value`, times `factor` from each count in `at` on. Equal to torch's MultiStepLR."""
    arguments = {"value": value, "at": _listed("at", at), "factor": factor}
    return Schedule("milestones", _milestones, arguments, per_epoch)


def step(
    value: float, every: int, factor: float = 0.1, *, per_epoch: int | None = None
) -> Schedule:
    """`value`, times `factor` once more after each `every` counts. Equal to torch's StepLR."""
    schedule = Schedule(
        "step", _step, {"value": value, "every": every, "factor": factor}, per_epoch
    )
    return schedule._require(every > 0, "every must be above 0")


def piecewise(
    values: Sequence[float], at: Sequence[int], *, per_epoch: int | None = None
) -> Schedule:
    """`values[0]` at first, and `values[i + 1]` from the count `at[i]` on."""
    values, at = _listed("values", values), _listed("at", at)
    schedule = Schedule("piecewise", _piecewise, {"values": values, "at": at}, per_epoch)
    schedule._require(len(values) == len(at) + 1, "values needs one entry more than at")
    return schedule._require(all(a < b for a, b in pairwise(at)), "at must increase")


def inverse_time(value: float, decay: float, *, per_epoch: int | None = None) -> Schedule:
    """value / (1 + decay * n), where n is the number of updates applied so far."""
    return Schedule("inverse_time", _inverse_time, {"value": value, "decay": decay}, per_epoch)


def polynomial(
    value: float,
    total: float,
    power: float = 1.0,
    *,
    end: float = 0.0,
    per_epoch: int | None = None,
) -> Schedule:
    """end + (value - end) * (1 - n / total) ** power, and then `end`. As torch's PolynomialLR."""
    arguments = {"value": value, "total": total, "power": power, "end": end}
    schedule = Schedule("polynomial", _polynomial, arguments, per_epoch)
    return schedule._require(total > 0, "total must be above 0")


def until(
    schedule: Callable[[int], float], total: int, *, per_epoch: int | None = None
) -> Schedule:
    """Any schedule up to the count `total`, and from then on its value at `total`.

    A CUDA graph reads its rates from a table, so it needs a schedule with such an end.
    """
    ended = Schedule("until", _until, {"schedule": schedule, "total": total}, per_epoch)
    return ended._require(total == int(total), "total must be a whole number")


def last_change(schedule: Callable[[int], Any]) -> int | None:
    """A number of updates from which on the value stays the same, or None if none is known."""
    if not isinstance(schedule, Schedule):
        return None
    arguments = schedule._arguments
    end = max(arguments["at"], default=0) if "at" in arguments else arguments.get("total")
    return None if end is None else math.ceil(end) * (schedule._per_epoch or 1)


def total_of(schedule: Schedule) -> int | None:
    """The length of the run that it was made for, in updates, if it has one."""
    return last_change(schedule) if "total" in schedule._arguments else None


def warmup_of(schedule: Schedule) -> int:
    """The updates in its warm-up, if it has one."""
    return math.ceil(float(schedule._arguments.get("warmup", 0))) * (schedule._per_epoch or 1)


def _warmup(
    name: str,
    formula: Callable[..., float],
    per_epoch: int | None,
    peak: float,
    warmup: float,
    total: float,
    **rest: float,
) -> Schedule:
    arguments = {"peak": peak, "warmup": warmup, "total": total, **rest}
    schedule = Schedule(name, formula, arguments, per_epoch)
    return schedule._require(
        warmup <= total and total > 0, "total must be above 0, and includes warmup"
    )


def _listed(name: str, values: Any) -> tuple[Any, ...]:
    if isinstance(values, str) or not hasattr(values, "__iter__"):
        raise RecipeError(f"a schedule's {name} must be a list; got {values!r}")
    return tuple(values)


def _left(n: int, length: float, total: float) -> float:
    """The share still to come of the last `length` counts before `total`."""
    return 0.0 if n >= total else 1.0 if n <= total - length else (total - n) / length


def _linear(
    n: int,
    peak: float,
    warmup: float,
    total: float,
    start: float,
    end: float,
    decay: float | None = None,
) -> float:
    if n < warmup:
        return start + (peak - start) * n / warmup
    return end + (peak - end) * _left(n, total - warmup if decay is None else decay, total)


def _cosine(n: int, peak: float, warmup: float, total: float, start: float, end: float) -> float:
    if n < warmup:
        return _linear(n, peak, warmup, total, start, end)
    return end + (peak - end) * (1 - math.cos(math.pi * _left(n, total - warmup, total))) / 2


def _milestones(n: int, value: float, at: Sequence[int], factor: float) -> float:
    return value * factor ** sum(count <= n for count in at)


def _step(n: int, value: float, every: int, factor: float) -> float:
    return value * factor ** (n // every)


def _piecewise(n: int, values: Sequence[float], at: Sequence[int]) -> float:
    return values[bisect.bisect_right(at, n)]


def _inverse_time(n: int, value: float, decay: float) -> float:
    return value / (1 + decay * n)


def _polynomial(n: int, value: float, total: float, power: float, end: float) -> float:
    return end if n >= total else end + (value - end) * math.pow(1 - n / total, power)


def _until(n: int, schedule: Callable[[int], float], total: int) -> float:
    return schedule(min(n, int(total)))
