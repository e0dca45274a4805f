"""Reading a monitor's history for what has gone wrong.

The limits lie far from all healthy runs that were tried, since a false alarm costs more trust than
a mild fault costs time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from torch import nn

from gradweld.engine.monitor.history import History, Span
from gradweld.engine.monitor.monitor import monitor_of
from gradweld.engine.monitor.stats import COLUMNS
from gradweld.engine.step import Engine
from gradweld.engine.text.names import few, is_expert
from gradweld.engine.text.tables import counted, number
from gradweld.params.param import TrainedParam

Array = npt.NDArray[np.float64]

_FEWEST_UPDATES, _FEWEST_SAMPLES = 20, 5
# A usual update, as a share of the weights.
_LARGE, _SMALL = 0.2, 1e-6
# An update below the first share is too small too, if the usual layer's is this many times it.
_SLOW, _SLOWER_BY = 1e-4, 300
# A gradient's norm, as a share of the largest parameter's.
_VANISHED = 1e-5
# A spike is 5 times most norms of the 50 spans before it, and 3 times the highest that was none.
_OVER_MOST, _OVER_HIGHEST, _BEFORE_SPIKE = 5, 3, 50
# A clip is always on if it acts in this share of the updates, and the usual norm is this many
# times its limit. Healthy runs often stay just above a limit of 1.
_ALWAYS, _OVER_LIMIT = 0.95, 3


class _Layer(NamedTuple):
    """One parameter's figures, with an entry for each span."""

    param: TrainedParam
    grad_norm: Array
    weight_norm: Array
    update_ratio: Array
    rate: Array

    @property
    def is_matrix(self) -> bool:
        """A healthy bias may have no true gradient, and a table may move in a few rows only."""
        is_table = (issubclass(o, nn.Embedding | nn.EmbeddingBag) for o in self.param.source.owners)
        return self.param.tensor.ndim > 1 and not any(is_table)

    def at_full_rate(self, values: Array) -> Array:
        """The measured values, without those of a warm-up, a cool-down or a frozen phase."""
        rate = np.nan_to_num(self.rate, nan=1.0)
        return np.extract((rate > 0) & (rate >= rate.max() / 2) & np.isfinite(values), values)

    def change(self) -> float:
        """The usual update over the weights as they were at first, or NaN if that is not known.

        Weights that are updated too fast grow until their update ratio looks healthy. Those that
        start at or near zero are taken to have the size of a usual initialisation.
        """
        changes = self.at_full_rate(self.update_ratio * self.weight_norm)
        if len(changes) < _FEWEST_SAMPLES:
            return math.nan
        tensor, first = self.param.tensor, self.weight_norm[~np.isnan(self.weight_norm)][0]
        is_linear = self.is_matrix and self.param.name.endswith("weight")
        usual = math.sqrt(len(tensor) if is_linear else tensor.numel()) / 2
        return float(np.median(changes) / max(first, usual))

    def ratio(self) -> float:
        """A high update ratio of the run, since one that has converged has low ones too."""
        ratios = self.at_full_rate(self.update_ratio)
        return float(np.quantile(ratios, 0.9)) if len(ratios) >= _FEWEST_SAMPLES else math.nan


def diagnose(engine: Engine) -> list[str]:
    monitor = monitor_of(engine)
    history, spans = monitor.history, monitor.history.spans
    # A dynamic loss scale finds its size by skipping.
    skips = list(_skips(history, only_fired=engine.table.settings.dynamic is not None))
    if history.updates < _FEWEST_UPDATES:
        seen = counted(history.updates, "update")
        return [*skips, f"Too early to judge: the monitor has seen {seen} of {_FEWEST_UPDATES}."]
    layers = _layers(spans, engine.table.params)
    with np.errstate(all="ignore"):
        vanished = _vanished(layers)
        return [
            *_too_large(layers),
            *_too_small([layer for layer in layers if layer.param.name not in vanished], spans),
            *_tell_of_vanished(vanished),
            *_spikes(spans),
            *skips,
            *(_clip(spans) if monitor.has_norm_at_clip() else ()),
        ]


def _layers(spans: Sequence[Span], params: Sequence[TrainedParam]) -> list[_Layer]:
    """Those that are monitored now, in the model's order. Some may have joined on the way."""
    by_name = {param.name: param for param in params if param.tensor.numel()}
    places = {name: place for place, name in enumerate(spans[-1].stats)}
    rows = [COLUMNS.index(figure) for figure in _Layer._fields[1:4]]
    figures = np.full((len(rows), len(places) + 1, len(spans)), np.nan, np.float32)
    rates = np.full((max(param.group for param in params) + 1, len(spans)), np.nan)
    for i, stats in enumerate(span.stats for span in spans):
        figures[:, [places.get(name, -1) for name in stats], i] = stats._table[rows]
        known = stats.learning_rates[: len(rates)]
        rates[:, i] = [*known, *[0.0] * (len(rates) - len(known))]
    return [
        _Layer(param, norms, weights, ratios, rates[param.group])
        for name, place in places.items()
        if (param := by_name.get(name))
        for norms, weights, ratios in [figures[:, place].astype(np.float64)]
    ]


def _too_large(layers: Sequence[_Layer]) -> Iterator[str]:
    if found := {layer.param.name: size for layer in layers if (size := layer.change()) > _LARGE}:
        worst_first = sorted(found, key=lambda name: -found[name])
        yield (
            f"Updates far too large in {few(worst_first)}: a usual one is up to "
            f"{number(max(found.values()))} times the size that the weights began with. "
            "Lower their rate."
        )


