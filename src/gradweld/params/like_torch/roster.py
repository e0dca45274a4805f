"""A drop-in's parameters: each of the caller's groups stays one, and any code may edit them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradweld.errors import RecipeError
from gradweld.params.groups import Group, added_arguments
from gradweld.params.like_torch.groups import TorchGroup
from gradweld.params.roster import Roster
from gradweld.params.table import PROGRESS, RULE
from gradweld.recipe import parameters, resolve
from gradweld.recipe.parameters import Parameter, Source
from gradweld.recipe.transform import blamed

_ONLY_FROM_DEFAULTS = ("initial_accumulator_value",)


class DropInRoster(Roster):
    group_type = TorchGroup

    def _assign(self, sources: Sequence[Source]) -> resolve.Assignment:
        """One group for each source, with all its tensors, even if none can be trained."""
        ((position, rule),) = self._table.recipe.rules.items()
        # This refuses what the rule cannot take, such as a vector under Muon.
        result = self._table.recipe.assign([Source([p for s in sources for p in s.parameters], {})])
        for parameter in (p for p in result.idle if p.tensor.is_complex()):
            with blamed(f"{rule.definition.__name__}, on {parameter.name}"):
                rule.definition.accept(rule.arguments, parameter)
        result.coverage.found |= {(position,), (position, "acts")}
        result.idle, result.groups = [], []
        ignored = {*_ONLY_FROM_DEFAULTS, *added_arguments(rule.definition)}
        for source in sources:
            given = {k: v for k, v in source.options.items() if k not in ignored}
            values = {name: given.get(name, old) for name, old in rule.arguments.items()}
            members = [resolve.Member(parameter, (position,)) for parameter in source.parameters]
            result.groups.append(
                resolve.ResolvedGroup(position, values, dict(source.options), members)
            )
        return result

    def _is_checked(self, tensor: torch.Tensor) -> bool:
        return tensor.requires_grad and not torch.nn.parameter.is_lazy(tensor)

    def _check_new(self, sources: Sequence[Source], new: Sequence[Parameter]) -> None:
        known = self._table.parameters
        # torch takes a group without parameters.
        if not (new or known or self._team.topology.pipelined) and sources[0].group is None:
            raise RecipeError("the optimizer got no parameters")
        self._refuse_known(new)
        _rename_clashes(known, new)
        parameters.check_names([*known, *new])

    def _new_entries(
        self, sources: Sequence[Source], groups: Sequence[Group], assignment: resolve.Assignment
    ) -> list[dict[str, Any]]:
        made = super()._new_entries(sources, groups, assignment)
        return list(map(_as_given, sources, groups, made))

    def _take_groups(self) -> None:
        """Lists the parameters anew. As in torch, state belongs to a tensor, wherever it is."""
        if self._team.topology.pipelined:
            super()._take_groups()
            return
        live = self._table.param_groups
        sources = (
            parameters.collect([{"params": values["params"]} for values in live]) if live else []
        )
        for source, values in zip(sources, live, strict=True):
            source.options = self._declared(values)
            self._name(source, values)
        listed = [parameter for source in sources for parameter in source.parameters]
        _rename_clashes([], listed)
        groups = self._groups_of(self._assign(sources))
        self._check(groups)

        for group, values in zip(groups, live, strict=True):
            group.written = {name: values.get(name, first) for name, first in group.written.items()}
            if self._table.named:
                # A checkpoint is matched by name, so the names must move with their tensors.
                names = {param.tensor: param.name for param in group.params}
                values["param_names"] = [names[tensor] for tensor in values["params"]]
            values |= {PROGRESS: vars(self._progress), RULE: group.record()}
        self._table.list_parameters(listed, self._table.frozen, [])
        self._table.list_groups(groups, live)

    def _declared(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """What the group was first given, or what it holds now if it is a new one."""
        record = values.get(RULE)
        if old := next((group for group in self._table.groups if group.record() == record), None):
            return dict(old.declared)
        return dict(values)

    def _name(self, source: Source, values: Mapping[str, Any]) -> None:
        """Without names, a parameter goes by its new position, as it would after a resume."""
        if not self._table.named:
            return
        names: Sequence[str] = values.get("param_names", ())
        given = dict(zip(values["params"], names, strict=False))
        known = {parameter.tensor: parameter for parameter in self._table.parameters}
        for parameter in source.parameters:
            if (old := known.get(parameter.tensor)) is not None:
                vars(parameter).update(vars(old))
            else:
                parameter.name = given.get(parameter.tensor, parameter.name)
                parameter.names = [parameter.name]


def _rename_clashes(known: Sequence[Parameter], new: Sequence[Parameter]) -> None:
    """torch lets two parameters have one name. Here the later one gets its number added."""
    taken = {name for parameter in known for name in parameter.names}
    for number, parameter in enumerate(new, len(known)):
        if not taken.isdisjoint(parameter.names):
            parameter.name = f"{parameter.name}#{number}"
            parameter.names = [parameter.name]
        taken.update(parameter.names)


def _as_given(source: Source, group: Group, made: dict[str, Any]) -> dict[str, Any]:
    """Completes the caller's own dict from `made`. In torch, that dict becomes the group."""
    live = {} if source.group is None else source.group
    if source.listed is not None:
        if len(source.listed) > len(source.parameters):
            warnings.warn(
                "optimizer contains a parameter group with duplicate parameters. Each is updated "
                "once in a step",
                stacklevel=7,
            )
        made["params"] = [tensor for _, tensor in source.listed]
        if "param_names" in made and source.listed:
            made["param_names"] = [name for name, _ in source.listed]
    live.update(made | group.written)
    return live
