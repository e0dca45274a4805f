"""Counting and reporting what each call of `step()` came to.

On the host that is known at once. On a GPU a step does not wait for its outcome, which is read when
the next step begins or when someone asks, so a warning or an error can come one step late.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gradweld.compiler.trace.frame import Variant
from gradweld.engine.monitor.monitor import Monitor
from gradweld.engine.replays import Replays
from gradweld.engine.report import Report
from gradweld.errors import NonFiniteError, RecipeError
from gradweld.params.progress import Progress
from gradweld.params.settings import Settings
from gradweld.runtime.consensus import worst
from gradweld.runtime.execute.executor import Executor
from gradweld.runtime.scaling import GradientScale


class Pending(NamedTuple):
    """A call that has run, and is not counted yet."""

    variant: Variant
    scale: GradientScale
    # The step's own, then one for each update that the backward pass made.
    executors: list[Executor]
    # The parameter with a non-finite gradient, if another pipeline stage may be the one to have it.
    culprit: str | None


def was_applied(variant: Variant, executors: Sequence[Executor]) -> bool | torch.Tensor:
    """Whether any of these runs made an update, without waiting: a tensor if a device knows."""
    applied: Any = False
    for executor in executors:
        on_device = executor.buffers.values[executor.program.outputs.summary.range]
        _, _, weight, direct, _, wrote = on_device if executor.asynchronous else executor.outcome()
        own = (wrote > 0) & (direct > 0) & (weight > 0) if variant.hold else wrote > 0
        if isinstance(applied, torch.Tensor) and isinstance(own, torch.Tensor):
            own = own.to(applied.device)
        applied = own if applied is False else applied | own
    return applied  # type: ignore[no-any-return]


class Outcomes:
    def __init__(self, settings: Settings, progress: Progress, monitor: Monitor | None) -> None:
        self.monitor = monitor
        self.pending: Pending | None = None
        # The CUDA graphs that have captured a step, and those that have been switched off since.
        self.replays: Replays | None = None
        self._retired: list[Replays] = []
        # An error of an earlier step, which waits for the end of the step that found it.
        self.late: NonFiniteError | RecipeError | None = None
        self.warned: set[str] = set()
        self._settings = settings
        self._guarded = settings.guarded
        self._progress = progress
        # The fields of the report. Most steps' reports are never read, so none is made in advance.
        self._fields: tuple[Any, ...] = ()
        self.unannounced: Sequence[Executor] = ()
        self.reset_report()

    @property
    def report(self) -> Report:
        return Report(*self._fields)

    @report.setter
    def report(self, report: Report) -> None:
        self._fields = tuple(vars(report).values())

    def reset_report(self, **facts: Any) -> None:
        progress = self._progress
        counts = {"updates": progress.updates, "skips": progress.skips}
        self.report = Report(loss_scale=progress.loss_scale, **counts, **facts)  # type: ignore[arg-type]

    def add(self, call: Pending) -> bool:
        """Counts the call, unless that would wait for a device. True if it was skipped."""
        for executor in call.executors:
            if executor.asynchronous and self.replays is None:
                self.pending = call
                return False
        return self._count(call)

    def settle(self) -> None:
        if self.pending is not None:
            call, self.pending = self.pending, None
            self._count(call)
            self.announce()
        if self.replays is not None and (news := self.replays.pull()) is not None:
            self.report = news.last
            if news.culprit is not None:
                self._tell_of_skip(news.culprit, "That replay changed nothing")

    def settle_before_step(self) -> None:
        """An error now would lose this step's batch, so `announce` raises it after the step."""
        try:
            self.settle()
        except (NonFiniteError, RecipeError) as error:
            error.add_note("This is about an earlier step. The one that raised it has been made")
            self.late = error

    def tell_graphs(self) -> None:
        """Call it after the host has changed the counts or the state."""
        if self.replays is not None and not self.replays.push():
            self._retired.append(self.replays)
            self.replays = None
            warnings.warn(
                "the weights, the state or the groups were replaced after a CUDA graph captured "
                "the step, so its replays change nothing from now on. Capture the step again",
                RuntimeWarning,
                stacklevel=2,
            )

    def _count(self, call: Pending) -> bool:
        """It neither warns nor raises, so that it cannot stop halfway."""
        variant, scale, executors, elsewhere = call
        progress, dynamic = self._progress, self._settings.dynamic
        squares, direct, accumulating, wrote, culprit = 0.0, 0.0, 0.0, 0.0, None
        for executor in executors:
            squared_norm, weight, call_weight, *counts = executor.outcome()
            if executor.refusal is not None:
                self.late = executor.refusal
                self.late.add_note("That step changed nothing")
                self.reset_report()
                return False
            squares += squared_norm
            passed = math.isfinite(squared_norm) or not self._guarded
            # In a bucket of the backward pass, the guard stops only some of the parameters.
            if passed or counts[2]:
                direct += counts[0]
                accumulating += counts[1]
                wrote += counts[2]
            if not passed and culprit is None:
                culprit = elsewhere or executor.params[worst(executor.squares)].name

        updated = False
        if culprit is None or wrote:
            released = accumulating and not variant.hold and call_weight + progress.held_weight > 0
            updated = bool(released or (direct and call_weight > 0))
            progress.count(updated, call_weight, variant.hold)
        if culprit is not None and self._settings.nonfinite == "skip":
            progress.skip()
            if scale.lender is None:
                progress.back_off(dynamic, scale.loss_scale)
            else:
                scale.lender.overflowed()
        elif call_weight and culprit is None:
            progress.pass_guard(dynamic)
        measured = scale.arrived and executor.program.measures_norm
        self._fields = (
            updated,
            culprit is not None,
            culprit,
            math.sqrt(squares) if measured else None,
            None if scale.weight is None else weight,
            scale.loss_scale,
            progress.updates,
            progress.skips,
        )
        if culprit is not None or self.monitor is not None:
            self.unannounced = executors
        return culprit is not None

    def announce(self) -> None:
        """Tells the monitor and the user of the call that was just counted."""
        if self.unannounced:
            executors, self.unannounced, report = self.unannounced, (), self.report
            if self.monitor is not None:
                self.monitor.record(report, executors)
            if report.skipped:
                partly = "It was left out, and others were updated"
                self._tell_of_skip(report.culprit, partly if report.updated else "Nothing changed")
        if self.late is not None:
            error, self.late = self.late, None
            raise error

    def _tell_of_skip(self, culprit: str | None, kept: str) -> None:
        settings, progress = self._settings, self._progress
        problem = f"the gradient of {culprit} is not finite"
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
        if topic not in self.warned:
            self.warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)