def _too_small(layers: Sequence[_Layer], spans: Sequence[Span]) -> Iterator[str]:
    matrices = [layer for layer in layers if layer.is_matrix]
    changes = [change for layer in matrices if (change := layer.change()) > 0]
    limit = max(_SMALL, min(_SLOW, float(np.median(changes or [0])) / _SLOWER_BY))
    is_resumed, found = spans[0].stats.report.updates > 1, {}
    for layer in matrices:
        # The full rate is still to come, or lay before the history's start.
        is_warming_up = layer.rate[-1] > layer.rate[-2] and layer.rate[-1] == layer.rate.max()
        if not (is_warming_up or (is_resumed and layer.rate[0] > layer.rate[1])):
            if (ratio := layer.ratio()) < limit:
                found[layer.param.name] = ratio
    if found:
        yield (
            f"Updates far too small in {few(found)}: they change the weights by at most "
            f"{max(found.values()):.1e} of their size. Raise their rate, or freeze them."
        )


def _vanished(layers: Sequence[_Layer]) -> dict[str, float]:
    """Each such matrix's highest norm in the last quarter of the run, over that of any layer."""
    recent = {}
    for layer in layers:
        norms = layer.grad_norm[-max(len(layer.grad_norm) // 4, 2 * _FEWEST_SAMPLES) :]
        if len(norms := norms[np.isfinite(norms)]) >= _FEWEST_SAMPLES:
            recent[layer.param.name] = float(norms.max())
    largest = max(recent.values(), default=0.0) or 1.0
    names = (layer.param.name for layer in layers if layer.is_matrix)
    shares = {name: recent[name] / largest for name in names if name in recent}
    # An expert without tokens may get zeros in place of no gradient.
    return {name: x for name, x in shares.items() if x < _VANISHED and (x or not is_expert(name))}


def _tell_of_vanished(shares: dict[str, float]) -> Iterator[str]:
    if shares:
        most = max(shares.values())
        size = f"at most {most:.1e} of the largest parameter's" if most else "exactly 0"
        yield (
            f"Vanished gradients in {few(shares)}: their norm is {size}. Look for saturated or "
            "dead activations after them."
        )


def _spikes(spans: Sequence[Span]) -> Iterator[str]:
    spans = [span for span in spans if span.norm.size]
    highs = np.array([span.norm.high[0] for span in spans])
    # Near convergence most norms are tiny, and a hard batch is no spike.
    floor = float(np.quantile(highs, 0.75)) if len(highs) else 0.0
    found: list[tuple[float, Span]] = []
    calm, last = highs.copy(), -math.inf
    for i in range(_FEWEST_SAMPLES, len(spans)):
        start = max(i - _BEFORE_SPIKE, 0)
        before = highs[start:i]
        stands_out = highs[i] > _OVER_HIGHEST * calm[start:i].max()
        if stands_out and highs[i] > _OVER_MOST * max(np.quantile(before, 0.9), floor) > 0:
            spike = highs[i] / (np.median(before) or floor or highs[i]), spans[i]
            # A spike may take a few steps to rise and to fall.
            if i - last > 2:
                found.append(spike)
            elif highs[i] > found[-1][1].norm.high[0]:
                found[-1] = spike
            calm[i], last = 0, i
    found.sort(key=lambda spike: -spike[0])
    for factor, span in sorted(found[:3], key=lambda spike: spike[1].last_step):
        norm, step = span.norm.high
        text = f"Spike at step {step:,}: the gradient's norm was {number(norm)}"
        text += f", {factor:,.0f} times the usual"
        if span.source is not None:
            name, share = span.source
            where = "in" if share >= 0.5 else "in many parameters, and most in"
            text += f", {where} {name} ({share:.0%} of its square)"
        yield f"{text}."
    if found[3:]:
        yield f"There were {len(found):,} spikes in all. The others were smaller."


def _skips(history: History, only_fired: bool) -> Iterator[str]:
    fired = [report for report in history.skips if report.skipped_by]
    if only_fired and fired:
        last = fired[-1]
        yield (
            f"Skipped by {last.skipped_by}: most recently step {last.updates + last.skips:,}, for "
            f"the gradient of {last.culprit}."
        )
    elif history.skips and not only_fired:
        first, last = history.skips[0], history.skips[-1]
        cause = f", for the gradient of {last.culprit}" if last.culprit else ""
        cause = f", by {last.skipped_by}{cause}" if last.skipped_by else cause
        yield (
            f"Skipped: {counted(last.skips - first.skips + 1, 'step')}. The last was step "
            f"{last.updates + last.skips:,}{cause}."
        )


def _clip(spans: Sequence[Span]) -> Iterator[str]:
    known = [(span.norm, span.stats.clip_limit) for span in spans if span.norm.size]
    if not (pairs := [(norm, limit) for norm, limit in known if limit]):
        return
    # A span of many updates counts only if the clip has acted in all of them.
    share = np.mean([norm.low[0] > limit for norm, limit in pairs])
    usual, limit = np.median([(norm.total / norm.size, limit) for norm, limit in pairs], axis=0)
    if share >= _ALWAYS and usual > _OVER_LIMIT * limit:
        yield (
            f"The clip is always on: it acted in {share:.0%} of the run, with a usual norm of "
            f"{number(usual)} and a limit of {limit:g}. Raise the limit, unless you mean to "
            "normalise every gradient."
        )
