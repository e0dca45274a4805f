"""Counting and reporting what each call of `step()` came to.

On the host that is known at once. On a GPU a step does not wait for its outcome, which is read when
the next step begins or when someone asks, so a warning or an error can come one step late.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from gradweld.compiler.trace.frame import Variant
from gradweld.engine import rates
from gradweld.engine.culprit import Culprit, squares_of
from gradweld.engine.observer import Observer, StepCall
from gradweld.engine.replays import Replays
from gradweld.engine.report import Report
from gradweld.errors import NonFiniteError, RecipeError
from gradweld.params.progress import Progress
from gradweld.params.settings import Settings
from gradweld.params.state import StateStore
from gradweld.runtime import counting
from gradweld.runtime.execute.executor import Executor
from gradweld.runtime.scaling import WRONG_TOTAL

_WRONG_TOTAL = (
    "the weights of a window did not add up to its total=. Give their sum, or leave it out"
)


def was_applied(
    variant: Variant, executors: Sequence[Executor], settings: Settings, held_weight: float
) -> bool | torch.Tensor:
    """Whether any of these runs made an update, without waiting: a tensor if a device knows."""
    applied: Any = False
    for executor in executors:
        on_device = executor.buffers.values[executor.program.outputs.summary.range]
        summary = on_device.unbind() if executor.asynchronous else executor.outcome()
        own = counting.judge(summary, settings.guarded, variant.hold, held_weight).updated
        # The ranks' refusal closes the gates, and shows in nothing else.
        own = own & (summary[-1] > 0)
        if isinstance(applied, torch.Tensor) and isinstance(own, torch.Tensor):
            own = own.to(applied.device)
        applied = own if applied is False else applied | own
    return applied  # type: ignore[no-any-return]


class Outcomes:
    def __init__(self, store: StateStore, progress: Progress, observers: list[Observer]) -> None:
        self.pending: StepCall | None = None
        # The CUDA graphs that have captured a step, and those that have been switched off since.
        self.replays: Replays | None = None
        self._retired: list[Replays] = []
        # An error of an earlier step, which waits for the end of the step that found it.
        self.late: NonFiniteError | RecipeError | None = None
        self.warned: set[str] = set()
        self._store, self._settings = store, store.table.settings
        self._guarded = self._settings.guarded
        # Of the last call that was skipped.
        self._culprit: Culprit | None = None
        self._progress, self._observers = progress, observers
        # The fields of the report. Most steps' reports are never read, so none is made in advance.
        self._fields: tuple[Any, ...] = ()
        self.unannounced: Sequence[Executor] = ()
        self.reset_report()

    @property
    def report(self) -> Report:
        estimated = next(iter(rates.estimates(self._store).values()), None)
        return Report(*self._fields, estimated_lr=estimated)  # type: ignore[misc]

    @report.setter
    def report(self, report: Report) -> None:
        self._fields = tuple(v for key, v in vars(report).items() if key != "estimated_lr")

    def reset_report(self, **facts: Any) -> None:
        progress = self._progress
        counts = {"updates": progress.updates, "skips": progress.skips}
        self.report = Report(loss_scale=progress.loss_scale, **counts, **facts)  # type: ignore[arg-type]

    def add(self, call: StepCall) -> bool:
        """Counts the call, unless that would wait for a device. True if it was skipped."""
        for executor in call.executors:
            if executor.asynchronous and self.replays is None:
                self.pending = call
                return False
        return self._count(call)

    def applied(self, call: StepCall, held_weight: float) -> bool | torch.Tensor:
        """Whether the call that was just added made an update. `held_weight` is from before it."""
        if self.pending is None:
            # Another stage of a pipeline may be the only one to have made the update.
            return self.report.updated
        return was_applied(call.variant, call.executors, self._settings, held_weight)

    def settle(self) -> None:
        if self.pending is not None:
            call, self.pending = self.pending, None
            self._count(call)
            self.announce()
        if self.replays is not None and (news := self.replays.pull()) is not None:
            self.report = news.last
            if news.culprit is not None:
                self._tell_of_skip(news.culprit, "That replay changed nothing")
            if news.ignored:
                raise RecipeError(
                    f"{news.ignored} was changed after a CUDA graph captured the step, and the "
                    "replays have ignored that. Capture the step again. A rate may also be a "
                    "schedule, or a tensor on the device that is changed in place"
                )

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
                "the weights, the state, the groups or their schedules were replaced after a CUDA "
                "graph captured the step, so its replays change nothing from now on. Capture the "
                "step again",
                RuntimeWarning,
                stacklevel=2,
            )

    def _count(self, call: StepCall) -> bool:
        """It neither warns nor raises, so that it cannot stop halfway."""
        scale, executors, holds = call.scale, call.executors, call.variant.hold
        progress, settings = self._progress, self._settings
        squares, culprit, verdict = 0.0, None, None
        for executor in executors:
            squared_norm, weight, call_weight, *_ = summary = executor.outcome()
            if executor.refusal is not None or weight < WRONG_TOTAL / 1e100:
                self.late = executor.refusal or RecipeError(_WRONG_TOTAL)
                self.late.add_note("That step changed nothing")
                self.reset_report()
                return False
            squares += squared_norm
            own = counting.judge(summary, self._guarded, holds, progress.held_weight)
            verdict = own if verdict is None else counting.joined(verdict, own)
        assert verdict is not None
        if verdict.skipped:
            self._culprit = self._blame(call, verdict.fired)
            culprit = self._culprit.name
        updated = verdict.updated

        if settings.nonfinite == "raise" and not verdict.fired:
            verdict = verdict._replace(skipped=False)
        progress.updates, progress.skips, progress.skips_in_a_row = counting.counted(
            verdict, progress.updates, progress.skips, progress.skips_in_a_row
        )
        if (culprit is None or verdict.wrote) and (holds or progress.held_calls):
            progress.held_calls = (progress.held_calls + 1) * holds
            progress.held_weight = (progress.held_weight + call_weight) * holds
        if (dynamic := settings.dynamic) is not None:
            # Another leaf's gradient may be infinite at any scale, with nobody to skip for it.
            overflowed = verdict.skipped and not verdict.fired
            if overflowed or (scale.overflowed and progress.loss_scale > 1):
                progress.shrink_scale(dynamic)
            elif verdict.clean:
                progress.grow_scale(dynamic)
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
            self._culprit.skip if self._culprit and culprit else None,
        )
        if culprit is not None or self._observers:
            self.unannounced = executors
        return culprit is not None

    def _blame(self, call: StepCall, fired: float) -> Culprit:
        squares = squares_of(call.executors, len(self._store.table.params))
        if fired:
            return Culprit.of_skip(self._store, squares, fired)
        if call.status is not None and call.status.culprit is not None:
            # Another stage of a pipeline may be the one to have that parameter.
            return Culprit(*call.status.culprit)
        return Culprit.of(self._store, squares)

    def announce(self) -> None:
        """Tells the graphs, the observers and the user of the call that was just counted."""
        if self.replays is not None:
            self.tell_graphs()
        if self.unannounced:
            executors, self.unannounced, report = self.unannounced, (), self.report
            for observer in self._observers:
                observer.counted(report, executors)
            if report.skipped and self._culprit is not None:
                partly = "It was left out, and others were updated"
                self._tell_of_skip(self._culprit, partly if report.updated else "Nothing changed")
        if self.late is not None:
            error, self.late = self.late, None
            raise error

    def _tell_of_skip(self, culprit: Culprit, kept: str) -> None:
        settings, progress = self._settings, self._progress
        if settings.nonfinite == "raise" and culprit.skip is None:
            raise NonFiniteError(f"{culprit.problem(self._store)}. {kept}")
        if progress.skips_in_a_row > settings.max_skips:
            raise NonFiniteError(
                f"{progress.skips_in_a_row} steps in a row were skipped, more than max_skips="
                f"{settings.max_skips}. In the last, {culprit.problem(self._store)}"
            )
        if settings.dynamic is None and culprit.skip is None and "skip" not in self.warned:
            problem = culprit.problem(self._store)
            self.warn_once(
                "skip", f"step skipped: {problem}. {kept}. See opt.report for later skips"
            )

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)
