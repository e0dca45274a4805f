"""The arguments of transforms: what they accept, and which of them are traced."""

from __future__ import annotations

import difflib
import inspect
import math
import numbers
import reprlib
import typing
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import torch

from gradweld.compiler.trace.value import Number
from gradweld.errors import RecipeError

REQUIRED = inspect.Parameter.empty
_LEAST, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Range:
    """The numbers that an argument accepts; `ends` is the pair of brackets, as in "[)"."""

    low: float = -math.inf
    high: float = math.inf
    ends: str = "()"

    def __contains__(self, x: float) -> bool:
        # A kernel sees 0 or inf in place of a number that fp32 cannot hold.
        in_fp32 = x * math.inf if abs(x) > _LARGEST else 0.0 if abs(x) < _LEAST else x
        return self.spans(x) and self.spans(in_fp32)

    def spans(self, x: float) -> bool:
        above = x >= self.low if self.ends[0] == "[" else x > self.low
        return above and (x <= self.high if self.ends[1] == "]" else x < self.high)

    def __str__(self) -> str:
        return f"{self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"


class Mark(Enum):
    # In a form: a number, whose value the kernels read on each step.
    TRACED = "traced"
    # In an annotation: the transform receives None for 0, and so can leave out its state.
    ZERO_IS_OFF = "zero is off"
    # In an annotation: any object. The traced function learns only whether it was given.
    OBJECT = "object"
    # In an annotation: any constant. Floats and schedules are traced, also in a flat tuple.
    AS_GIVEN = "as given"
    # In an annotation: a group holds it only if it is not the default. A distributed checkpoint
    # must have every key of the group that it is loaded into, and earlier ones lack this one.
    ADDED = "added"


Finite = Annotated[Number, Range()]
NonNegative = Annotated[Number, Range(0, ends="[)")]
Positive = Annotated[Number, Range(0)]
Limit = Annotated[Number, Range(0, ends="(]")]
Fraction = Annotated[Number, Range(0, 1, "[]")]
Betas = Annotated[tuple[Number, Number], Range(0, 1, "[)")]
Switch = Annotated[Number | None, Range(0, ends="[)"), Mark.ZERO_IS_OFF]
Count = Annotated[int, Range(1, ends="[)")]

# What a caller may pass where the traced function takes a `Number`. The generated stubs use it.
NumberOrSchedule = float | torch.Tensor | Callable[[int], float | torch.Tensor]


