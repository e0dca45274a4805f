"""Checking, when an optimizer is built, that all ranks have one recipe and that it fits."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradweld.errors import RecipeError
from gradweld.interop.distributed.collectives import Ranks
from gradweld.interop.distributed.ties import Tie
from gradweld.interop.distributed.topology import Topology
from gradweld.params.groups import Group
from gradweld.params.settings import Settings
from gradweld.recipe.chain import Signature
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.resolve import Coverage, Recipe


@dataclass
class Pipeline:
    """What this stage knows of all the stages. Without a pipeline, there is one."""

    signatures: dict[Signature, str] = field(default_factory=dict)
    # For each stage, the names of its trained parameters by number.
    names: list[list[str]] = field(default_factory=list)
    ties: list[Tie] = field(default_factory=list)
    # This rank's stages in the last schedule that it ran, as (index, module).
    modules: list[tuple[int, Any]] = field(default_factory=list)


def checked_ties(tied: Any, topology: Topology) -> list[tuple[str, ...]]:
    if tied is None:
        return []
    if not topology.pipelined:
        raise RecipeError(
            "tied= goes with stages=. In one model, a shared Parameter is found as it is"
        )
    ties = [tied] if _is_names(tied) else tied
    if not isinstance(ties, list | tuple) or not all(_is_names(t) and len(t) > 1 for t in ties):
        raise RecipeError(f'tied must be like [["embed.weight", "head.weight"]]; got {tied!r}')
    return [tuple(tie) for tie in ties]


def add_aliases(parameters: Sequence[Parameter], ties: Sequence[tuple[str, ...]]) -> None:
    """A copy of a tied weight answers to all the tie's names."""
    for parameter in parameters:
        for tie in (tie for tie in ties if set(tie) & set(parameter.names)):
            parameter.aliases += [name for name in tie if name not in parameter.names]


def agree(
    topology: Topology,
    recipe: Recipe,
    settings: Settings,
    coverage: Coverage,
    groups: Sequence[Group],
    signatures: Sequence[Signature],
    ties: Sequence[tuple[str, ...]],
) -> Pipeline:
    """`signatures` has one entry for each parameter of the groups."""
    if topology.alone and not topology.pipelined:
        recipe.judge(coverage)
        return Pipeline()
    with topology.all_or_none():
        params = [param for group in groups for param in group.params]
        values = [_text(group.initial()) for group in groups]
        declared = [_text(thing) for thing in (*recipe.entries, settings, ties)]
        held = [
            f"{p.name}, {tuple(p.tensor.shape)} in {p.tensor.dtype}, with {values[p.group]}"
            for p in params
        ]
        copies = [[p for p in params if set(tie) & set(p.source.names)] for tie in ties]
        kinds = [
            [repr((p.placement, p.tensor.dtype, p.chain, values[p.group])) for p in each]
            for each in copies
        ]
        examples = {signature: p.name for p, signature in zip(params, signatures, strict=True)}
    problem = _difference(topology.group, declared + held)
    stages = topology.stages.gather((problem, coverage, examples, [p.name for p in params], kinds))
    problem = _difference(topology.stages, declared) or next((s[0] for s in stages if s[0]), None)
    if problem:
        raise RecipeError(problem)

    result, everywhere = Pipeline(), Coverage()
    for _, found, theirs, names, _ in stages:
        everywhere.merge(found)
        result.signatures |= theirs
        result.names.append(names)
    recipe.judge(everywhere)
    for i, tie in enumerate(ties):
        for name in (name for name in tie if name not in everywhere.names):
            raise RecipeError(f"tied names {name!r}, which no stage has")
        if len({kind for stage in stages for kind in stage[4][i]}) > 1:
            raise RecipeError(
                f"the copies of {' = '.join(tie)} differ in shape, dtype, sharding or transforms. "
                "Select a tied weight by name, since the modules that own it differ"
            )
        holders = [number for number, stage in enumerate(stages) if stage[4][i]]
        for param in copies[i]:
            param.counted = topology.stages.rank == holders[0] and param is copies[i][0]
        if copies[i]:
            result.ties.append(Tie(tie, holders, [param.number for param in copies[i]]))
    return result


def _difference(ranks: Ranks, lines: list[str]) -> str | None:
    first, *others = ranks.gather(lines)
    for other in others:
        for a, b in zip([*first, "nothing more"], [*other, "nothing more"], strict=False):
            if a != b:
                return f"the ranks hold different recipes or models: one has {a}, another {b}"
    return None


def _text(thing: Any) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(thing))


def _is_names(thing: Any) -> bool:
    return (
        isinstance(thing, list | tuple) and bool(thing) and all(isinstance(n, str) for n in thing)
    )
