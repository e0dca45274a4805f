"""The verdict of the recipe's skips, and their state, which is the run's and no parameter's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir import program as given
from gradweld.compiler.ir.program import Skip
from gradweld.runtime.program.batches import Batch
from gradweld.runtime.program.commands import Index, Slot
from gradweld.runtime.program.values import Values, joined


class Verdict:
    def __init__(self, skips: Sequence[Skip], values: Values) -> None:
        self._skips, self._values = skips, values
        # 0, or 1 more than the place in the recipe of the first skip that fires.
        self.fired = values.constant(0)
        self._counts = self.fired

    def decide(self, batch: Batch, finite: ir.Node, agreed: Slot | None) -> None:
        """Any batch will do, since the skips read only totals, arguments and their own state."""
        values, self._batch = self._values, batch
        has_weight = ir.apply("lt", ir.const(0.0), given.CALL_WEIGHT)
        counts = batch.value(ir.apply("and", finite, has_weight))
        self._counts = counts if agreed is None else values.apply("minimum", counts, agreed)
        for skip in reversed(self._skips):
            fires = values.apply("minimum", batch.value(skip.fires), self._counts)
            self.fired = values.apply(
                "where", fires, values.constant(skip.position + 1), self.fired
            )

    def ignore_unless(self, condition: Slot) -> None:
        """The skips' state then stays as it is."""
        self._counts = self._values.apply("minimum", self._counts, condition)

    def moved(self, counters: Index, cells: Mapping[Any, int]) -> Index:
        """The positions of the new counters, with those of the skips' new state among them."""
        stores = [store for skip in self._skips for store in skip.stores]
        if stores:
            values, places = self._values, np.array([cells[key] + i for (key, i), _ in stores])
            new = values.view(joined([self._batch.value(node).positions() for _, node in stores]))
            kept = values.apply("where", self._counts, new, values.view(counters[places]))
            counters[places] = kept.positions(len(places))
        return counters
