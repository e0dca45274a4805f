"""The ranks' check that they are making the same step, for the host and as ops for a device.

On a device the host need not wait for the step's first message. A step that the ranks refuse writes
nothing, and the host finds the reason when it reads the outcome.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from gradweld.runtime import scaling
from gradweld.runtime.program.commands import SAME_GRADIENTS, Index, Slot, StatusInputs, StatusRow
from gradweld.runtime.program.values import Values, joined

_WIDTH = len(StatusRow._fields)


class Fault(IntEnum):
    NONE = 0
    OUT_OF_STEP = 1
    PARTLY_WEIGHTED = 2
    UNSYNCHRONISED = 3
    MEAN_OF_MEANS = 4
    ELSEWHERE = 5


def faults(low: StatusRow[Any], high: StatusRow[Any]) -> dict[Fault, Any]:
    """Whether each holds, from the least and the greatest entries of the ranks' rows.

    As in `scaling`, only operators are used.
    """
    # A local forward pass may only have been an evaluation. If so, DDP left equal bits.
    slack = (1 - high.was_local) * SAME_GRADIENTS
    return {
        Fault.OUT_OF_STEP: high.match > low.match,
        Fault.PARTLY_WEIGHTED: high.arrived * high.declared * (1 - low.declared),
        # False if a checksum is not finite, which is a matter for the guard.
        Fault.UNSYNCHRONISED: high.checksum - low.checksum > slack * high.checksum,
        Fault.MEAN_OF_MEANS: high.is_local * (high.weight - low.weight > 1e-12 * high.weight),
    }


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
        of_squares = values.total("sum", [terms.positions()])
        checksum = values.apply("where", self._given.has_checksum, self._own.checksum, of_squares)
        own = [slot.start for slot in self._own._replace(checksum=checksum)]
        ranks = values.constant(np.repeat(np.arange(self._ranks), _WIDTH))
        is_own = values.apply("eq", ranks, self._given.rank)
        repeated = values.gathered(np.tile(own, self._ranks))
        return values.apply("where", is_own, repeated, values.constant(0)).positions()

    def hear(self, rows: Slot) -> None:
        """Finds `agreed` and `heard`, and writes the step's factors."""
        values, columns = self._values, np.arange(rows.size) % _WIDTH
        number = functools.partial(_Number, values)
        highs = values.reduce("max", rows.positions(), columns, _WIDTH)
        negated = values.reduce("max", values.apply("neg", rows).positions(), columns, _WIDTH)
        lows = values.apply("neg", negated)
        self.heard = joined([lows.positions(), highs.positions()])
        low, high = (StatusRow(*map(number, _entries(each))) for each in (lows, highs))

        slips = scaling.slips(high.arrived, high.declared, high.needs_weight, low.scaled)
        refused = sum([*faults(low, high).values(), *slips], high.fault)
        self.agreed = values.apply("eq", refused.slot, values.constant(0))

        mean = number(values.total("sum", [rows.positions()[columns == 0]])) / self._ranks
        total, arrived = mean * number(self._given.replicas), number(self._own.arrived)
        factors = scaling.factors(number(self._given.factor), arrived, high.declared, total)
        positions = joined([factor.slot.positions() for factor in factors])
        values.write(Slot(self._step.start, len(factors)), positions)


def _recording(op: str, swapped: bool = False) -> Callable[[_Number, Any], _Number]:
    def method(self: _Number, other: Any) -> _Number:
        slots = self.slot, other.slot if isinstance(other, _Number) else self.values.constant(other)
        return _Number(self.values, self.values.apply(op, *(slots[::-1] if swapped else slots)))

    return method


class _Number:
    """One of the program's values, with operators that record ops."""

    def __init__(self, values: Values, slot: Slot) -> None:
        self.values, self.slot = values, slot

    __add__ = __radd__ = _recording("add")
    __mul__ = __rmul__ = _recording("mul")
    __sub__, __rsub__ = _recording("sub"), _recording("sub", swapped=True)
    __truediv__, __gt__ = _recording("div"), _recording("lt", swapped=True)


def checksum_weights(count: int) -> np.ndarray:
    """For the sums of squares. Their plain sum would not do: `clip_grad_norm_` makes it alike."""
    return np.arange(1.0, count + 1)


def _entries(slot: Slot) -> list[Slot]:
    return [Slot(slot.start + i, 1) for i in range(slot.size)]
