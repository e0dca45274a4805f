"""A picture of a run, from the history that `gw.monitor()` keeps."""

from __future__ import annotations

import functools
import io
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from gradweld.errors import RecipeError
from gradweld.observe.monitor import Monitor
from gradweld.observe.names import spans
from gradweld.observe.stats import Stats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from gradweld.optimizer import Optimizer

_MOST_ROWS = 32
_MOST_LABELS = 48
_LONGEST_LABEL = 32
_MOST_IN_LEGEND = 4
_LAYER = re.compile(r"(?:^|.*?\.)\d+(?=\.)")
_BLUE, _RED = "#1f6fb4", "#d1352b"


def plot(opt: Optimizer, path: str | os.PathLike[str] | None = None) -> Figure:
    """Draws the run so far, and saves it if there is a `path`. The recipe needs a `gw.monitor()`.

    The panels are the gradient's norm with the clip limit and the skips, the loss scale if there
    is one, the learning rates, and the update ratio by layer. No display is needed.
    """
    try:
        # Not pyplot, which would choose a back end and keep every figure alive.
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(
            "gw.plot needs matplotlib, which is in the extra gradweld[plot]. "
            "Run: pip install matplotlib"
        ) from error
    monitor = opt._engine.monitor()
    if not (monitor.history or monitor.skips):
        raise RecipeError("there is nothing to plot before the first update")

    layers, ratios = _ratios(monitor.history)
    panels = [(_draw_norm, 1.9), (_draw_scale, 1.0), (_draw_rates, 1.2)]
    if opt._engine.table.settings.loss_scale is None:
        del panels[1]
    heights = [height for _, height in panels] + [0.6 + 0.115 * min(len(layers), _MOST_LABELS)]
    figure = Figure(figsize=(9, sum(heights) + 0.9), layout="constrained")
    *upper, bottom = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for (draw, _), axes in zip(panels, upper, strict=True):
        draw(axes, monitor)
        axes.set_xmargin(0.01)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(
                loc="lower right",
                bbox_to_anchor=(1, 0.97),
                ncols=_MOST_IN_LEGEND,
                frameon=False,
                fontsize=8,
                borderaxespad=0,
            )
    _draw_ratios(bottom, monitor.history, layers, ratios)
    bottom.set_xlabel("step")
    bottom.xaxis.get_major_locator().set_params(integer=True)
    # Without pyplot, a notebook would show only the figure's repr.
    vars(figure)["_repr_png_"] = functools.partial(_png, figure)
    if path is not None:
        figure.savefig(path)
    return figure


def _draw_norm(axes: Axes, monitor: Monitor) -> None:
    history = monitor.history
    steps = [stats.step for stats in history]
    norms = [
        math.hypot(*(n for n in stats.column("grad_norm").values() if not math.isnan(n)))
        if monitor.sees_unclipped or stats.report.grad_norm is None
        else stats.report.grad_norm
        for stats in history
    ]
    _title(axes, "Gradient norm")
    axes.plot(steps, norms, color=_BLUE, linewidth=1, marker=_marker(steps), gid="norm")
    limits = np.array([stats.clip_limit for stats in history], float)
    if np.isfinite(limits).any():
        axes.plot(steps, limits, "--", color="0.25", linewidth=1, label="clip limit", gid="limit")
    if monitor.skips:
        axes.plot(
            [report.updates + report.skips for report in monitor.skips],
            [0.96] * len(monitor.skips),
            "x",
            color=_RED,
            markersize=5,
            transform=axes.get_xaxis_transform(),
            label=f"skipped ({monitor.skips[-1].skips or len(monitor.skips):,})",
            gid="skips",
        )
    # Leaves the top to the marks of the skips.
    axes.margins(y=0.15)
    drawn = [value for value in (*norms, *limits) if 0 < value < math.inf]
    if drawn and max(drawn) > 20 * min(drawn):
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_formatter("{x:g}")
    else:
        axes.set_ylim(bottom=0)


def _draw_scale(axes: Axes, monitor: Monitor) -> None:
    reports = [*(stats.report for stats in monitor.history), *monitor.skips]
    steps, scales = zip(*sorted((r.updates + r.skips, r.loss_scale) for r in reports), strict=True)
    _title(axes, "Loss scale")
    axes.step(steps, scales, where="mid", color=_BLUE, marker=_marker(steps), gid="scale")
    axes.set_yscale("log", base=2)
    axes.set_ylim(min(scales) / 1.5, max(scales) * 1.5)


def _draw_rates(axes: Axes, monitor: Monitor) -> None:
    from matplotlib import colormaps

    history = monitor.history
    steps = [stats.step for stats in history]
    curves: dict[tuple[float | None, ...], list[int]] = defaultdict(list)
    for group in range(len(history[-1].learning_rates) if history else 0):
        # A group may have been added on the way.
        rates = (stats.learning_rates[group : group + 1] or [None] for stats in history)
        curves[tuple(rate for (rate,) in rates)].append(group)
    many = len(curves) > _MOST_IN_LEGEND
    _title(axes, "Learning rate" + " by group, from dark (first) to light (last)" * many)
    for i, (curve, groups) in enumerate(curves.items()):
        style: dict[str, Any] = {"marker": _marker(steps), "gid": "rate"}
        if many:
            style |= {"color": colormaps["viridis"](0.9 * i / len(curves)), "linewidth": 0.8}
        elif len(curves) > 1:
            style["label"] = f"group{'s' * (len(groups) > 1)} {spans(groups)}"
        axes.plot(steps, np.array(curve, float), **style)
    # Muon beside AdamW would flatten the smaller rate against the axis.
    peaks = [peak for curve in curves if (peak := max(rate or 0 for rate in curve))]
    if peaks and max(peaks) > 20 * min(peaks):
        axes.set_yscale("log", nonpositive="mask")
        axes.set_ylim(min(peaks) / 30, max(peaks) * 2)
    else:
        axes.set_ylim(bottom=0)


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
    axes: Axes, history: Sequence[Stats], layers: list[str], ratios: npt.NDArray[np.float64]
) -> None:
    from matplotlib.colors import LogNorm

    _title(axes, "Update ratio: norm of the change / norm of the weights")
    moved = ratios[ratios > 0]
    if not moved.size:
        axes.set_yticks([])
        return
    # A bias that starts at zero, or a rate that ends there, must not use up the colours.
    low, high = np.quantile(moved, [0.02, 0.99])
    steps = np.array([stats.step for stats in history], float)
    mesh = axes.pcolormesh(
        [steps[0] - 0.5, *(steps[1:] + steps[:-1]) / 2, steps[-1] + 0.5],
        np.arange(len(layers) + 1) - 0.5,
        np.ma.masked_where(~(ratios > 0), ratios),
        norm=LogNorm(min(low, high / 10), high),
        rasterized=True,
    )
    ticks = range(0, len(layers), math.ceil(len(layers) / _MOST_LABELS))
    labels = (layers[row] for row in ticks)
    short = [n if len(n) <= _LONGEST_LABEL else f"…{n[1 - _LONGEST_LABEL :]}" for n in labels]
    axes.set_yticks(ticks, short, fontsize=7.5)
    axes.tick_params(axis="y", length=0)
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
