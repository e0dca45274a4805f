"""The arguments of transforms, read from the recipe and `param_groups` afresh on every step."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gradweld.errors import RecipeError
from gradweld.params.param import TrainedParam
from gradweld.params.ramps import Ramp
from gradweld.recipe.arguments import Argument, Mark, is_sequence
from gradweld.recipe.chain import Form, form_of
from gradweld.recipe.transform import Arguments, Definition, show

# What torch's schedulers leave in a group, by the value that they drive.
SCHEDULER_TRACES = {"lr": "initial_lr", "betas": "max_momentum", "momentum": "max_momentum"}

_UNSEEN = ...
# A scheduler that ends at 0 may miss it by this much, as LinearLR does.
_ROUNDING = 1e-12


class TransformValues:
    """The current arguments of one transform."""

    def __init__(self, position: int, definition: Definition, declared: Arguments) -> None:
        self.position = position
        self.definition = definition
        self.declared = declared
        known = definition.arguments
        self.scheduled = [name for name, value in declared.items() if known[name].scheduled(value)]
        self.varies = bool(self.scheduled) or any(map(_mutable, declared.values()))
        # What tracing may know of the arguments. The object is replaced only when they change.
        self.form: Form = form_of(definition, declared)
        # The numbers that programs read, by the argument's name and the index within it.
        self.numbers: dict[tuple[str, int], float] = {}
        # Each number's index in `_array`. See `publish`.
        self.places: dict[tuple[str, int], int] = {}
        self._array = np.zeros(0)
        self._last: dict[str, Any] = {}
        # The scheduled values that were last written to the group. At first, those of update 1.
        self.written = self.at(0)
        self.take({**declared, **self.written})

    def at(self, updates: int) -> dict[str, Any]:
        """The scheduled values after `updates` updates."""
        known, owner = self.definition.arguments, self.definition.__name__
        return {
            name: known[name].at(self.declared[name], updates, owner) for name in self.scheduled
        }

    def publish(self, array: np.ndarray, start: int) -> None:
        """From now on, keeps the numbers in `array` too, from `start` on."""
        self.places = {key: start + i for i, key in enumerate(self.numbers)}
        self._array = array
        array[start : start + len(self.numbers)] = list(self.numbers.values())

    def take(self, values: Arguments) -> None:
        """Checks `values`, which hold no schedule, and makes them the current ones."""
        for name, spec in self.definition.arguments.items():
            value = values[name]
            if value is self._last.get(name, _UNSEEN):
                continue
            checked = self._checked(name, value, self.definition.__name__)
            scheduled = name in self.scheduled
            for index, number in spec.numbers(checked, scheduled):
                self.numbers[name, index] = number
                if (name, index) in self.places:
                    self._array[self.places[name, index]] = number
            if not scheduled and (name, form := spec.form(checked)) not in self.form:
                self.form = tuple((key, form if key == name else old) for key, old in self.form)
            # A tensor or a list can change in place, and must be read every time.
            self._last[name] = _UNSEEN if _mutable(value) else value

    def checked(self, values: Arguments, owner: str) -> dict[str, Any]:
        return {
            name: self._checked(name, values[name], owner) for name in self.definition.arguments
        }

    def argument(self, name: str) -> Argument:
        return self.definition.arguments[name]

    def _checked(self, name: str, value: Any, owner: str) -> Any:
        spec = self.argument(name)
        if isinstance(value, float) and -_ROUNDING < value < 0 and value not in (spec.range or ()):
            value = 0.0
        checked = spec.checked(value, owner)
        if type(checked) is not float and spec.scheduled(checked):
            raise RecipeError(f"{owner}: a schedule for {name} belongs in the recipe")
        return checked

    def form_for(self, checked: Arguments) -> Form:
        # A schedule that passes through 0 must not switch anything off.
        return form_of(
            self.definition, {**checked, **{n: self.declared[n] for n in self.scheduled}}
        )


class Group(TransformValues):
    """The parameters of one entry of `param_groups`, and their rule's arguments."""

    def __init__(self, position: int, definition: Definition, declared: Arguments) -> None:
        super().__init__(position, definition, declared)
        self.params: list[TrainedParam] = []
        self.tensors: list[torch.Tensor] = []
        # The objects that were in the group when it was last read.
        self._read: list[Any] = []
        # See `borrow_betas`.
        self.borrowed: Any = None
        # The recipe's `lr`. While there is a ramp, `declared` has that in its place.
        self.own_rate: Any = declared.get("lr")
        self.ramp: Ramp | None = None

    def follow(self, ramp: Ramp | None) -> None:
        if ramp != self.ramp:
            rate = self.own_rate if ramp is None else ramp.around(self.own_rate)
            self.ramp, self.declared = ramp, {**self.declared, "lr": rate}

    def has_its_tensors(self, group: Mapping[str, Any]) -> bool:
        tensors = group["params"]
        return len(tensors) == len(self.tensors) and all(map(operator.is_, tensors, self.tensors))

    def visible(self, values: Arguments) -> dict[str, Any]:
        """The values that belong in a group: those that a checkpoint can hold."""
        known = self.definition.arguments
        return {
            name: value for name, value in values.items() if known[name].belongs_in_group(value)
        }

    def initial(self) -> dict[str, Any]:
        return self.visible({**self.declared, **self.written})

    def record(self) -> dict[str, Any]:
        """What the recipe said, so that a load can tell an edited recipe from a scheduler."""
        plain = {k: None if k in self.scheduled else plainly(v) for k, v in self.declared.items()}
        return {"name": self.definition.__name__, "declared": self.visible(plain)}

    def borrow_betas(self, group: dict[str, Any]) -> None:
        """Beside a rule with betas, OneCycleLR and CyclicLR cycle `betas[0]` in every group."""
        if "betas" not in self.declared:
            self.borrowed = group["betas"] = (plainly(group.get("momentum", 0.0)),)

    def advance(self, group: dict[str, Any], updates: int) -> None:
        """Brings the group up to date for the next update."""
        if self.borrowed is not None and "momentum" in self.declared:
            if tuple(group.get("betas", self.borrowed)) != self.borrowed:
                group["momentum"] = group["betas"][0]
                self.borrowed = tuple(group["betas"])
        for name in self.scheduled:
            edited = plainly(group.get(name, self.written[name])) != plainly(self.written[name])
            if edited or SCHEDULER_TRACES.get(name) in group:
                raise RecipeError(
                    f"{self.definition.__name__}: {name} has a schedule in the recipe, "
                    f"{show(self.declared[name])}, and a torch scheduler or other code also sets "
                    f"it in param_groups. Remove one of the two"
                )
        if self.scheduled:
            self.written = self.at(updates)
            group.update(self.written)

    def read(self, group: Mapping[str, Any]) -> bool:
        """Reads the group's values. False if each is the same object as in the last read."""
        if len(group) == len(self._read) and all(map(operator.is_, group.values(), self._read)):
            return False
        self._read = []
        self.take({**self.declared, **self.written, **group})
        if not any(value is _UNSEEN for value in self._last.values()):
            self._read = list(group.values())
        return True


@functools.cache
def added_arguments(definition: Definition) -> list[str]:
    """The rule's arguments that torch lacks."""
    return [name for name, spec in definition.arguments.items() if Mark.ADDED in spec.marks]


def plainly(value: Any) -> Any:
    """A group's value in a form that `==` can compare."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.item() if math.prod(value.shape) == 1 else value.tolist()
    return tuple(map(plainly, value)) if is_sequence(value) else value


def _mutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_mutable, value))
    return type(value) is not float and (
        isinstance(value, torch.Tensor | np.ndarray) or is_sequence(value)
    )
