"""Finding or building the run that fits a step's gradients."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import torch

from gradweld.ir.program import HELD
from gradweld.launch import routes
from gradweld.launch.run import Run
from gradweld.ranks import shards
from gradweld.step import gradients as sources
from gradweld.step.marks import Gradients
from gradweld.step.roster import Roster
from gradweld.step.state import Slot
from gradweld.trace.frame import Phase

# Which parameters have a gradient may change on every step, as with experts.
_RUNS_KEPT = 8


class Cast(NamedTuple):
    """Which parameters take part in a run. `Tally` explains the three flags."""

    absent: bytes
    arrived: bool
    direct: bool
    holding: bool


def reuse(
    roster: Roster, phase: Phase, gradients: Gradients, done: set[int]
) -> tuple[Run, Cast] | None:
    key = _key(roster, phase, gradients, done)
    found: tuple[Run, Cast] | None = roster.runs.pop(key, None)
    if found is None or not found[0].memory.bind(gradients):
        return None
    roster.runs[key] = found
    return found


def build(roster: Roster, phase: Phase, gradients: Gradients, done: set[int]) -> tuple[Run, Cast]:
    """`done` has the numbers of the parameters that the backward pass has already updated."""
    _, absent, held = key = _key(roster, phase, gradients, done)
    slots = [s for s in roster.slots if not absent[s.number] or (held and held[s.number])]
    if phase.fresh:
        roster.check_not_replaced(
            [s for s in roster.slots if s.tensor.requires_grad and absent[s.number]]
        )
    run = bound_run(roster, phase, slots, gradients)
    holds = [roster.recipe.holder in slot.member.chain for slot in slots]
    roster.runs[key] = found = run, Cast(absent, not all(absent), not all(holds), any(holds))
    if len(roster.runs) > _RUNS_KEPT:
        del roster.runs[next(iter(roster.runs))]
    return found


def bound_run(roster: Roster, phase: Phase, slots: Sequence[Slot], gradients: Gradients) -> Run:
    """A new run over these parameters, bound to these gradients."""
    programs, ways = roster.programs, []
    planner = programs.planner(phase)
    for slot in [*slots, *(slot.partner for slot in slots if isinstance(slot.partner, Slot))]:
        roster.conform(slot)
    for slot in slots:
        gradient = gradients[slot.number]
        if gradient is not None:
            sources.check(slot, gradient)
        program = programs.program(slot.signature, phase, gradient is not None)
        ways.append(routes.route(slot, program, gradient, planner, roster.settings.backend))
    run = Run(routes.batches(slots, ways), gradients, planner.timeline, roster.peers)
    bound = run.memory.bind(gradients)
    assert bound
    return run


def deliver(roster: Roster, run: Run) -> None:
    """Hands transforms the whole tensors that they asked for."""
    parcels: dict[tuple[int, int], dict[str, torch.Tensor]] = {}
    exports, run.exports = run.exports, []
    for item, (position, name), part in sorted(exports, key=lambda e: (e[0].number, e[1])):
        whole = shards.whole(shards.like(item.tensor, part.contiguous()))
        parcels.setdefault((item.number, position), {})[name] = whole
    for (number, position), outputs in parcels.items():
        transform = roster.recipe.transforms[position]
        transform.definition.deliver(transform.arguments, roster.slots[number].name, outputs)


def _key(
    roster: Roster, phase: Phase, gradients: Gradients, done: set[int]
) -> tuple[Phase, bytes, bytes]:
    held = b""
    if not phase.hold and HELD.key in roster.store.counters:
        holding = roster.store.counters[HELD.key] > 0
        holding[list(done)] = False
        held = holding.tobytes()
    return phase, bytes(map(operator.is_, gradients, repeat(None))), held
