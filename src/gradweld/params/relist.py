"""Following other code that has changed which tensors are in `param_groups`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gradweld.interop.distributed.topology import Topology
from gradweld.params import adding, edits, like_torch
from gradweld.params.table import PROGRESS, RULE, ParamTable
from gradweld.recipe import parameters
from gradweld.recipe.parameters import Source


def follow(table: ParamTable) -> None:
    if table.like_torch and not table.topology.pipelined:
        _take_groups(table)
    else:
        edits.follow_swaps(table.groups, table.param_groups, table.state)
        table.list_groups(table.groups)
    table.topology = Topology.find(table.model, table.tensors, *table.topology.given)


def _take_groups(table: ParamTable) -> None:
    """Lists the parameters anew. As in torch, state belongs to a tensor, wherever that stands."""
    live = table.param_groups
    sources = parameters.collect([{"params": values["params"]} for values in live]) if live else []
    for source, values in zip(sources, live, strict=True):
        source.options = _declared(table, values)
        _name(table, source, values)
    listed = [parameter for source in sources for parameter in source.parameters]
    like_torch.rename_clashes([], listed)
    groups = adding.groups_of(table, adding.assign(table, sources))
    adding.check(table, groups)

    for group, values in zip(groups, live, strict=True):
        group.written = {name: values.get(name, first) for name, first in group.written.items()}
        if table.named:
            # A checkpoint is matched by name, so the names must move with their tensors.
            names = {param.tensor: param.name for param in group.params}
            values["param_names"] = [names[tensor] for tensor in values["params"]]
        values |= {PROGRESS: vars(table.progress), RULE: group.record()}
    table.parameters, table.idle = listed, []
    table.list_groups(groups)


def _declared(table: ParamTable, values: Mapping[str, Any]) -> dict[str, Any]:
    """What the group was first given, or what it holds now if it is a new one."""
    record = values.get(RULE)
    if old := next((group for group in table.groups if group.record() == record), None):
        return dict(old.declared)
    return dict(values)


def _name(table: ParamTable, source: Source, values: Mapping[str, Any]) -> None:
    """Without names, a parameter goes by its new position, as it would after a resume."""
    if not table.named:
        return
    names: Sequence[str] = values.get("param_names", ())
    given = dict(zip(values["params"], names, strict=False))
    known = {parameter.tensor: parameter for parameter in table.parameters}
    for parameter in source.parameters:
        if (old := known.get(parameter.tensor)) is not None:
            vars(parameter).update(vars(old))
        else:
            parameter.name = given.get(parameter.tensor, parameter.name)
            parameter.names = [parameter.name]
