"""Laying out a program's small values, and recording the ops that compute them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from gradweld.runtime.program.commands import Command, Index, Op, Scalars, Slot


class Values:
    """Each method gives the slot of its result. Equal work is recorded once."""

    def __init__(self) -> None:
        self.commands: list[Command] = []
        self._size = 0
        self._ops: list[Op] = []
        self._constants: list[tuple[Slot, Any]] = []
        self._known: dict[Any, Slot] = {}

    def new(self, size: int) -> Slot:
        self._size += size
        return Slot(self._size - size, size)

    def constant(self, value: float | Sequence[float] | npt.NDArray[Any]) -> Slot:
        array = np.array(value, np.float64).reshape(-1)
        if (key := array.tobytes()) not in self._known:
            self._known[key] = self.new(len(array))
            self._constants.append((self._known[key], array))
        return self._known[key]

    def apply(self, op: str, *args: Slot) -> Slot:
        if (op, args) not in self._known:
            size = next((arg.size for arg in args if arg.size != 1), 1)
            self._known[op, args] = self._record(Op(op, self.new(size), args))
        return self._known[op, args]

    def filled(self, size: int, number: float) -> Slot:
        """A slot of its own, which is set to `number` anew in each run."""
        return self._record(Op("copy", self.new(size), (self.constant(number),)))

    def gathered(self, positions: Index) -> Slot:
        """A slot of its own, with a copy of these entries."""
        return self._record(Op("take", self.new(len(positions)), sources=positions))

    def write(self, slot: Slot, positions: Index) -> None:
        """Copies these entries to a slot that no op has read yet."""
        self._record(Op("take", slot, sources=positions))

    def view(self, positions: Index) -> Slot:
        """These entries side by side, copied only if they do not lie so already."""
        if len(positions) and (np.diff(positions) == 1).all():
            return Slot(int(positions[0]), len(positions))
        return self.gathered(positions)

    def take(self, positions: Index) -> Slot:
        """As `view`, but one number stands for all if they are the same entry."""
        same = len(positions) and (positions == positions[0]).all()
        return self.view(positions[:1] if same else positions)

    def reduce(self, op: str, positions: Index, targets: Index, size: int) -> Slot:
        """Reduces each entry at `positions` into entry `targets[i]` of a result of this size."""
        order = np.argsort(targets, kind="stable")
        bounds = np.concatenate([[0], np.cumsum(np.bincount(targets, minlength=size))])
        name = "max" if op == "max" else "sum"
        return self._record(Op(name, self.new(size), sources=positions[order], bounds=bounds))

    def total(self, op: str, positions: Sequence[Index]) -> Slot:
        """Reduces all these entries to one number."""
        everything = joined(positions)
        return self.reduce(op, everything, np.zeros_like(everything), 1)

    def emit(self, *commands: Command) -> None:
        """Adds commands to the program, after the ops that were recorded for them."""
        if self._ops:
            self.commands.append(Scalars(self._ops))
        self._ops = []
        self.commands += commands

    def initial(self) -> npt.NDArray[np.float64]:
        values = np.zeros(self._size)
        for slot, array in self._constants:
            values[slot.range] = array
        return values

    def _record(self, op: Op) -> Slot:
        if op.out.size:
            self._ops.append(op)
        return op.out


class Column:
    """One number for each parameter, which batches may replace for their own."""

    def __init__(self, values: Values, positions: Index) -> None:
        self._values = values
        self.positions = positions

    def assign(self, numbers: Index, condition: Slot, value: Slot) -> None:
        """Gives `value` to those of these parameters for which the condition holds."""
        old = self._values.take(self.positions[numbers])
        new = self._values.apply("where", condition, value, old)
        self.positions[numbers] = new.positions(len(numbers))


def joined(indices: Sequence[Index]) -> Index:
    return np.concatenate([np.zeros(0, np.int64), *indices])


def identity(op: str) -> float:
    """The result of reducing nothing."""
    return -np.inf if op == "max" else 0.0
