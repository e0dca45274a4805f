"""A run of any length in bounded memory, thinned so that its spikes and skips still show."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gradweld.engine.monitor.stats import COLUMNS, Stats
from gradweld.engine.report import Report

# A long run keeps between half this many spans and all of them, and as many skips.
_MOST = 1024
_WEIGHT, _RATIO = COLUMNS.index("weight_norm"), COLUMNS.index("update_ratio")


class Extent(NamedTuple):
    """The finite values of one figure over some steps."""

    # Each as (value, step).
    low: tuple[float, int] = (math.inf, 0)
    high: tuple[float, int] = (-math.inf, 0)
    total: float = 0.0
    size: int = 0

    @classmethod
    def of(cls, value: float | None, step: int) -> Extent:
        if value is None or not math.isfinite(value):
            return cls()
        return cls((value, step), (value, step), value, 1)

    def joined(self, other: Extent) -> Extent:
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Extent(low, high, self.total + other.total, self.size + other.size)


# The parameter with the largest gradient, and its share of the squared norm.
Source = tuple[str, float]


@dataclass(frozen=True)
class Span:
    """Consecutive updates."""

    # Those of the first, but with each parameter's largest update ratio and its weight norm then.
    stats: Stats
    last_step: int
    loss: Extent
    norm: Extent
    # Where the gradient lay at its highest norm. Pickles of earlier releases do not say.
    source: Source | None = None

    def joined(self, later: Span) -> Span:
        ours, theirs = self.stats, later.stats
        if ours._names == theirs._names:
            table, old, new = ours._table.copy(), ours._table[_RATIO], theirs._table[_RATIO]
            # The ratio is inf where a weight leaves zero, which says nothing of the step's size.
            larger = np.isfinite(new) & ~(np.isfinite(old) & (old >= new))
            for row in _WEIGHT, _RATIO:
                np.copyto(table[row], theirs._table[row], where=larger)
            stats = replace(ours, _table=table)
        else:
            stats = replace(ours, _names=theirs._names, _table=theirs._table)
        loss, norm = self.loss.joined(later.loss), self.norm.joined(later.norm)
        source = self.source if norm.high == self.norm.high else later.source
        return Span(stats, later.last_step, loss, norm, source)


def source_of(stats: Stats, total: float | None = None) -> Source | None:
    """`total` is the whole gradient's norm, if the stats are of some parameters only."""
    norms = stats._table[COLUMNS.index("grad_norm")].astype(np.float64)
    norms[~np.isfinite(norms)] = 0
    if not norms.any():
        return None
    largest = int(norms.argmax())
    share = float(norms[largest] / (total or math.sqrt(norms @ norms))) ** 2
    # Most of the gradient may lie in a parameter that is not monitored.
    return None if total and share < 0.5 else (stats._names[largest], min(share, 1.0))


class History:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.skips: list[Report] = []
        # The updates so far, and how many of them make a span.
        self.updates = 0
        self.spacing = 1
        # Of the calls that `accumulate` holds: the norms, and the losses with their weights.
        self._held_norm = Extent()
        self._held_source: Source | None = None
        self._held_losses: list[tuple[float, float]] = []

    def add(self, stats: Stats, norm: float | None, source: Source | None) -> None:
        report = stats.report
        if report.skipped:
            self._add_skip(report)
            return
        step = stats.step + (not report.updated)
        if norm is not None and norm >= self._held_norm.high[0]:
            self._held_source = source
        self._held_norm = self._held_norm.joined(Extent.of(norm, step))
        if stats.loss is not None:
            self._held_losses.append((stats.loss, report.weight or 1.0))
        if report.updated:
            weight = sum(weight for _, weight in self._held_losses)
            loss = sum(x * (share / weight) for x, share in self._held_losses) if weight else None
            kept, norms = stats.without_histograms(), self._held_norm
            self._add_update(Span(kept, step, Extent.of(loss, step), norms, self._held_source))
            self._held_norm, self._held_source, self._held_losses = Extent(), None, []

    def _add_update(self, span: Span) -> None:
        if self.updates % self.spacing == 0 and len(self.spans) == _MOST:
            self.spans = list(map(Span.joined, self.spans[::2], self.spans[1::2]))
            self.spacing *= 2
        if self.updates % self.spacing == 0:
            self.spans.append(span)
        else:
            self.spans[-1] = self.spans[-1].joined(span)
        self.updates += 1

    def _add_skip(self, report: Report) -> None:
        if len(self.skips) >= _MOST:
            # One is left for each short stretch of the run that has any.
            length = (report.updates + report.skips) / (_MOST // 2)
            kept = {(each.updates + each.skips) // length: each for each in self.skips}
            self.skips = list(kept.values())
        self.skips.append(report)
