"""Gathering what `gw.monitor()` measures, keeping its history, and sending it on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradweld.compiler.trace.frame import Variant
from gradweld.engine import rates
from gradweld.engine.gradients.window import Window
from gradweld.engine.monitor.history import History, source_of
from gradweld.engine.monitor.losses import WindowLoss
from gradweld.engine.monitor.stats import COLUMNS, Stats
from gradweld.engine.observer import Observer, StepCall
from gradweld.engine.report import Report
from gradweld.engine.step import Engine
from gradweld.errors import RecipeError
from gradweld.interop.tensors import dtensor
from gradweld.interop.tensors.pairs import read_as_pairs
from gradweld.params.param import TrainedParam
from gradweld.params.progress import Progress
from gradweld.params.state import StateStore
from gradweld.recipe.transform import Arguments
from gradweld.runtime.execute.executor import Executor

_BINS = 64


class Monitor(Observer):
    def __init__(
        self, store: StateStore, progress: Progress, window: Window, position: int
    ) -> None:
        table = store.table
        self._table, self._store, self._progress = table, store, progress
        self._position = position
        self._arguments: Arguments = table.recipe.transforms[position].arguments
        self.last: Stats | None = None
        self.history = History()
        self._loss = WindowLoss(window)
        # The monitored parameters, in the model's order.
        self._known: list[TrainedParam] = []
        self._names: tuple[str, ...] = ()
        self._numbers: list[int] = []
        self._noted: dict[str, Any] = {}
        self._rates: list[float] = []
        self._sees_unclipped = False

    @classmethod
    def of(cls, store: StateStore, progress: Progress, window: Window) -> Monitor | None:
        positions = [i for i, t in store.table.recipe.transforms.items() if t.definition.records]
        return cls(store, progress, window, positions[0]) if positions else None

    def _has_unclipped(self) -> bool:
        """Whether it has every parameter's gradient, as it is before any global clip."""
        transforms = self._table.recipe.transforms
        earlier = (t for position, t in transforms.items() if position < self._position)
        everyone = all(self._position in param.chain for param in self._table.params)
        return everyone and not any(t.arguments.get("per") == "global" for t in earlier)

    def has_norm_at_clip(self) -> bool:
        """Whether the history's norms are those that the first global clip compares."""
        pairs = self._table.recipe.transforms.items()
        acting = {
            i: t for i, t in pairs if not (t.definition.gives_view or t.definition.comes_last)
        }
        clip = next((i for i, t in acting.items() if t.arguments.get("per") == "global"), None)
        if not all(clip in param.chain for param in self._table.params) or clip is None:
            return False
        seen_at = self._position if self._has_unclipped() else -1
        return not any(seen_at < i < clip and i != self._position for i in acting)

    def passed(self, loss: torch.Tensor, weight: Any, summed: bool) -> None:
        self._loss.add(loss, weight, summed)

    def refreshed(self, advance: bool) -> None:
        """Takes the coming call's rates and clip limit."""
        if not advance:
            return
        limits = (
            other.numbers["max_norm", 0]
            for other in self._table.others.values()
            if other.declared.get("per") == "global" and ("max_norm", 0) in other.numbers
        )
        self._rates = list(map(rates.given, self._table.groups))
        self._noted = {"clip_limit": next(limits, None)}

    def checked(self, call: StepCall) -> None:
        self._loss.close()

    def gathers(self, call: StepCall) -> bool:
        return self._wants_histograms(call.variant)

    def measured(self, call: StepCall) -> None:
        if self._wants_histograms(call.variant):
            self._note_histograms(call.gradients, call.executors[0].factors[0])

    def _wants_histograms(self, variant: Variant) -> bool:
        """They take a pass of their own over each tensor, and so are made only on request."""
        table, every = self._table, self._arguments["histograms"]
        if not every or (self._progress.updates + 1) % every:
            return False
        return not variant.hold or any(table.recipe.holder not in p.chain for p in table.params)

    def _note_histograms(self, gradients: Sequence[torch.Tensor | None], scale: float) -> None:
        found = self._noted["histograms"] = {}
        for param in (param for param in self._table.params if self._position in param.chain):
            found[f"weight/{param.name}"] = _histogram(dtensor.whole(param.tensor), 1.0)
            if (part := gradients[param.number]) is not None:
                whole = dtensor.whole(dtensor.like(param.distributed, part.contiguous()))
                found[f"gradient/{param.name}"] = _histogram(whole, scale)

    def counted(self, report: Report, executors: Sequence[Executor]) -> None:
        params = self._table.params
        if self._known is not params:
            order = {parameter: i for i, parameter in enumerate(self._table.parameters)}
            watched = [param for param in params if self._position in param.chain]
            watched.sort(key=lambda param: order[param.source])
            self._names = tuple(param.name for param in watched)
            self._numbers, self._known = [param.number for param in watched], params
            self._sees_unclipped = self._has_unclipped()
        figures = np.full((len(COLUMNS), len(params)), np.nan)
        for executor in executors:
            for (_, column), values in executor.reports.items():
                first, known = executor.params[0].number, ~np.isnan(values)
                if column in ("weight_norm", "update_ratio"):
                    # These describe the write, so there are none without one.
                    known &= np.isfinite(executor.squares) & bool(executor.outcome()[-1])
                own = figures[COLUMNS.index(column), first : first + len(values)]
                np.copyto(own, values, where=known)
        with np.errstate(all="ignore"):
            table = figures[:, self._numbers].astype(np.float32)
        step, loss = report.updates + report.skips, self._loss.read()
        factors = rates.estimates(self._store)
        applied = tuple(rate * factors.get(group, 1) for group, rate in enumerate(self._rates))
        stats = Stats(step, report, self._names, table, applied, loss=loss, **self._noted)
        self.last = stats
        total = report.grad_norm if len(self._numbers) < len(params) else None
        self.history.add(stats, self._norm(stats), source_of(stats, total))
        if (send := self._arguments["to"]) is not None:
            due = report.updates % self._arguments["every"] == 0 or stats.histograms
            if report.skipped or (report.updated and due):
                send(stats)

    def _norm(self, stats: Stats) -> float | None:
        """The gradient's norm before any global clip, as far as it is known."""
        if not self._sees_unclipped and stats.report.grad_norm is not None:
            return stats.report.grad_norm
        norms = stats._table[COLUMNS.index("grad_norm")].astype(np.float64)
        norms = norms[~np.isnan(norms)]
        return math.sqrt(norms @ norms) if len(norms) else None


def monitor_of(engine: Engine) -> Monitor:
    """With the last step's figures."""
    engine.outcomes.settle()
    if (monitor := engine.observer(Monitor)) is None:
        raise RecipeError("the recipe has no monitor. Add gw.monitor() at either end of it")
    return monitor


@np.errstate(all="ignore")
def _histogram(tensor: torch.Tensor, scale: float) -> tuple[np.ndarray, np.ndarray]:
    values = read_as_pairs(tensor).detach().flatten().cpu().double().numpy() * scale
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    # numpy refuses a range that is too narrow for its bins to differ.
    margin = 1e-9 * max(abs(low), abs(high))
    return np.histogram(values, _BINS, (low - margin, high + margin))
