"""Where the groups and the state of a drop-in follow `torch.optim`, and not a recipe's rules."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch

from gradweld.interop.tensors import dtensor
from gradweld.params.groups import Group, plainly
from gradweld.recipe import resolve
from gradweld.recipe.arguments import Argument, Mark, Range
from gradweld.recipe.parameters import Parameter, Source
from gradweld.recipe.transform import Arguments, Definition, blamed

# Keys of torch's groups that need not be arguments of the rule.
FLAGS = "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"

_ONLY_FROM_DEFAULTS = ("initial_accumulator_value",)
_ANY = Range(ends="[]")
_BUFFER = "momentum_buffer"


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
        read |= {name: self.declared[name] for name in _added(self.definition)}
        return self.definition.as_torch_reads(read)


@functools.cache
def _added(definition: Definition) -> list[str]:
    return [name for name, spec in definition.arguments.items() if Mark.ADDED in spec.marks]


@functools.cache
def _unbounded(definition: Definition) -> dict[str, Argument]:
    """The rule's arguments, unbounded. A beta of 1 divides by zero, and so stays refused."""
    return {
        name: dataclasses.replace(spec, range=Range(high=1) if name == "betas" else _ANY)
        if spec.range is not None and not spec.whole
        else spec
        for name, spec in definition.arguments.items()
    }


def assign(recipe: resolve.Recipe, sources: Sequence[Source]) -> resolve.Assignment:
    """One group for each source, with all its tensors, even if it is empty or cannot be trained."""
    ((position, rule),) = recipe.rules.items()
    # This refuses what the rule cannot take, such as a vector under Muon.
    result = recipe.assign([Source([p for s in sources for p in s.parameters], {})])
    for parameter in (p for p in result.idle if p.tensor.is_complex()):
        with blamed(f"{rule.definition.__name__}, on {parameter.name}"):
            rule.definition.accept(rule.arguments, parameter)
    result.coverage.found |= {(position,), (position, "acts")}
    result.idle, result.groups = [], []
    ignored = {*_ONLY_FROM_DEFAULTS, *_added(rule.definition)}
    for source in sources:
        given = {k: v for k, v in source.options.items() if k not in ignored}
        values = {name: given.get(name, old) for name, old in rule.arguments.items()}
        members = [resolve.Member(parameter, (position,)) for parameter in source.parameters]
        result.groups.append(resolve.ResolvedGroup(position, values, dict(source.options), members))
    return result


def rename_clashes(known: Sequence[Parameter], new: Sequence[Parameter]) -> None:
    """torch lets two parameters have one name. Here the later one gets its number added."""
    taken = {name for parameter in known for name in parameter.names}
    for number, parameter in enumerate(new, len(known)):
        if not taken.isdisjoint(parameter.names):
            parameter.name = f"{parameter.name}#{number}"
            parameter.names = [parameter.name]
        taken.update(parameter.names)


def as_given(source: Source, group: Group, made: dict[str, Any]) -> dict[str, Any]:
    """Completes the caller's own dict from `made`. In torch, that dict becomes the group."""
    live = {} if source.group is None else source.group
    if source.listed is not None:
        if len(source.listed) > len(source.parameters):
            warnings.warn(
                "optimizer contains a parameter group with duplicate parameters. Each is updated "
                "once in a step",
                stacklevel=6,
            )
        made["params"] = [tensor for _, tensor in source.listed]
        if "param_names" in made and source.listed:
            made["param_names"] = [name for name, _ in source.listed]
    live.update(made | group.written)
    return live


def count_by_buffer(state: dict[str, Any], keys: Collection[str]) -> None:
    """torch's SGD and Muon count no steps, and tell the first one by a missing momentum buffer.

    This makes `step` in a parameter's state agree. `keys` is the state that programs use.
    """
    if {*keys} != {"step", _BUFFER}:
        return
    if (buffer := state.get(_BUFFER)) is None:
        state.pop(_BUFFER, None)
        state.pop("step", None)
    elif "step" not in state or (plainly(state["step"]) == 0 and _any_nonzero(buffer)):
        state["step"] = 1.0


def _any_nonzero(buffer: Any) -> bool:
    return isinstance(buffer, torch.Tensor) and bool(dtensor.local(buffer).any())
