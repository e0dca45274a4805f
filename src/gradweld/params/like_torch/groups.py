"""A drop-in's groups, whose values are read as torch reads them."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from gradweld.params.groups import Group, added_arguments
from gradweld.recipe.arguments import Argument, Range
from gradweld.recipe.transform import Arguments, Definition

# Keys of torch's groups that need not be arguments of the rule.
FLAGS = "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"

_ANY = Range(ends="[]")


class TorchGroup(Group):
    """torch checks a constructor's arguments, but takes a group's values as they are."""

    def __init__(self, position: int, definition: Definition, declared: Arguments) -> None:
        self._specs = _unbounded(definition)
        values = {
            name: spec.checked(declared[name], "a parameter group")
            for name, spec in self._specs.items()
            if name != "lr_scale" and declared[name] is not None
        }
        super().__init__(position, definition, {**declared, **values, "lr_scale": 1.0})

    def take(self, values: Arguments) -> None:
        super().take(self._as_torch_reads(values))

    def checked(self, values: Arguments, owner: str) -> dict[str, Any]:
        return super().checked(self._as_torch_reads(values), owner)

    def _checked(self, name: str, value: Any, owner: str) -> Any:
        is_off = value is None and isinstance(self._specs[name].default, bool)
        return False if is_off else super()._checked(name, value, owner)

    def argument(self, name: str) -> Argument:
        return self._specs[name]

    def _as_torch_reads(self, values: Arguments) -> Arguments:
        read = {**values, "lr_scale": 1.0}
        # torch has none of these, and so ignores them in a group.
        read |= {name: self.declared[name] for name in added_arguments(self.definition)}
        return self.definition.as_torch_reads(read)


@functools.cache
def _unbounded(definition: Definition) -> dict[str, Argument]:
    """The rule's arguments, unbounded. A beta of 1 divides by zero, and so stays refused."""
    return {
        name: dataclasses.replace(spec, range=Range(high=1) if name == "betas" else _ANY)
        if spec.range is not None and not spec.whole
        else spec
        for name, spec in definition.arguments.items()
    }
