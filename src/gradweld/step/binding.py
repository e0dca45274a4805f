"""Finding or building the run that fits a step's gradients."""

from __future__ import annotations

import operator
from itertools import repeat
from typing import NamedTuple

from gradweld.ir.program import HELD
from gradweld.launch import routes
from gradweld.launch.run import Run
from gradweld.step import gradients as sources
from gradweld.step.marks import Gradients
from gradweld.step.roster import Roster
from gradweld.trace.frame import Phase

# Which parameters have a gradient may change on every step, as with experts.
_RUNS_KEPT = 8


class Cast(NamedTuple):
    """Which parameters take part in a run. `Tally` explains the three flags."""

    absent: bytes
    arrived: bool
    direct: bool
    holding: bool


def reuse(roster: Roster, phase: Phase, gradients: Gradients) -> tuple[Run, Cast] | None:
    key = _key(roster, phase, gradients)
    found: tuple[Run, Cast] | None = roster.runs.pop(key, None)
    if found is None or not found[0].memory.bind(gradients):
        return None
    roster.runs[key] = found
    return found


def build(roster: Roster, phase: Phase, gradients: Gradients) -> tuple[Run, Cast]:
    _, absent, held = key = _key(roster, phase, gradients)
    slots = [s for s in roster.slots if not absent[s.number] or (held and held[s.number])]
    if phase.fresh:
        roster.check_not_replaced(
            [s for s in roster.slots if s.tensor.requires_grad and absent[s.number]]
        )
    programs, ways = roster.programs, []
    planner = programs.planner(phase)
    for slot in slots:
        gradient = gradients[slot.number]
        roster.conform(slot)
        if gradient is not None:
            sources.check(slot, gradient)
        program = programs.program(slot.signature, phase, gradient is not None)
        ways.append(routes.route(slot, program, gradient, planner, roster.settings.backend))
    run = Run(routes.batches(slots, ways), gradients, planner.timeline, roster.peers)
    bound = run.memory.bind(gradients)
    assert bound

    holds = [roster.recipe.holder in slot.member.chain for slot in slots]
    roster.runs[key] = found = run, Cast(absent, not all(absent), not all(holds), any(holds))
    if len(roster.runs) > _RUNS_KEPT:
        del roster.runs[next(iter(roster.runs))]
    return found


def _key(roster: Roster, phase: Phase, gradients: Gradients) -> tuple[Phase, bytes, bytes]:
    held = b""
    if not phase.hold and HELD.key in roster.store.counters:
        held = (roster.store.counters[HELD.key] > 0).tobytes()
    return phase, bytes(map(operator.is_, gradients, repeat(None))), held
