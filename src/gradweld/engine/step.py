"""The step: from the gradients in `.grad` to the report."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from gradweld.compiler.trace.frame import Variant
from gradweld.engine import preconditions
from gradweld.engine.absences import Absences
from gradweld.engine.gradients import collect
from gradweld.engine.gradients.window import STEP, UNSCALED, Event, Window
from gradweld.engine.observer import BegunStep, Observer, StepCall
from gradweld.engine.outcome import Outcomes
from gradweld.engine.peers import Peers
from gradweld.engine.updating import take_over
from gradweld.engine.waste import Waste
from gradweld.errors import RecipeError
from gradweld.interop.distributed.topology import Topology
from gradweld.interop.signals import uninterrupted
from gradweld.interop.tensors import sharing
from gradweld.params import seeds
from gradweld.params.binding import Binder
from gradweld.params.like_torch.roster import DropInRoster
from gradweld.params.like_torch.state import DropInStore
from gradweld.params.progress import Progress
from gradweld.params.roster import Roster
from gradweld.params.state import StateStore
from gradweld.params.table import ParamTable
from gradweld.params.team import Team
from gradweld.recipe.resolve import uncovered
from gradweld.runtime.execute import prepare
from gradweld.runtime.scaling import GradientScale

_USUAL = Variant()
Kind = TypeVar("Kind", bound=Observer)


class Engine:
    """All that changes in an optimizer. Trainers wrap and copy the outer object, but share this."""

    def __init__(self, table: ParamTable, topology: Topology, like_torch: bool) -> None:
        """`like_torch` is true for a drop-in, whose groups and state mean what torch's do."""
        self.table = table
        self.team = team = Team(topology)
        self.progress = progress = Progress.first(table.settings)
        self.store = store = (DropInStore if like_torch else StateStore)(table, team)
        self.roster = (DropInRoster if like_torch else Roster)(store, progress)
        self.executors = prepare.Executors(store)
        self.binder = Binder(store, self.executors.drop)
        self.absences = Absences(store, progress)
        self.waste = Waste(store, progress)
        self.window = Window(table, team, progress)
        self.peers = Peers(store, progress)
        self.observers: list[Observer] = []
        self.outcomes = Outcomes(store, progress, self.observers)
        self.begun: BegunStep | None = None
        # The backward pass that is running is known to be its window's only one.
        self.is_in_only_pass = False
        self._has_checked_start = False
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
            if not (writes_early := self.table.recipe.has_opaque_state):
                self.measure(call)
            with uninterrupted():
                if writes_early:
                    self.measure(call)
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
        self.waste.countdown -= fresh
        if not self.waste.countdown:
            self.waste.look(call.scale.arrived, self.outcomes)

    # The parts of a step. A captured step and an update in the backward pass use some of them.

    def settle(self, fresh: bool) -> None:
        """Meets the other ranks. The last step's outcome is taken in by `refresh`."""
        if not self.team.topology.alone:
            self.peers.begin_step(fresh)
        elif self.table.settings.shard_state:
            self.peers.find_for_shard_state(fresh)
        if self.swapped:
            self.refuse_if_swapped("step()")

    def refresh(self, advance: bool) -> None:
        """Takes in the last step's outcome, and outside edits. See `ParamTable.read_groups`."""
        table, store, outcomes = self.table, self.store, self.outcomes
        if outcomes.pending is not None or outcomes.replays is not None:
            (outcomes.settle_before_step if advance else outcomes.settle)()
        if not table.lists_its_groups():
            self.follow_groups()
        table.read_groups(self.progress.updates, advance)
        if advance:
            if not self._has_checked_start:
                self.check_start()
            if store.lent:
                store.lent.recall()
            store.refresh()
            if table.seed is None:
                self.choose_seed()
        else:
            # Checking new state touches its memory. A step has the other threads waiting already.
            with sharing.held():
                store.refresh()
        for observer in self.observers:
            observer.refreshed(advance)

    def check(self, fresh: bool) -> StepCall:
        """Checks the weights, the state and the window, and gives this rank's gradients."""
        table, window = self.table, self.window
        if table.sharded:
            self.team.topology.wrappers.reshard()
        # Before `.grad` is read, since this brings torch's records into the cache.
        self.store.check_tensors(0, len(table.params))
        if fresh:
            call = StepCall(
                self.variant(fresh), self.gradient_scale(STEP), window.gradients_for_step()
            )
        else:
            scale = GradientScale(None, self.progress.loss_scale, 1.0, True, False)
            call = StepCall(self.variant(fresh), scale, [None] * len(table.params))
        for observer in self.observers:
            observer.checked(call)
        if fresh and (table.sharded or table.has_split or self.team.pipeline.ties):
            call.gradients = self.peers.local_sums(call.gradients, window.phase is UNSCALED)
        if fresh and window.overflows:
            call.gradients = collect.with_overflow(call.gradients, window.overflows)
        return call

    def bind(self, call: StepCall) -> None:
        """Finds the executor for this kind of call, and gives it the step's inputs."""
        store, progress, first = self.store, self.progress, call.first
        whole = bool(self.observers) and any(o.needs_whole_gradients for o in self.observers)
        call.gradients = gradients = self.binder.bind(call.gradients, first or 0, whole)
        arrived = store.tensors.gradients.found
        is_complete = arrived == len(gradients)
        if first is None and (not is_complete or store.traces.is_staggered):
            call.variant = self.absences.with_idle(call.variant, arrived, self.begun)
        executor = self.executors.kept.get((call.variant, first, len(gradients)))
        if executor is None:
            executor = self.executors.step(call.variant, first, len(gradients))
        call.executors.append(executor)
        call.scale.arrived |= arrived > 0
        executor.start(gradients, progress.updates, progress.held_weight)
        if not is_complete:
            self.absences.mark(call, executor.has_gradient, self.begun)
        elif first is None and self.absences.seen:
            self.absences.forget()

    def measure(self, call: StepCall) -> None:
        """Runs all that comes before the first write, with the ranks' first message."""
        topology = self.team.topology
        if not topology.alone:
            call.status = self.peers.describe(call, self.window)
            call.status.must_wait = any(each.gathers(call) for each in self.observers)
        call.executors[0].measure(call.scale, topology.averaged_over, call.status)
        for observer in self.observers:
            observer.measured(call)

    def write(self, call: StepCall) -> None:
        call.executors[0].write(call.status)

    def count(self, call: StepCall) -> None:
        """Counts the update or the skip, and ends the window."""
        outcomes, held_weight = self.outcomes, self.progress.held_weight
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
        scale = self.window.for_step(event, self.progress.loss_scale)
        if scale.weight is not None:
            self.peers.require("a weight")
        return scale if self.begun is None else self.begun.scale

    def check_start(self) -> None:
        """A run that was loaded or unpickled after its first update has started already."""
        if not (self._has_checked_start or self.progress.updates):
            preconditions.check(self.table)
            self.store.read_weights_again()
        self._has_checked_start = True

    def choose_seed(self) -> None:
        if self.table.seed is None:
            seeds.choose(self.store)
            self.executors.drop()

    def complete_window(self) -> None:
        """Makes `.grad` true if the window's last pass was announced as not the last."""
        peers = self.peers
        self.window.complete(lambda own: peers.mean(b"so far", own) if peers.is_wrapped else own)

    def variant(self, fresh: bool) -> Variant:
        recipe, progress = self.table.recipe, self.progress
        if recipe.holder is None and not recipe.periodic:
            return _USUAL
        hold = fresh and progress.held_calls + 1 < recipe.calls_per_update
        return Variant(fresh, hold, recipe.due(progress.updates))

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
            if self.progress.held_calls:
                self.peers.withdraw(error)
            raise
        if self.progress.held_calls:
            self.step(fresh=False)
        else:
            self.outcomes.reset_report()

    def loss_scale(self) -> float:
        """That of the next window."""
        if self.table.settings.dynamic is not None:
            self.outcomes.settle_before_step()
        return self.progress.loss_scale

    def observer(self, kind: type[Kind]) -> Kind | None:
        return next((each for each in self.observers if isinstance(each, kind)), None)

    def follow_groups(self) -> None:
        """Takes on the tensors that are in `param_groups` now."""
        if not self.table.lists_its_groups():
            with self.relisting():
                self.roster.follow()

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
        self.waste.restart()
        for observer in self.observers:
            observer.relisted()
        self.outcomes.tell_graphs()

    def restart(self) -> None:
        """Forgets the last step, since the state is new."""
        self.begun = None
        self.peers.sequences.distrust()
        self.outcomes.reset_report()
        self.waste.restart()
        for observer in self.observers:
            observer.restarted()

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
        if call.status is not None:
            call.status.sample = None
        for executor in call.executors:
            executor.buffers.release()
