"""The books of an optimizer: what each call comes to, once its result is known.

On the host that is at once. On a GPU a step does not wait for its result, which is entered when
the next step begins or when someone asks, so a warning or an error can come one step late.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradweld.errors import NonFiniteError
from gradweld.launch.result import Result
from gradweld.launch.tally import Tally
from gradweld.step.progress import Report
from gradweld.step.recorder import Recorder
from gradweld.step.roster import Roster
from gradweld.trace.frame import Phase


class Entry(NamedTuple):
    phase: Phase
    tally: Tally
    # One for each run. Updates in the backward pass make one for each parameter.
    results: Sequence[Callable[[], Result]]


class Ledger:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.recorder = Recorder.of(roster)
        self.report = self.new_report()
        self.pending: Entry | None = None
        self._warned: set[str] = set()

    def new_report(self, **facts: Any) -> Report:
        progress = self._roster.progress
        facts.setdefault("loss_scale", progress.loss_scale)
        return Report(updates=progress.updates, skips=progress.skips, **facts)

    def settle(self) -> None:
        if self.pending is not None:
            self.announce(self.enter())

    def enter(self) -> list[Result]:
        """Counts the pending call. It neither warns nor raises, so that it cannot stop halfway."""
        assert self.pending is not None
        (phase, tally, reads), self.pending = self.pending, None
        settings, progress = self._roster.settings, self._roster.progress
        results = [read() for read in reads]
        weight, call_weight = results[0].weight, results[0].call_weight
        squares = [result.squared_norm for result in results if result.squared_norm is not None]
        culprits = [result.culprit for result in results if result.culprit is not None]

        updated = False
        if not culprits or any(result.wrote for result in results):
            released = tally.holding and not phase.hold and call_weight + progress.held_weight > 0
            updated = bool(released or (tally.direct and call_weight > 0))
            progress.count(updated, call_weight, phase.hold)
        if culprits and settings.nonfinite == "skip":
            progress.skip(settings.dynamic)
        elif call_weight and not culprits:
            progress.pass_guard(settings.dynamic)
        self.report = self.new_report(
            updated=updated,
            skipped=bool(culprits),
            culprit=self._name(culprits[0]) if culprits else None,
            grad_norm=math.sqrt(sum(squares)) if squares and tally.arrived else None,
            weight=weight,
            loss_scale=tally.loss_scale,
        )
        return results

    def announce(self, results: Sequence[Result]) -> None:
        """Tells the monitor and the user of the call that was just entered."""
        if self.recorder is not None:
            self.recorder.record(self.report, results)
        if not self.report.skipped:
            return
        settings, progress = self._roster.settings, self._roster.progress
        problem = f"the gradient of {self.report.culprit} is not finite"
        kept = (
            "It was left out, and others were updated" if self.report.updated else "Nothing changed"
        )
        if settings.nonfinite == "raise":
            raise NonFiniteError(f"{problem}. {kept}")
        if progress.skips_in_a_row > settings.max_skips:
            raise NonFiniteError(
                f"{progress.skips_in_a_row} steps in a row were skipped, more than max_skips="
                f"{settings.max_skips}. In the last, {problem}"
            )
        if settings.dynamic is None:
            self.warn_once(
                "skip", f"step skipped: {problem}. {kept}. See opt.report for later skips"
            )

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _name(self, culprit: tuple[int | None, int]) -> str:
        stage, number = culprit
        roster = self._roster
        return roster.slots[number].name if stage is None else roster.pipeline.names[stage][number]
