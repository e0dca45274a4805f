"""The ranks' check that they are making the same step, as ops that a device runs.

The host then need not wait for the step's first message. A step that the ranks refuse writes
nothing, and the host finds the reason when it reads the outcome. `RankStatus._hear_group` is the
same check on the host.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from gradweld.runtime.program.commands import SAME_GRADIENTS, Index, Slot, StatusInputs, StatusRow
from gradweld.runtime.program.values import Values, joined

_WIDTH = len(StatusRow._fields)


class DeviceStatus:
    """Call `rows` before the first message, and `hear` after it."""

    def __init__(self, values: Values, ranks: int, step: Slot) -> None:
        """`step` is `Inputs.step`, whose factors only the device will know."""
        self._values, self._ranks, self._step = values, ranks, step
        self.inputs = values.new(_WIDTH + len(StatusInputs._fields))
        entries = _entries(self.inputs)
        self._own, self._given = StatusRow(*entries[:_WIDTH]), StatusInputs(*entries[_WIDTH:])

    def rows(self, squares: Slot, replicated: Sequence[int]) -> Index:
        """A row for each rank, which are 0 but for this rank's."""
        values = self._values
        chosen = values.view(squares.start + np.array(replicated, np.int64))
        terms = values.apply("mul", chosen, values.constant(checksum_weights(len(replicated))))
        checksum = values.total("sum", [terms.positions()])
        own = [slot.start for slot in self._own._replace(checksum=checksum)]
        ranks = values.constant(np.repeat(np.arange(self._ranks), _WIDTH))
        is_own = values.apply("eq", ranks, self._given.rank)
        repeated = values.gathered(np.tile(own, self._ranks))
        return values.apply("where", is_own, repeated, values.constant(0)).positions()

    def hear(self, rows: Slot) -> None:
        """Finds `agreed` and `heard`, and writes the step's factors."""
        values, columns = self._values, np.arange(rows.size) % _WIDTH
        highs = values.reduce("max", rows.positions(), columns, _WIDTH)
        negated = values.reduce("max", values.apply("neg", rows).positions(), columns, _WIDTH)
        low, high = (StatusRow(*_entries(each)) for each in (values.apply("neg", negated), highs))
        weights = values.total("sum", [rows.positions()[columns == 0]])
        mean = values.apply("div", weights, values.constant(self._ranks))
        self.heard = np.array([s.start for row in (low, high) for s in row._replace(weight=mean)])
        self.agreed = values.apply("eq", self._refused(low, high), values.constant(0))
        factors = self._factors(mean, high.declared)
        values.write(Slot(self._step.start, len(factors)), factors)

    def _refused(self, low: StatusRow[Slot], high: StatusRow[Slot]) -> Slot:
        apply, zero = self._values.apply, self._values.constant(0)
        either, both = functools.partial(apply, "maximum"), functools.partial(apply, "minimum")
        lacks_weight = apply("lt", low.declared, either(high.declared, high.needs_weight))
        bad_units = both(high.arrived, either(lacks_weight, apply("eq", low.scaled, zero)))
        slack = apply("where", high.was_local, zero, self._values.constant(SAME_GRADIENTS))
        spread = apply("sub", high.checksum, low.checksum)
        # False if a checksum is not finite, which is a matter for the guard.
        unsynchronised = apply("lt", apply("mul", slack, high.checksum), spread)
        out_of_step = apply("ne", low.match, high.match)
        return either(either(high.fault, out_of_step), either(bad_units, unsynchronised))

    def _factors(self, mean: Slot, declared: Slot) -> Index:
        """As `GradientScale.factors`."""
        values, given = self._values, self._given
        apply, zero, one = values.apply, values.constant(0), values.constant(1)
        total = apply("mul", mean, given.replicas)
        call_weight = apply("mul", self._own.arrived, apply("where", declared, total, one))
        by_mean = apply("where", apply("minimum", declared, given.divides_by_weight), mean, one)
        factor = apply("div", one, apply("mul", given.divisor, by_mean))
        factor = apply("where", apply("lt", zero, call_weight), factor, zero)
        reported = apply("where", declared, total, values.constant(math.nan))
        return joined([slot.positions() for slot in (factor, call_weight, reported)])


def checksum_weights(count: int) -> np.ndarray:
    """For the sums of squares. Their plain sum would not do: `clip_grad_norm_` makes it alike."""
    return np.arange(1.0, count + 1)


def _entries(slot: Slot) -> list[Slot]:
    return [Slot(slot.start + i, 1) for i in range(slot.size)]