@dataclass(frozen=True)
class Argument:
    name: str
    default: Any = REQUIRED
    range: Range | None = None
    choices: tuple[Any, ...] | None = None
    whole: bool = False
    marks: tuple[Mark, ...] = ()
    # It is a name that the user chooses, even if it looks like a number.
    is_label: bool = False

    @classmethod
    def of(cls, parameter: inspect.Parameter) -> Argument:
        base, notes = parameter.annotation, []
        if typing.get_origin(base) is Annotated:
            base, *notes = typing.get_args(base)
        return cls(
            parameter.name,
            parameter.default,
            range=next((note for note in notes if isinstance(note, Range)), None),
            choices=typing.get_args(base) if typing.get_origin(base) is Literal else None,
            whole=base in (int, "int") or parameter.name == "dim",
            marks=tuple(note for note in notes if isinstance(note, Mark)),
            is_label=base == str | None,
        )

    def checked(self, value: Any, owner: str) -> Any:
        """`value` in plain Python types. Schedules and tensors stay as they are."""
        # The first test is the path of a scheduled number, on every step.
        if (type(value) is float and self._takes_float and value in self.range) or self.is_object:  # type: ignore[operator]
            return value
        try:
            if Mark.AS_GIVEN in self.marks:
                return _constant(value)
            if self.choices is not None:
                return self._choice(value)
            if isinstance(self.default, tuple | list):
                if not is_sequence(value) or len(value) != len(self.default):
                    raise ValueError(f"{len(self.default)} values, such as {self.default}")
                return tuple(map(self._single, value, self.default))
            if is_sequence(value) and not (_is_number(value) or self._numeric(self.default)):
                return tuple(self._single(item, REQUIRED) for item in value)
            return self._single(value, self.default)
        except ValueError as wanted:
            raise RecipeError(
                f"{owner}: {self.name} must be {wanted}; got {brief(value)}"
            ) from None

    def form(self, value: Any) -> Any:
        """What tracing may know of a checked value: everything but its numbers."""
        if self.is_object:
            return None if value is None else Mark.OBJECT
        if Mark.AS_GIVEN in self.marks:
            return tuple(map(_as_given, value)) if isinstance(value, tuple) else _as_given(value)
        if isinstance(value, tuple):
            return tuple(map(self.form, value))
        if self.whole or value is None or isinstance(value, bool | str):
            return value
        off = Mark.ZERO_IS_OFF in self.marks and not callable(value) and value == 0
        return None if off else Mark.TRACED

    @cached_property
    def _takes_float(self) -> bool:
        return self.range is not None and not (self.whole or isinstance(self.default, tuple))

    def belongs_in_group(self, value: Any) -> bool:
        at_default = Mark.ADDED in self.marks and not callable(value) and value == self.default
        return not (self.is_object or at_default)

    @cached_property
    def is_object(self) -> bool:
        return Mark.OBJECT in self.marks

    def numbers(self, value: Any, scheduled: bool) -> Iterator[tuple[int, float]]:
        """The traced numbers in a checked value that holds no schedule, each with its index."""
        for index, item in enumerate(value if isinstance(value, tuple) else (value,)):
            traced = not isinstance(item, tuple) and self.form(item) is Mark.TRACED
            if traced or (scheduled and _is_number(item)):
                yield index, float(item)

    def scheduled(self, value: Any) -> bool:
        items = value if isinstance(value, tuple) else (value,)
        return not self.is_object and any(map(_is_schedule, items))

    def at(self, value: Any, updates: int, owner: str) -> Any:
        """`value` with each schedule replaced by its number after `updates` updates."""

        def number(item: Any) -> Any:
            if not _is_schedule(item):
                return item
            result = item(updates)
            if not _is_number(result):
                raise RecipeError(f"{owner}: the schedule of {self.name} returned {result!r}")
            return float(result)

        now = tuple(map(number, value)) if isinstance(value, tuple) else number(value)
        return self.checked(now, f"{owner}, scheduled for update {updates}")

    def _choice(self, value: Any) -> Any:
        assert self.choices is not None
        value = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
        if value not in self.choices:
            raise ValueError(f"one of {', '.join(map(repr, self.choices))}")
        return value

    def _numeric(self, default: Any) -> bool:
        return self.range is not None or self.whole or _is_number(default)

    def _single(self, value: Any, default: Any) -> Any:
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()
        if isinstance(default, bool):
            value = value.item() if isinstance(value, torch.Tensor) and _is_number(value) else value
            if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
                raise ValueError("True or False")
            return bool(value)
        if value is None or isinstance(value, bool | str):
            if self._numeric(default) and not (value is None and default is None):
                raise ValueError("a number")
            return value
        if self.whole:
            if not isinstance(value, numbers.Integral):
                raise ValueError("a whole number")
        elif callable(value):
            return value
        elif not _is_number(value):
            raise ValueError("a number or a schedule")
        _check_size(value)
        if self.range is not None and float(value) not in self.range:
            fp32 = " that fp32 can hold" * self.range.spans(float(value))
            raise ValueError(f"a number in {self.range}{fp32}")
        if math.isnan(value):
            raise ValueError("a number")
        if isinstance(value, torch.Tensor):
            return value
        return int(value) if isinstance(value, numbers.Integral) else float(value)


def is_sequence(value: Any) -> bool:
    """Of any type but text, such as a config library's list or an array."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim == 1
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_schedule(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _constant(value: Any) -> Any:
    if is_sequence(value) and not isinstance(value, torch.Tensor):
        return tuple(map(_constant, value))
    value = value.item() if isinstance(value, np.generic) else value
    _check_size(value)
    if isinstance(value, float) and math.isnan(value):
        raise ValueError("free of NaN")
    if not isinstance(value, Hashable):
        raise ValueError("a constant, such as a number, a string or a tuple of these")
    return value


def _check_size(value: Any) -> None:
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError("below 2**64, if it is a whole number")


def _as_given(value: Any) -> Any:
    traced = isinstance(value, float | torch.Tensor) or _is_schedule(value)
    return Mark.TRACED if traced else value


def _is_number(value: Any) -> bool:
    if type(value) is float:
        return True
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print a very long one.
        return repr(x) if x.bit_length() < 100 else f"about 2**{x.bit_length()}"


def brief(value: Any) -> str:
    """Its `repr` for an error message, cut short if it is large."""
    printer = _Brief()
    printer.maxstring = printer.maxother = 200
    printer.maxlevel, printer.maxlist, printer.maxtuple = 3, 10, 10
    return printer.repr(value)


def nearest(word: str, known: Iterable[str], count: int = 3) -> str:
    """The entries of `known` that are most like `word`, for an error message."""
    known = list(known)
    # By their letters, "learning_rate" and "lr" have little in common.
    initials = "".join(part[:1] for part in word.split("_"))
    found = [initials] * (len(initials) > 1 and initials in known)
    found += difflib.get_close_matches(word[:200], known, count, cutoff=0)
    return ", ".join(map(repr, list(dict.fromkeys(found))[:count]))
