"""Sorting a table's parameters by the programs that they need, and tracing those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradweld.errors import RecipeError
from gradweld.params.groups import Group
from gradweld.params.table import ParamTable
from gradweld.params.team import Team
from gradweld.params.traces import Traces
from gradweld.recipe import chain, tuples
from gradweld.recipe.chain import Form, Signature
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.resolve import Recipe
from gradweld.recipe.transform import blamed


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
            ndim, owners = param.ndim, param.source.owners
            role = param.members.index(param.source) if param.members else None
            if (key := (param.chain, ndim, role, *owners)) not in known:
                links = tuple((position, by_position[position]) for position in param.chain)
                signature = Signature(links, ndim, chain.traits_of(owners), role)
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
    if table.recipe.with_tuples:
        _check_rules_of_tuples(traces, groups, signatures)
    return traces, signatures


def find_tuples(recipe: Recipe, groups: Sequence[Group], parameters: Sequence[Parameter]) -> None:
    """Tells each parameter of these groups the members of its tuple, which may be frozen."""
    for position, rule in recipe.with_tuples.items():
        with blamed(rule.definition.__name__):
            found = tuples.find(
                rule.definition.declared_tuples(rule.arguments), parameters, rule.definition.alike
            )
            for param in (
                p for group in groups if group.position == position for p in group.params
            ):
                param.members = found.get(param.source, ())


def _check_rules_of_tuples(
    traces: Traces, groups: Sequence[Group], signatures: Sequence[Signature]
) -> None:
    rules = {param.source: group for group in groups for param in group.params}
    counts = {each: len(traces.programs_of(each)[0].together) for each in set(signatures)}
    params = [param for group in groups for param in group.params]
    calls = {param.source: counts[each] for param, each in zip(params, signatures, strict=True)}
    for param in (param for param in params if calls[param.source]):
        own = rules[param.source]
        for member in (member for member in param.members if member in rules):
            has_same_rule = rules[member].position == own.position
            why = "does not make the same calls" if has_same_rule else "has another rule"
            if not has_same_rule or calls[member] != calls[param.source]:
                raise RecipeError(
                    f"{own.definition.__name__} updates {param.name} together with {member.name}, "
                    f"which {why}"
                )


def _check_shared_arguments(recipe: Recipe, traces: Traces, groups: Sequence[Group]) -> None:
    for position, argument, index in traces.shared_arguments():
        alike = (group for group in groups if group.position == position)
        if len({group.numbers.get((argument, index)) for group in alike}) > 1:
            raise RecipeError(
                f"{recipe.transforms[position].definition.__name__} computes one number "
                f"for all its parameters from {argument}, which an override has made differ"
            )
