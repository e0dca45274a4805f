"""Reading a rule's values from torch's `param_groups`, afresh on every step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gradweld.errors import RecipeError
from gradweld.launch.item import Key
from gradweld.recipe.chain import Form, form_of
from gradweld.recipe.transform import Arguments, Definition, show

# What torch's schedulers leave in a group, by the value that they drive.
SCHEDULER_TRACES = {"lr": "initial_lr", "betas": "max_momentum", "momentum": "max_momentum"}

_UNSEEN = ...


class Values:
    """The arguments of one transform. For a rule, there is one of these for each group."""

    def __init__(self, position: int, definition: Definition, declared: Arguments) -> None:
        self.position = position
        self.definition = definition
        self.declared = declared
        known = definition.arguments
        self.scheduled = [name for name, value in declared.items() if known[name].scheduled(value)]
        self.form: Form = form_of(definition, declared)
        self._numbers: dict[Key, float] = {}
        self._last: dict[str, Any] = {}

    def at(self, updates: int) -> dict[str, Any]:
        """The scheduled values after `updates` updates."""
        known, owner = self.definition.arguments, self.definition.__name__
        return {
            name: known[name].at(self.declared[name], updates, owner) for name in self.scheduled
        }

    def numbers(self, values: Arguments) -> dict[Key, float]:
        """Checks `values`, which hold no schedule, and gives the numbers that programs read."""
        known = self.definition.arguments
        for name, spec in known.items():
            value = values[name]
            if value is self._last.get(name, _UNSEEN):
                continue
            checked = self._checked(name, value, self.definition.__name__)
            scheduled = name in self.scheduled
            for index, number in spec.numbers(checked, scheduled):
                self._numbers["argument", self.position, name, index] = number
            if not scheduled:
                self.form = tuple((k, spec.form(checked) if k == name else f) for k, f in self.form)
            # A tensor or a list can change in place, and must be read every time.
            self._last[name] = _UNSEEN if _mutable(value) else value
        return self._numbers

    def checked(self, values: Arguments, owner: str) -> dict[str, Any]:
        return {
            name: self._checked(name, values[name], owner) for name in self.definition.arguments
        }

    def _checked(self, name: str, value: Any, owner: str) -> Any:
        spec = self.definition.arguments[name]
        checked = spec.checked(value, owner)
        if type(checked) is not float and spec.scheduled(checked):
            raise RecipeError(f"{owner}: a schedule for {name} belongs in the recipe")
        return checked

    def form_for(self, checked: Arguments) -> Form:
        # A schedule that passes through 0 must not switch anything off.
        return form_of(
            self.definition, {**checked, **{n: self.declared[n] for n in self.scheduled}}
        )


class GroupValues(Values):
    def __init__(self, position: int, definition: Definition, declared: Arguments) -> None:
        super().__init__(position, definition, declared)
        # The scheduled values as we last wrote them.
        self.written = self.at(0)
        # See `borrow_betas`.
        self.borrowed: Any = None

    def visible(self, values: Arguments) -> dict[str, Any]:
        """The values that belong in a group: those that a checkpoint can hold."""
        known = self.definition.arguments
        return {name: value for name, value in values.items() if not known[name].is_object}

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

    def read(self, group: Mapping[str, Any]) -> dict[Key, float]:
        return self.numbers({**self.declared, **self.written, **group})


def plainly(value: Any) -> Any:
    """A group's value in a form that `==` can compare."""
    if isinstance(value, tuple | list):
        return tuple(map(plainly, value))
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def _mutable(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_mutable, value))
    return isinstance(value, torch.Tensor | list)
