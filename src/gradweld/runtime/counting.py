"""What a run of a step program came to, and the counts that follow.

As in `scaling`, only operators are used. The host counts with Python's numbers, and a CUDA graph or
a step that must not wait counts with tensors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple


class Verdict(NamedTuple):
    updated: Any
    # The guard found a gradient that is not finite, or one of the recipe's skips has fired.
    skipped: Any
    # The call had gradients with a weight, and all were finite.
    clean: Any
    # Something was written, if only to the buffer of `accumulate`.
    wrote: Any
    # 0, or 1 more than the place in the recipe of the skip that has fired.
    fired: Any


def judge(summary: Sequence[Any], guarded: bool, holds: bool, held_weight: float) -> Verdict:
    """From `Outputs.summary`. `holds` says that `accumulate` keeps this call's gradients."""
    squared_norm, _, call_weight, direct, accumulating, fired, wrote = summary
    passed = ((squared_norm < math.inf) | (not guarded)) & (fired == 0)
    # In a bucket of the backward pass, the guard stops only some of the parameters.
    made = passed | (wrote > 0)
    released = (accumulating > 0) & (call_weight + held_weight > 0) & (not holds)
    updated = made & (released | ((direct > 0) & (call_weight > 0)))
    return Verdict(updated, passed ^ True, passed & (call_weight > 0), wrote > 0, fired)


def joined(first: Verdict, second: Verdict) -> Verdict:
    """Of two runs that made one call, as the buckets of a backward pass do."""
    updated, skipped = first.updated | second.updated, first.skipped | second.skipped
    wrote = first.wrote | second.wrote
    return Verdict(
        updated, skipped, (first.clean | second.clean) & (skipped ^ True), wrote, first.fired
    )


def counted(verdict: Verdict, updates: Any, skips: Any, in_a_row: Any) -> tuple[Any, Any, Any]:
    """The counts of updates, of skips, and of skips in a row, after that call."""
    skipped = verdict.skipped
    return updates + verdict.updated, skips + skipped, (in_a_row + skipped) * (verdict.clean ^ True)
