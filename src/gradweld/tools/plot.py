"""A picture of a run, from the history that `gw.monitor()` keeps."""

from __future__ import annotations

import functools
import io
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from gradweld.engine.monitor.history import Extent, History, Span
from gradweld.engine.monitor.monitor import monitor_of
from gradweld.engine.monitor.stats import Stats
from gradweld.engine.text import tables
from gradweld.engine.text.names import folded
from gradweld.engine.unwrap import engine_of
from gradweld.errors import RecipeError
from gradweld.params.groups import Group
from gradweld.params.param import TrainedParam

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from gradweld.optimizer import Optimizer

_MOST_ROWS = 32
_MOST_LABELS = 48
_LONGEST_LABEL = 32
# More curves of rates than this get one label and one colour for each rule.
_MOST_CURVES = 6
# The characters that fit beside a panel's title.
_LEGEND_WIDTH = 96
_SHADES = "Blues", "Oranges", "Greens", "Purples", "Reds", "Greys"
_LAYER = re.compile(r"(?:^|.*?\.)\d+(?=\.)")
_BLUE, _PALE, _RED = "#1f6fb4", "#8ab6dc", "#d1352b"
# A value this many times that of the steps around it is labelled.
_SPIKE = 3


def plot(opt: Optimizer, path: str | os.PathLike[str] | None = None) -> Figure:
    """Draws the run so far, and saves it if there is a `path`. The recipe needs a `gw.monitor()`.

    The panels are the loss that `opt.backward` saw, the gradient's norm with the clip limit and the
    skips, the loss scale if there is one, the learning rates, and the update ratio by layer. A long
    run is thinned in a way that keeps its spikes. No display is needed.

    It needs matplotlib. A checkpoint holds no history.

    - The norm is over the monitor's figures, if it covers all parameters and stands before every
      global clip. Otherwise it is `report.grad_norm`.
    - Rates are labelled with their rules, and with their parameters if a rule has several. Of more
      than six, each rule's share a colour.
    - With more than 32 tensors, those of one numbered layer share a row. A white cell did not move,
      or was not measured.
    - Under `accumulate`, the loss is the mean over an update's calls, and the norm shows the lowest
      and the highest of them.
    - Over 1,024 updates are drawn in up to 1,024 stretches. A pale line goes through each one's
      lowest and highest value, and a dark line shows the mean. The update ratio is the largest.
    - The sharpest spike is labelled. Skips are red crosses; of more than 1,024, those close
      together share one.
    """
    try:
        # Not pyplot, which would choose a back end and keep every figure alive.
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "gw.plot needs matplotlib, which is in the extra gradweld[plot]. "
            "Run: pip install matplotlib"
        ) from error
    engine = engine_of(opt)
    history, table = monitor_of(engine).history, engine.table
    if not (history.spans or history.skips):
        raise RecipeError("there is nothing to plot before the first update")

    layers, ratios = _ratios([span.stats for span in history.spans])
    panels: list[tuple[Callable[[Axes, History], None], float]] = []
    if any(span.loss.size for span in history.spans):
        is_shared = engine.team.topology.group.size > 1
        panels.append(
            (functools.partial(_draw_loss, title="Loss" + " on this rank" * is_shared), 1.7)
        )
    panels.append((_draw_norm, 1.9))
    if table.settings.loss_scale is not None:
        panels.append((_draw_scale, 1.0))
    panels.append((functools.partial(_draw_rates, groups=table.groups), 1.3))
    heights = [height for _, height in panels] + [0.6 + 0.115 * min(len(layers), _MOST_LABELS)]
    figure = Figure(figsize=(9, sum(heights) + 0.9), layout="constrained")
    *upper, bottom = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for (draw, _), axes in zip(panels, upper, strict=True):
        draw(axes, history)
        axes.set_xmargin(0.01)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if labels := axes.get_legend_handles_labels()[1]:
            axes.legend(
                loc="lower right",
                bbox_to_anchor=(1, 0.97),
                ncols=max(_LEGEND_WIDTH // (max(map(len, labels)) + 6), 1),
                columnspacing=1.2,
                handlelength=1.5,
                frameon=False,
                fontsize=8,
                borderaxespad=0,
            )
    _draw_ratios(bottom, history.spans, layers, ratios)
    bottom.set_xlabel("step")
    bottom.xaxis.get_major_locator().set_params(integer=True)
    # Without pyplot, a notebook would show only the figure's repr.
    vars(figure)["_repr_png_"] = functools.partial(_png, figure)
    if path is not None:
        figure.savefig(path)
    return figure


def _draw_loss(axes: Axes, history: History, title: str) -> None:
    _title(axes, title)
    losses = _draw_curve(axes, history, [span.loss for span in history.spans], "loss")
    axes.margins(y=0.12)
    if min(losses) > 0 and max(losses) > 20 * min(losses):
        _log_scale(axes)


def _draw_norm(axes: Axes, history: History) -> None:
    _title(axes, "Gradient norm")
    norms = _draw_curve(axes, history, [span.norm for span in history.spans], "norm")
    steps = [span.stats.step for span in history.spans]
    limits = np.array([span.stats.clip_limit for span in history.spans], float)
    if np.isfinite(limits).any():
        axes.plot(steps, limits, "--", color="0.25", linewidth=1, label="clip limit", gid="limit")
    if skips := history.skips:
        axes.plot(
            [report.updates + report.skips for report in skips],
            [0.96] * len(skips),
            "x",
            color=_RED,
            markersize=5,
            transform=axes.get_xaxis_transform(),
            label=f"skipped ({skips[-1].skips or len(skips):,})",
            gid="skips",
        )
    # Leaves the top to the marks of the skips.
    axes.margins(y=0.2)
    drawn = [value for value in (*norms, *limits) if 0 < value < math.inf]
    if drawn and max(drawn) > 20 * min(drawn):
        _log_scale(axes)
    else:
        axes.set_ylim(bottom=0)


def _draw_curve(axes: Axes, history: History, extents: Sequence[Extent], gid: str) -> list[float]:
    """A line through each span's lowest and highest value, at their own steps. It gives those."""
    known = [(span, each) for span, each in zip(history.spans, extents, strict=True) if each.size]
    points = sorted({(step, value) for _, each in known for value, step in (each.low, each.high)})
    steps, values = [step for step, _ in points], [value for _, value in points]
    if history.spacing == 1:
        axes.plot(steps, values, color=_BLUE, linewidth=1, marker=_marker(steps), gid=gid)
    else:
        axes.plot(steps, values, color=_PALE, linewidth=1, label="lowest to highest", gid=gid)
        middles = [(span.stats.step + span.last_step) / 2 for span, _ in known]
        means = [each.total / each.size for _, each in known]
        label = f"mean of {history.spacing:,} updates"
        axes.plot(middles, means, color=_BLUE, linewidth=1, label=label, gid=f"mean {gid}")
    _label_spike(axes, steps, values)
    return values


def _label_spike(axes: Axes, steps: Sequence[int], values: Sequence[float]) -> None:
    """The value that stands out most from the ten before it, if any does."""
    if not values:
        return
    padded = np.pad(values, (10, 0), "edge")
    before = np.lib.stride_tricks.sliding_window_view(padded[:-1], 10).max(1)
    excess = np.divide(values, before, out=np.zeros_like(before), where=before > 0)
    if excess[at := int(excess.argmax())] < _SPIKE:
        return
    # A spike may take a few steps to reach its top.
    at += int(np.argmax(values[at : at + 10]))
    side = 1 if steps[at] < 0.75 * steps[-1] else -1
    axes.annotate(
        f"{tables.number(values[at])} at step {steps[at]:,}",
        (steps[at], values[at]),
        (4 * side, 0),
        textcoords="offset points",
        ha="left" if side > 0 else "right",
        va="center",
        fontsize=8,
    )


def _log_scale(axes: Axes) -> None:
    axes.set_yscale("log", nonpositive="mask")
    axes.yaxis.set_major_formatter("{x:g}")


def _draw_scale(axes: Axes, history: History) -> None:
    reports = [*(span.stats.report for span in history.spans), *history.skips]
    steps, scales = zip(*sorted((r.updates + r.skips, r.loss_scale) for r in reports), strict=True)
    _title(axes, "Loss scale")
    axes.step(steps, scales, where="mid", color=_BLUE, marker=_marker(steps), gid="scale")
    axes.set_yscale("log", base=2)
    axes.set_ylim(min(scales) / 1.5, max(scales) * 1.5)


def _draw_rates(axes: Axes, kept: History, groups: Sequence[Group]) -> None:
    from matplotlib import colormaps

    history = [span.stats for span in kept.spans]
    steps = [stats.step for stats in history]
    # By rule and by curve, the parameters.
    rules: dict[str, dict[tuple[float | None, ...], list[TrainedParam]]] = defaultdict(dict)
    for number, group in enumerate(groups[: len(history[-1].learning_rates) if history else 0]):
        # A group may have been added on the way.
        rates = (stats.learning_rates[number : number + 1] or [None] for stats in history)
        curve = tuple(rate for (rate,) in rates)
        rules[group.definition.__name__].setdefault(curve, []).extend(group.params)
    curves = [curve for own in rules.values() for curve in own]
    _title(axes, "Learning rate")
    for (rule, own), shades in zip(rules.items(), itertools.cycle(_SHADES)):
        for i, (curve, params) in enumerate(own.items()):
            style: dict[str, Any] = {"marker": _marker(steps), "gid": "rate", "label": rule}
            if len(curves) > _MOST_CURVES:
                style |= {"color": colormaps[shades](0.9 - 0.6 * i / len(own)), "linewidth": 0.8}
                suffix = f": {len(own)} rates, from dark (first) to light" * (len(own) > 1)
                style["label"] = None if i else rule + suffix
            elif len(own) > 1 and params:
                style["label"] = f"{rule}: {_brief(params)}"
            axes.plot(steps, np.array(curve, float), **style)
    # Muon beside AdamW would flatten the smaller rate against the axis.
    peaks = [peak for curve in curves if (peak := max(rate or 0 for rate in curve))]
    if peaks and max(peaks) > 20 * min(peaks):
        axes.set_yscale("log", nonpositive="mask")
        axes.set_ylim(min(peaks) / 30, max(peaks) * 2)
    else:
        axes.set_ylim(bottom=0)


def _brief(params: Sequence[TrainedParam]) -> str:
    """Tells one of a rule's groups from the others."""
    names = [param.name for param in params]
    first, *rest = folded(names)
    shared = os.path.commonprefix([name.split(".")[:-1] for name in names])  # noqa: RUF071
    if shared or not rest:
        return _shortened(".".join([*shared, "*"]) if rest else first, _LONGEST_LABEL)
    are_vectors = all(param.tensor.ndim < 2 for param in params)
    return tables.counted(len(params), "vector" if are_vectors else "tensor")


def _shortened(name: str, length: int) -> str:
    """Its end, from a dot on if it has one there."""
    if len(name) <= length:
        return name
    end = name[-length:]
    return f"…{end.partition('.')[2] or end[1:]}"


def _ratios(history: Sequence[Stats]) -> tuple[list[str], npt.NDArray[np.float64]]:
    """Each row's label, and its ratio on each step. A row is a tensor, or a layer if need be."""
    names = list(history[-1]) if history else []
    rows: dict[str, list[int]] = defaultdict(list)
    for number, name in enumerate(names):
        layer = _LAYER.match(name) if len(names) > _MOST_ROWS else None
        rows[f"{layer[0]}.*" if layer else name].append(number)

    def table(figure: str) -> npt.NDArray[np.float64]:
        columns = (stats.column(figure) for stats in history)
        return np.array([[column.get(name, np.nan) for name in names] for column in columns]).T

    weights = table("weight_norm")
    with np.errstate(all="ignore"):
        changes = table("update_ratio") * weights
        changes, weights = (np.where(np.isfinite(changes), x**2, 0) for x in (changes, weights))
        ratios = [np.sqrt(changes[row].sum(0) / weights[row].sum(0)) for row in rows.values()]
    return list(rows), np.array(ratios)


def _draw_ratios(
    axes: Axes, history: Sequence[Span], layers: list[str], ratios: npt.NDArray[np.float64]
) -> None:
    from matplotlib.colors import LogNorm

    is_thinned = bool(history) and history[0].last_step > history[0].stats.step
    title = "Largest update ratio" if is_thinned else "Update ratio"
    _title(axes, f"{title}: norm of the change / norm of the weights")
    moved = ratios[ratios > 0]
    if not moved.size:
        axes.set_yticks([])
        return
    # A bias that starts at zero, or a rate that ends there, must not use up the colours.
    low, high = np.quantile(moved, [0.02, 0.99])
    firsts, lasts = np.array([(span.stats.step, span.last_step) for span in history], float).T
    mesh = axes.pcolormesh(
        [firsts[0] - 0.5, *(firsts[1:] + lasts[:-1]) / 2, lasts[-1] + 0.5],
        np.arange(len(layers) + 1) - 0.5,
        np.ma.masked_where(~(ratios > 0), ratios),
        norm=LogNorm(min(low, high / 10), high),
        rasterized=True,
    )
    ticks = range(0, len(layers), math.ceil(len(layers) / _MOST_LABELS))
    axes.set_yticks(ticks, [_shortened(layers[row], _LONGEST_LABEL) for row in ticks], fontsize=7.5)
    axes.tick_params(axis="y", length=0)
    # Or a spike in the first or the last step would lie under the frame.
    mesh.sticky_edges.x.clear()
    axes.set_xmargin(0.01)
    axes.invert_yaxis()
    axes.figure.colorbar(mesh, cax=axes.inset_axes((1.015, 0, 0.02, 1)), extend="both")


def _title(axes: Axes, text: str) -> None:
    axes.set_title(text, loc="left", fontsize=10, fontweight="bold")


def _marker(steps: Sequence[int]) -> str:
    return "." if len(steps) < 20 else ""


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()
