"""The step: from the gradients in `.grad` to the report."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from gradweld.compiler.trace.frame import Variant
from gradweld.engine.gradients import collect
from gradweld.engine.gradients.window import STEP, UNSCALED, Event, Window
from gradweld.engine.observer import BegunStep, Observer, StepCall
from gradweld.engine.outcome import Outcomes, was_applied
from gradweld.engine.peers import Peers
from gradweld.engine.updating import take_over
from gradweld.errors import RecipeError
from gradweld.interop.signals import uninterrupted
from gradweld.interop.tensors import sharing
from gradweld.params import edits, relist, state
from gradweld.params.table import ParamTable
from gradweld.recipe.resolve import uncovered
from gradweld.runtime.execute import prepare
from gradweld.runtime.program.commands import ALREADY_UPDATED
from gradweld.runtime.scaling import GradientScale

_USUAL = Variant()
Kind = TypeVar("Kind", bound=Observer)


class Engine:
    """All that changes in an optimizer. Trainers wrap and copy the outer object, but share this."""

    def __init__(self, table: ParamTable) -> None:
        self.table = table
        self.window = Window(table)
        self.peers = Peers(table)
        self.observers: list[Observer] = []
        self.outcomes = Outcomes(table.settings, table.progress, self.observers)
        self.begun: BegunStep | None = None
        # Inside `averaged()`, and the name of the average that the model then holds.
        self.swapped = False
        self.shown: str | None = None

    def step(self, fresh: bool = True) -> None:
        """Without `fresh`, it leaves `.grad` alone and applies only what was accumulated."""
        call = None
        sharing.hold()
        try:
            self.settle(fresh)
            self.refresh(advance=True)
            call = self.check(fresh)
            self.bind(call)
            self.measure(call)
            with uninterrupted():
                self.write(call)
                self.count(call)
            self.deliver(call)
        except BaseException as error:
            self.peers.withdraw(error, call.status if call else None)
            raise
        finally:
            sharing.release()
            release(call)
        self.outcomes.announce()

    # The parts of a step. A captured step and an update in the backward pass use some of them.

    def settle(self, fresh: bool) -> None:
        """Meets the other ranks. The last step's outcome is taken in by `refresh`."""
        if not self.table.topology.alone:
            self.peers.begin_step(fresh)
        if self.swapped:
            self.refuse_if_swapped("step()")

    def refresh(self, advance: bool) -> None:
        """Takes in the last step's outcome, and outside edits. See `ParamTable.refresh`."""
        table, outcomes = self.table, self.outcomes
        if outcomes.pending is not None or outcomes.replays is not None:
            (outcomes.settle_before_step if advance else outcomes.settle)()
        if not table.lists_its_groups():
            self.follow_groups()
        if advance:
            table.refresh(advance)
        else:
            # Checking new state touches its memory. A step has the other threads waiting already.
            with sharing.held():
                table.refresh(advance)
        for observer in self.observers:
            observer.refreshed(advance)

    def check(self, fresh: bool) -> StepCall:
        """Checks the weights, the state and the window, and gives this rank's gradients."""
        table, window = self.table, self.window
        if table.sharded:
            table.topology.wrappers.reshard()
        # Before `.grad` is read, since this brings torch's records into the cache.
        table.check_tensors(0, len(table.params))
        if fresh:
            call = StepCall(
                self.variant(fresh), self.gradient_scale(STEP), window.gradients_for_step()
            )
        else:
            scale = GradientScale(None, table.progress.loss_scale, 1.0, True, False)
            call = StepCall(self.variant(fresh), scale, [None] * len(table.params))
        for observer in self.observers:
            observer.checked(call)
        if fresh and (table.sharded or table.has_split or table.pipeline.ties):
            call.gradients = self.peers.local_sums(call.gradients, window.phase is UNSCALED)
        if fresh and window.overflows:
            call.gradients = collect.with_overflow(call.gradients, window.overflows)
        return call

    def bind(self, call: StepCall) -> None:
        """Finds the executor for this kind of call, and gives it the step's inputs."""
        table, progress, first = self.table, self.table.progress, call.first
        whole = bool(self.observers) and any(o.needs_whole_gradients for o in self.observers)
        call.gradients = gradients = table.bind(call.gradients, first or 0, whole)
        arrived = table.cache.tensors.gradients.found
        is_complete = arrived == len(gradients)
        if first is None and (not is_complete or table.traces.is_staggered):
            call.variant = self.with_idle(call.variant, arrived)
        executor = table.cache.executors.get((call.variant, first, len(gradients)))
        if executor is None:
            executor = prepare.step(table, call.variant, first, len(gradients))
        call.executors.append(executor)
        call.scale.arrived |= arrived > 0
        executor.start(gradients, progress.updates, progress.held_weight)
        if not is_complete:
            self._mark_absent(call, executor.has_gradient)
        elif first is None:
            table.cache.had_gradient = b""

    def measure(self, call: StepCall) -> None:
        """Runs all that comes before the first write, with the ranks' first message."""
        topology = self.table.topology
        if not topology.alone:
            call.status = self.peers.describe(call, self.window)
        call.executors[0].measure(call.scale, topology.averaged_over, call.status)
        for observer in self.observers:
            observer.measured(call)

    def write(self, call: StepCall) -> None:
        call.executors[0].write(call.status)

    def count(self, call: StepCall) -> None:
        """Counts the update or the skip, and ends the window."""
        outcomes, held_weight = self.outcomes, self.table.progress.held_weight
        if self.begun is not None:
            call.executors += self.begun.executors
            self.begun = None
        skipped = outcomes.add(call)
        if self.observers:
            applied = outcomes.applied(call, held_weight)
            for observer in self.observers:
                observer.written(call, applied)
        # After an error the window stays open, for the caller to mend or to clear.
        if call.variant.fresh and not (skipped and self.table.settings.nonfinite == "raise"):
            self.window.end()

    def deliver(self, call: StepCall) -> None:
        """Hands transforms the whole tensors that they asked for, which on ranks is collective."""
        executor = call.executors[0]
        exports = prepare.gather_exports(executor) if executor.buffers.exports else None
        if call.status is not None:
            call.status.sends_more = False
        if exports:
            prepare.deliver(self.table, executor, exports)

    # What they need.

    def gradient_scale(self, event: Event) -> GradientScale:
        """Checks that the gradients may be used, and says what units they are in."""
        table = self.table
        for parameter in table.idle:
            if parameter.tensor.grad is not None:
                raise uncovered(parameter)
        if not table.settings.average:
            self.peers.require("average=False")
        if self.window.is_partial:
            self.complete_window()
        scale = self.window.for_step(event, table.progress.loss_scale)
        if scale.weight is not None:
            self.peers.require("a weight")
        return scale if self.begun is None else self.begun.scale

    def complete_window(self) -> None:
        """Makes `.grad` true if the window's last pass was announced as not the last."""
        peers = self.peers
        self.window.complete(lambda own: peers.mean(b"so far", own) if peers.is_wrapped else own)

    def variant(self, fresh: bool) -> Variant:
        recipe, progress = self.table.recipe, self.table.progress
        if recipe.holder is None and not recipe.periodic:
            return _USUAL
        hold = fresh and progress.held_calls + 1 < recipe.calls_per_update
        return Variant(fresh, hold, recipe.due(progress.updates))

    def with_idle(self, variant: Variant, arrived: int) -> Variant:
        """Usual steps have a gradient for every parameter, and so do without the idle programs."""
        table, begun = self.table, self.begun
        absent = table.cache.tensors.ready - arrived - (len(begun.done) if begun else 0)
        may_sit_out = table.traces.is_staggered or (absent > 0 and not variant.hold)
        if not (table.recipe.averages and may_sit_out):
            return variant
        applied = begun is not None and bool(
            was_applied(variant, begun.executors, table.settings, table.progress.held_weight)
        )
        return variant._replace(idle=True, applied=applied)

    def _mark_absent(self, call: StepCall, has_gradient: np.ndarray) -> None:
        """Looks at why parameters have no gradient, and marks those to leave alone."""
        table = self.table
        if call.first is not None:
            # In a bucket of the backward pass, a later hook or `step()` handles these.
            has_gradient[has_gradient == 0] = ALREADY_UPDATED
        elif call.variant.fresh:
            pattern = has_gradient.tobytes()
            if pattern != table.cache.had_gradient and table.model is not None:
                absent = np.flatnonzero(has_gradient == 0).tolist()
                edits.refuse_replaced(table.model, [table.params[number] for number in absent])
                table.cache.had_gradient = pattern
            if self.begun is not None:
                done = list(self.begun.done)
                has_gradient[done] = np.where(has_gradient[done], 1, ALREADY_UPDATED)

    # Between steps.

    def flush(self) -> None:
        try:
            self.refuse_if_swapped("flush()")
            self.outcomes.settle()
            if self.window.is_open or self.begun:
                raise RecipeError(
                    "flush() would leave out the gradients in .grad. Call step() first"
                )
        except BaseException as error:
            if self.table.progress.held_calls:
                self.peers.withdraw(error)
            raise
        if self.table.progress.held_calls:
            self.step(fresh=False)
        else:
            self.outcomes.reset_report()

    def loss_scale(self) -> float:
        """That of the next window."""
        if self.table.settings.dynamic is not None:
            self.outcomes.settle_before_step()
        return self.table.progress.loss_scale

    def observer(self, kind: type[Kind]) -> Kind | None:
        return next((each for each in self.observers if isinstance(each, kind)), None)

    def follow_groups(self) -> None:
        """Takes on the tensors that are in `param_groups` now."""
        if not self.table.lists_its_groups():
            with self.relisting():
                relist.follow(self.table)

    @contextmanager
    def relisting(self) -> Iterator[None]:
        """Surrounds a change in which parameters are trained, or in their order."""
        self.outcomes.settle()
        self._refuse_if_begun()
        before = list(self.table.tensors)
        yield
        self.window.follow_table(before)
        take_over(set(self.table.tensors).difference(before))
        self.peers.follow_table()
        for observer in self.observers:
            observer.relisted()
        self.outcomes.tell_graphs()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Surrounds a load, after which no step is under way."""
        self.refresh(advance=False)
        with uninterrupted():
            yield
            self.begun = None
            self.outcomes.reset_report()
            for observer in self.observers:
                observer.restarted()
        self.outcomes.tell_graphs()

    def share_memory(self) -> None:
        self.refresh(advance=False)
        self.table.require([param for param in self.table.params if param.tensor.requires_grad])
        # Other processes will hold the tensors, so a load must not overwrite them.
        self.table.state_is_shared = True
        state.share_memory(self.table.params)

    def refuse_saving(self, action: str) -> None:
        self.refuse_if_swapped(action)
        self._refuse_if_begun()

    def refuse_if_swapped(self, action: str) -> None:
        if self.swapped:
            raise RecipeError(
                f"{action} cannot run inside averaged(), where the model holds the averaged "
                "weights. Leave the `with` block first"
            )

    def _refuse_if_begun(self) -> None:
        if self.begun is not None:
            raise RecipeError(
                "with update_in_backward=True the backward pass has updated the weights, but the "
                "update is not counted yet. Call step() first"
            )


def release(call: StepCall | None) -> None:
    """Lets go of the gradients and the temporaries."""
    if call is not None:
        call.gradients = []
        for executor in call.executors:
            executor.buffers.tensors = []
