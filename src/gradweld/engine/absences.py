"""The parameters that have no gradient in a step."""

from __future__ import annotations

import numpy as np

from gradweld.compiler.trace.frame import Variant
from gradweld.engine.observer import BegunStep, StepCall
from gradweld.engine.outcome import was_applied
from gradweld.params import edits
from gradweld.params.progress import Progress
from gradweld.params.state import StateStore
from gradweld.runtime.program.commands import ALREADY_UPDATED


class Absences:
    def __init__(self, store: StateStore, progress: Progress) -> None:
        self._table, self._store, self._progress = store.table, store, progress
        # The table's version, and which parameters had a gradient, at the last look at the model.
        self.seen: tuple[int, bytes] | None = None

    def forget(self) -> None:
        """Call it after a step in which every parameter had a gradient."""
        self.seen = None

    def with_idle(self, variant: Variant, arrived: int, begun: BegunStep | None) -> Variant:
        """Usual steps have a gradient for every parameter, and so do without the idle programs."""
        table, store = self._table, self._store
        absent = store.tensors.ready - arrived - (len(begun.done) if begun else 0)
        may_sit_out = store.traces.is_staggered or (absent > 0 and not variant.hold)
        if not (table.recipe.averages and may_sit_out):
            return variant
        applied = begun is not None and bool(
            was_applied(variant, begun.executors, table.settings, self._progress.held_weight)
        )
        return variant._replace(idle=True, applied=applied)

    def mark(self, call: StepCall, has_gradient: np.ndarray, begun: BegunStep | None) -> None:
        """Looks at why parameters have no gradient, and marks those to leave alone."""
        table = self._table
        if call.first is not None:
            # In a bucket of the backward pass, a later hook or `step()` handles these.
            has_gradient[has_gradient == 0] = ALREADY_UPDATED
        elif call.variant.fresh:
            pattern = table.version.number, has_gradient.tobytes()
            if pattern != self.seen and table.model is not None:
                absent = np.flatnonzero(has_gradient == 0).tolist()
                edits.refuse_replaced(table.model, [table.params[number] for number in absent])
                self.seen = pattern
            if begun is not None:
                done = list(begun.done)
                has_gradient[done] = np.where(has_gradient[done], 1, ALREADY_UPDATED)
