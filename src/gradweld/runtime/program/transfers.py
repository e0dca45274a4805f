"""The collectives of a step: packing small values into few messages, and unpacking the results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.node import Node
from gradweld.runtime.program.batches import Batch
from gradweld.runtime.program.commands import STAGE_SUMS, Collective, Index, Slot
from gradweld.runtime.program.status import DeviceStatus
from gradweld.runtime.program.values import Values, joined

Reduction = Literal["sum", "max"]


class Transfers:
    """Adds the collectives for a group and a pipeline of these numbers of ranks."""

    def __init__(self, values: Values, group: int, stages: int) -> None:
        self._values = values
        self._group = group
        self._stages = stages

    def squares(
        self, batches: Sequence[Batch], positions: Index, status: DeviceStatus | None
    ) -> Index:
        """Completes each gradient's sum of squares, in the step's first message.

        Whole tensors go along too, so that a NaN on one replica stops all.
        """
        copies = np.ones(len(positions))
        for batch in batches:
            copies[batch.numbers] = self._group // batch.placement.parts
        if status is None:
            message = self._send("group", "sum", positions, copies, first=True)
        else:
            own = self._message(positions, copies)
            rows = status.rows(own, replicated(batches))
            both = self._send("group", "sum", joined([own.positions(), rows]), first=True)
            message = Slot(both.start, own.size)
            status.hear(Slot(message.range.stop, len(rows)))
        for batch in batches:
            if (node := squares_of(batch)) is not None and ir.sweeps(node):
                batch.slots[node] = self._values.view(message.start + batch.numbers)
        return message.positions()

    def shards(self, reductions: Sequence[tuple[Batch, Node]]) -> None:
        """Completes these reductions, where they are over sharded tensors."""
        ops: tuple[Reduction, ...] = ("sum", "max") if self._group > 1 else ()
        for op in ops:
            own = [
                (batch, node, batch.slots[node])
                for batch, node in reductions
                if batch.placement.parts > 1 and (node.op == "max") == (op == "max")
            ]
            if not (sizes := [slot.size for _, _, slot in own]):
                continue
            # Several ranks may hold the same shard, which a sum must count once.
            copies = [self._group // b.placement.parts if op == "sum" else 1 for b, _, _ in own]
            positions = joined([slot.positions() for _, _, slot in own])
            start = self._send("group", op, positions, np.repeat(copies, sizes)).start
            for batch, node, slot in own:
                batch.slots[node] = Slot(start, slot.size)
                start += slot.size

    def totals(self, totals: dict[Any, tuple[Reduction, Slot]], first: bool) -> dict[Any, Slot]:
        """Completes single numbers over the pipeline's stages."""
        result = {key: slot for key, (_, slot) in totals.items()}
        sums, maxima = ([k for k, (o, _) in totals.items() if o == op] for op in ("sum", "max"))
        cut = STAGE_SUMS if first else 0
        messages: list[tuple[Reduction, list[Any], int]] = [("sum", sums[:cut], cut)]
        if self._stages > 1:
            messages += [("sum", sums[cut:], len(sums[cut:])), ("max", maxima, len(maxima))]
        for number, (op, keys, size) in enumerate(messages):
            if size:
                padding = [self._values.constant(0).start] * (size - len(keys))
                positions = np.array([result[key].start for key in keys] + padding)
                message = self._send("stages", op, positions, first=not number)
                result |= {key: Slot(message.start + i, 1) for i, key in enumerate(keys)}
        return result

    def _send(
        self,
        ranks: Literal["group", "stages"],
        op: Reduction,
        positions: Index,
        copies: Any = 1,
        first: bool = False,
    ) -> Slot:
        message = self._message(positions, copies)
        self._values.emit(Collective(ranks, op, message, first))
        return message

    def _message(self, positions: Index, copies: Any) -> Slot:
        message = self._values.gathered(positions)
        if np.any(copies != 1):
            message = self._values.apply("div", message, self._values.constant(copies))
        return message


def replicated(batches: Sequence[Batch]) -> list[int]:
    """The parameters that every rank holds whole."""
    whole = [batch.numbers for batch in batches if batch.placement.parts == 1]
    return sorted(set(joined(whole).tolist()))


def squares_of(batch: Batch) -> Node | None:
    """The sum of the squares of each raw gradient, if the batch's program takes it."""
    return dict(batch.plan.program.outputs).get("squares")
