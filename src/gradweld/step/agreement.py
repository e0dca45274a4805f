"""What the ranks settle when an optimizer is built: one recipe, judged over all stages."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradweld.errors import RecipeError
from gradweld.ranks.peers import Peers, Team
from gradweld.ranks.ties import Tie
from gradweld.recipe.chain import Signature
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.resolve import Coverage, Recipe
from gradweld.step.settings import Settings
from gradweld.step.state import Slot


@dataclass
class Pipeline:
    """What this stage knows of all the stages. Without a pipeline, there is one."""

    signatures: dict[Signature, str] = field(default_factory=dict)
    # For each stage, the names of its trained parameters by number.
    names: list[list[str]] = field(default_factory=list)
    ties: list[Tie] = field(default_factory=list)


def checked_ties(tied: Any, peers: Peers) -> list[tuple[str, ...]]:
    if tied is None:
        return []
    if not peers.pipelined:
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
    peers: Peers,
    recipe: Recipe,
    settings: Settings,
    coverage: Coverage,
    slots: Sequence[Slot],
    treatments: Sequence[Any],
    ties: Sequence[tuple[str, ...]],
) -> Pipeline:
    """`treatments` has, for each slot, its signature and its rule's first values."""
    declared = [_text(thing) for thing in (*recipe.entries, settings, ties)]
    held = [
        f"{slot.name}, {tuple(slot.tensor.shape)} in {slot.tensor.dtype}, with {_text(values)}"
        for slot, (_, values) in zip(slots, treatments, strict=True)
    ]
    copies = [[s for s in slots if set(tie) & set(s.member.parameter.names)] for tie in ties]
    kinds = [
        [
            repr((s.region, s.tensor.dtype, s.member.chain, _text(treatments[s.number][1])))
            for s in each
        ]
        for each in copies
    ]
    signatures = {
        signature: slot.name for slot, (signature, _) in zip(slots, treatments, strict=True)
    }
    problem = _difference(peers.group, declared + held)
    stages = peers.stages.gather((problem, coverage, signatures, [s.name for s in slots], kinds))
    problem = _difference(peers.stages, declared) or next((s[0] for s in stages if s[0]), None)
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
        for slot in copies[i]:
            slot.counted = peers.stages.rank == holders[0] and slot is copies[i][0]
        if copies[i]:
            result.ties.append(Tie(tie, holders, [slot.number for slot in copies[i]]))
    return result


def _difference(team: Team, lines: list[str]) -> str | None:
    first, *others = team.gather(lines)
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
