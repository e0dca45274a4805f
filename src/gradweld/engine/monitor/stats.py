"""What `gw.monitor()` saw in one step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from gradweld.engine.report import Report
from gradweld.engine.text import tables


class ParameterStats(NamedTuple):
    """NaN stands for what was not measured, as for a parameter without a gradient."""

    grad_norm: float
    #: The largest absolute value.
    grad_max: float
    #: How many elements of the gradient are inf or NaN.
    nonfinite: float
    #: Before the update.
    weight_norm: float
    #: The norm of the change, over `weight_norm`.
    update_ratio: float


COLUMNS = ParameterStats._fields


@dataclass(frozen=True, eq=False, repr=False)
class Stats(Mapping[str, ParameterStats]):
    """A mapping of each monitored parameter's name to its figures, and the step's own."""

    step: int
    """Updates and skips so far, this one included."""
    report: Report
    """The step's report, as `opt.report` gave it."""
    _names: tuple[str, ...] = field(repr=False)
    _table: npt.NDArray[np.float32] = field(repr=False)
    learning_rates: tuple[float, ...] = ()
    """The rate of each group, with `lr_scale` and any estimate of its rule applied."""
    clip_limit: float | None = None
    """The limit of the recipe's first global `clip_norm`."""
    histograms: Mapping[str, tuple[Any, Any]] = field(default_factory=dict, repr=False)
    """Maps "gradient/<name>" and "weight/<name>" to (counts, edges), on steps that have them."""
    loss: float | None = None
    """The weighted mean of the losses that this rank gave to `opt.backward` in the window."""

    def __repr__(self) -> str:
        """A line about the step, and a row for each parameter."""
        report = self.report
        what = "updated" if report.updated else "no update"
        facts = [f"skipped for {report.culprit}" if report.skipped else what]
        figures = {"loss": self.loss, "grad_norm": report.grad_norm, "clip limit": self.clip_limit}
        facts += [f"{label} {value:.4g}" for label, value in figures.items() if value is not None]
        if rates := self.learning_rates:
            ends = dict.fromkeys(f"{rate:.4g}" for rate in (min(rates), max(rates)))
            facts.append(f"lr {' to '.join(ends)}")
        if report.loss_scale != 1:
            facts.append(f"loss scale {report.loss_scale:g}")
        rows = [["parameter", *COLUMNS]]
        for name, row in zip(self._names, self._table.T.tolist(), strict=True):
            rows.append([name, *map(_cell, COLUMNS, row)])
        return "\n".join([f"Step {self.step:,}: {', '.join(facts)}", *tables.aligned(rows)])

    def __getitem__(self, name: str) -> ParameterStats:
        """The figures of the parameter with this name."""
        if name not in self._names:
            raise KeyError(name)
        return ParameterStats(*self._table[:, self._names.index(name)].tolist())

    def __iter__(self) -> Iterator[str]:
        """The names of the monitored parameters, in the model's order."""
        return iter(self._names)

    def __len__(self) -> int:
        """The number of monitored parameters."""
        return len(self._names)

    def column(self, figure: str) -> dict[str, float]:
        """One figure, such as "update_ratio", for every parameter."""
        return dict(zip(self._names, self._table[COLUMNS.index(figure)].tolist(), strict=True))

    def scalars(self) -> dict[str, float]:
        """Every measured figure under a flat key, such as `grad_norm/0.weight` or `step/lr_0`."""
        flat = {f"step/{key}": value for key, value in self.report.scalars().items()}
        flat |= {} if self.loss is None else {"step/loss": self.loss}
        flat |= {f"step/lr_{group}": rate for group, rate in enumerate(self.learning_rates)}
        for figure in COLUMNS:
            flat |= {f"{figure}/{name}": value for name, value in self.column(figure).items()}
        return {key: value for key, value in flat.items() if not math.isnan(value)}

    def write(self, writer: Any) -> None:
        """Writes to TensorBoard's `SummaryWriter`."""
        for key, value in self.scalars().items():
            writer.add_scalar(key, value, self.step)
        for key, (counts, edges) in self.histograms.items():
            centres = (edges[1:] + edges[:-1]) / 2
            totals = counts.sum(), counts @ centres, counts @ centres**2
            writer.add_histogram_raw(
                key, edges[0], edges[-1], *totals, edges[1:].tolist(), counts.tolist(), self.step
            )

    def without_histograms(self) -> Stats:
        return replace(self, histograms={}) if self.histograms else self


def _cell(figure: str, value: float) -> str:
    if figure == "nonfinite" and math.isfinite(value):
        return f"{value:,.0f}"
    return f"{value:.2e}" if figure == "update_ratio" and value > 0 else tables.number(value)
