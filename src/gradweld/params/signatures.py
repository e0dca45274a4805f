"""Sorting a table's parameters by the programs that they need, and tracing those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradweld.errors import RecipeError
from gradweld.params.groups import Group
from gradweld.params.table import ParamTable
from gradweld.params.team import Team
from gradweld.params.traces import Traces
from gradweld.recipe import chain
from gradweld.recipe.chain import Form, Signature
from gradweld.recipe.resolve import Recipe


def trace(
    table: ParamTable, team: Team, groups: Sequence[Group], forms: Sequence[Form] | None = None
) -> tuple[Traces, list[Signature]]:
    """The programs, and each parameter's signature. `forms` stand in for the groups' own."""
    forms = forms or [group.form for group in groups]
    signatures: list[Signature] = []
    # Equal signatures are one object, so that they can be told apart by identity.
    examples: dict[Signature, tuple[Signature, str]] = {}
    for group, form in zip(groups, forms, strict=True):
        known: dict[tuple[Any, ...], Signature] = {}
        by_position = {i: other.form for i, other in table.others.items()} | {group.position: form}
        for param in group.params:
            ndim, owners, partnered = param.ndim, param.source.owners, bool(param.partner)
            if (key := (param.chain, ndim, partnered, *owners)) not in known:
                links = tuple((position, by_position[position]) for position in param.chain)
                signature = Signature(links, ndim, chain.traits_of(owners, partnered))
                known[key] = examples.setdefault(signature, (signature, param.name))[0]
            signatures.append(known[key])
    names = team.pipeline.signatures | dict(examples.values())
    traces = Traces(table.recipe, table.settings, names, team.topology.alone)
    if traces.special_starts:
        _check_shared_arguments(table.recipe, traces, groups)
    params = (param for group in groups for param in group.params)
    for param, signature in zip(params, signatures, strict=True):
        if param.tensor.dtype.is_complex and param.tensor.requires_grad:
            traces.check_complex(signature, param.name)
    return traces, signatures


def _check_shared_arguments(recipe: Recipe, traces: Traces, groups: Sequence[Group]) -> None:
    for position, argument, index in traces.shared_arguments():
        alike = (group for group in groups if group.position == position)
        if len({group.numbers.get((argument, index)) for group in alike}) > 1:
            raise RecipeError(
                f"{recipe.transforms[position].definition.__name__} computes one number "
                f"for all its parameters from {argument}, which an override has made differ"
            )
