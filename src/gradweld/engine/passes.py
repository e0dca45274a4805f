"""What each backward pass does to the window, in order: admit, begin, end or fail, declare."""

from __future__ import annotations

from gradweld.engine.gradients.snapshot import Snapshot
from gradweld.engine.gradients.sums import Sums
from gradweld.engine.gradients.sweeps import Number
from gradweld.engine.gradients.weights import nonzero
from gradweld.engine.gradients.window import EMPTY, Event
from gradweld.engine.step import Engine


def admit(engine: Engine, event: Event) -> Sums:
    engine.follow_groups()
    window = engine.window
    window.admit(event)
    if window.phase is not EMPTY and window.sums is not None:
        return window.sums
    sums, topology = window.begin(engine.loss_scale()), engine.team.topology
    if divisor := divisor_of_sum(engine):
        sums.divisor, sums.is_fixed = divisor, True
    elif not topology.alone:
        is_averaged = engine.peers.is_wrapped or topology.pipelined
        sums.others.origin.is_local = topology.averaged_over > 1 and not is_averaged
    return sums


def divisor_of_sum(engine: Engine) -> float | None:
    """With `average=False`, what undoes the mean that the replicas take. Otherwise None."""
    table = engine.table
    return None if table.settings.average else 1 / engine.team.topology.averaged_over


def begin(engine: Engine, divisor: Number, adds_nothing: bool, reduces: bool) -> Snapshot:
    window = engine.window
    assert window.sums is not None
    window.sums.begin_pass(divisor, adds_nothing, reduces and window.is_unreduced)
    return window.begin_pass()


def end(engine: Engine, is_unreduced: bool) -> None:
    window, settings = engine.window, engine.table.settings
    sums = window.sums
    assert sums is not None
    sums.end_pass()
    sums.passes += 1
    window.is_unreduced = is_unreduced
    # Until the ranks have averaged them, they might not agree on an overflow.
    if sums.others and settings.loss_scale is not None and settings.guarded:
        if not (is_unreduced or sums.others.origin.is_local):
            sums.others.drop_if_overflowed()


def fail(engine: Engine, before: Snapshot) -> None:
    window = engine.window
    sums = window.sums
    assert sums is not None
    sums.end_pass()
    if window.fail_pass(before):
        return
    if window.phase is EMPTY:
        window.discard(zeroed=False)
        return
    # The window goes on without this pass, whose weight the divisor may have already.
    sums.others.origin.weight = window.weight
    if window.weight is not None and not sums.is_fixed and window.total is None:
        if engine.team.topology.pipelined:
            window.is_unreduced = True
        elif engine.peers.is_wrapped:
            window.is_partial = True
        else:
            sums.divide_by(nonzero(window.weight))
    window.accept_edits()


def declare(engine: Engine, event: Event, so_far: Number, adds_weight: bool = True) -> None:
    window = engine.window
    assert window.sums is not None
    window.weight = window.sums.others.origin.weight = so_far
    window.calls += adds_weight
    window.advance(event)
