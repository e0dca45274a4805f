"""Gathering what `gw.monitor()` measures, keeping its history, and sending it on."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from gradweld.launch.result import Result
from gradweld.ranks import shards
from gradweld.recipe.transform import Arguments
from gradweld.step.progress import Report
from gradweld.step.stats import COLUMNS, Stats

if TYPE_CHECKING:
    from gradweld.step.roster import Roster

# A run of any length keeps between half this many steps and all of them, evenly spaced.
_HISTORY = 1024
_BINS = 64


class Recorder:
    def __init__(self, roster: Roster, position: int) -> None:
        self._roster = roster
        self._position = position
        self._arguments: Arguments = roster.recipe.transforms[position].arguments
        self.last: Stats | None = None
        self.history: list[Stats] = []
        # The steps that were skipped, which the history's spacing would mostly miss.
        self.skips: deque[Report] = deque(maxlen=_HISTORY)
        self._calls = 0
        self._spacing = 1
        self._known = 0
        self._names: tuple[str, ...] = ()
        self._noted: dict[str, Any] = {}

    @classmethod
    def of(cls, roster: Roster) -> Recorder | None:
        positions = [i for i, t in roster.recipe.transforms.items() if t.definition.records]
        return cls(roster, positions[0]) if positions else None

    @property
    def sees_unclipped(self) -> bool:
        """Whether it has every parameter's gradient, as it is before any global clip."""
        transforms = self._roster.recipe.transforms
        earlier = (t for position, t in transforms.items() if position < self._position)
        everyone = len(self._names) == len(self._roster.slots)
        return everyone and not any(t.arguments.get("per") == "global" for t in earlier)

    def note(self, shared: dict[Any, Any], by_group: Sequence[dict[Any, float]]) -> None:
        """Takes the coming call's rates and clip limit."""
        transforms = self._roster.recipe.transforms
        rules = (values.position for values, _ in self._roster.groups)
        limits = (
            float(shared["argument", i, "max_norm", 0])
            for i, t in transforms.items()
            if t.arguments.get("per") == "global" and ("argument", i, "max_norm", 0) in shared
        )
        self._noted = {
            "learning_rates": tuple(
                numbers["argument", rule, "lr", 0] * numbers["argument", rule, "lr_scale", 0]
                for rule, numbers in zip(rules, by_group, strict=True)
            ),
            "clip_limit": next(limits, None),
        }

    def note_histograms(self, gradients: Sequence[torch.Tensor | None], scale: Any) -> None:
        """A pass of its own over each tensor, and so only on request."""
        every = self._arguments["histograms"]
        if not every or (self._roster.progress.updates + 1) % every:
            return
        found = self._noted["histograms"] = {}
        for slot in (slot for slot in self._roster.slots if self._position in slot.member.chain):
            found[f"weight/{slot.name}"] = _histogram(shards.whole(slot.tensor), 1.0)
            if (part := gradients[slot.number]) is not None:
                whole = shards.whole(shards.like(slot.tensor, part.to_dense().contiguous()))
                found[f"gradient/{slot.name}"] = _histogram(whole, float(scale))

    def record(self, report: Report, results: Sequence[Result]) -> None:
        slots = self._roster.slots
        if self._known != len(slots):
            watched = [slot for slot in slots if self._position in slot.member.chain]
            # In the model's order, whatever the groups.
            order = {parameter: i for i, parameter in enumerate(self._roster.parameters)}
            watched.sort(key=lambda slot: order[slot.member.parameter])
            self._names = tuple(slot.name for slot in watched)
            self._rows = np.zeros(len(slots), int)
            self._rows[[slot.number for slot in watched]] = range(len(watched))
            self._known = len(slots)
        table = np.full((len(COLUMNS), len(self._names)), np.nan, np.float32)
        for result in results:
            for numbers, (_, column), values in result.outputs:
                # What rides with the write is not measured if there is none.
                if result.wrote or column not in ("weight_norm", "update_ratio"):
                    table[COLUMNS.index(column), self._rows[numbers]] = values
        step = report.updates + report.skips
        self.last = stats = Stats(step, report, self._names, table, **self._noted)
        self._keep(stats)
        if (send := self._arguments["to"]) is not None:
            due = report.updates % self._arguments["every"] == 0 or stats.histograms
            if report.skipped or (report.updated and due):
                send(stats)

    def _keep(self, stats: Stats) -> None:
        if stats.report.skipped:
            self.skips.append(stats.report)
        elif stats.report.updated:
            if self._calls % self._spacing == 0:
                self.history.append(stats.without_histograms())
            self._calls += 1
            if len(self.history) == _HISTORY:
                del self.history[1::2]
                self._spacing *= 2


def _histogram(tensor: torch.Tensor, scale: float) -> tuple[np.ndarray, np.ndarray]:
    values = tensor.detach().flatten().cpu().double().numpy() * scale
    values = values[np.isfinite(values)]
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    # numpy refuses a range that is too narrow for its bins to differ.
    margin = 1e-9 * max(abs(low), abs(high))
    return np.histogram(values, _BINS, (low - margin, high + margin))
