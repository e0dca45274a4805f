"""An outside `GradScaler` skips by not calling `step()`. The report must still tell of that."""

from __future__ import annotations

import numpy as np

from gradweld.engine.culprit import Culprit
from gradweld.engine.observer import Observer, StepCall
from gradweld.engine.step import Engine


class _StepIsDue(Observer):
    """An observer from the moment that a scaler is about to call `step()`, until it does."""

    def __init__(self, observers: list[Observer]) -> None:
        self._observers = observers

    def checked(self, call: StepCall) -> None:
        self._observers.remove(self)


def expect_step(engine: Engine) -> None:
    has_gradients = any(gradient is not None for gradient in engine.window.gradients())
    if has_gradients and engine.observer(_StepIsDue) is None:
        # Last, so that it can leave the list while the engine goes through that.
        engine.observers.append(_StepIsDue(engine.observers))


def notice_skip(engine: Engine, is_clearing: bool = False) -> None:
    """Call it before the report is read, and before the gradients are cleared."""
    if not engine.observers or (due := engine.observer(_StepIsDue)) is None:
        return
    # Or the step before would be counted later, and its report would replace this one.
    engine.outcomes.settle()
    pairs = zip(engine.table.params, engine.window.gradients(), strict=True)
    present = [(param, gradient) for param, gradient in pairs if gradient is not None]
    squares = np.zeros(len(engine.table.params))
    squares[[p.number for p, g in present if not g.to_dense().isfinite().all()]] = np.inf
    culprit = Culprit.of(engine.store, squares).name if squares.any() else None
    if culprit or not present:
        engine.progress.skips += 1
        engine.outcomes.reset_report(skipped=True, culprit=culprit)
    if culprit or not present or is_clearing:
        engine.observers.remove(due)
