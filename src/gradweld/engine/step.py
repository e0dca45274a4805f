"""The step: from the gradients in `.grad` to the report.

`step()`, `flush()` and an update during the backward pass all go through `Engine.run`, which checks
that the tensors are still the same, writes the step's numbers, and runs a prepared program.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import numpy as np

from gradweld.compiler.trace.frame import Variant
from gradweld.engine import replays
from gradweld.engine.averages.followers import Followers
from gradweld.engine.gradients import collect, others
from gradweld.engine.gradients.borrowed import Borrowed
from gradweld.engine.gradients.window import Window
from gradweld.engine.in_backward import Hooks
from gradweld.engine.monitor.monitor import Monitor
from gradweld.engine.outcome import Outcomes, Pending, was_applied
from gradweld.engine.peers import Peers
from gradweld.engine.report import Report
from gradweld.errors import RecipeError
from gradweld.interop import cuda
from gradweld.interop.signals import uninterrupted
from gradweld.interop.tensors import sharing
from gradweld.params import edits, relist, state
from gradweld.params.memory import Gradients
from gradweld.params.table import ParamTable
from gradweld.recipe.resolve import uncovered
from gradweld.runtime.consensus import Fault, RankStatus
from gradweld.runtime.execute import prepare
from gradweld.runtime.execute.captured import refusal
from gradweld.runtime.execute.executor import Executor
from gradweld.runtime.program.commands import ALREADY_UPDATED, STAGE_SUMS
from gradweld.runtime.program.status import checksum_weights
from gradweld.runtime.scaling import GradientScale

_USUAL = Variant()


class Engine:
    """All that changes in an optimizer. Trainers wrap and copy the outer object, but share this."""

    def __init__(self, table: ParamTable) -> None:
        self.table = table
        self.window = Window(table)
        self.peers = Peers(table)
        self.borrowed = others.add(Borrowed(table.all_tensors, table.settings.average))
        self.freezer: others.Freezer | None = None
        self.outcomes = Outcomes(table.settings, table.progress, Monitor.of(table))
        self.hooks: Hooks | None = None
        self.followers = Followers.of(table)
        # Inside `averaged()`, and the name of the average that the model then holds.
        self.swapped = False
        self.shown: str | None = None
        # Shown each step's local gradients, the factor that makes them true, their weight over all
        # replicas, and whether that was declared.
        self.observer: Callable[[Gradients, float, float, bool], None] | None = None
        # The weight and the loss scale of the `backward` call that is running.
        self.running: tuple[Any, float | None] = None, None
        # An outside GradScaler is about to call `step`, or to skip it.
        self.scaler_waiting = False

    def flush(self) -> None:
        try:
            self.refuse_if_swapped("flush()")
            self.outcomes.settle()
            if self.window.is_open or (self.hooks and self.hooks.partial):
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

    def step(self, fresh: bool = True) -> None:
        """Without `fresh`, it leaves `.grad` alone and applies only what was accumulated."""
        if cuda.is_capturing():
            self._capture()
            return
        table, status = self.table, None
        # `sharing.held()`, without its calls. A small step takes only a few microseconds.
        sharing.holders.append(thread := get_ident())
        try:
            try:
                if sharing.movers:
                    sharing.wait_for_movers()
                if fresh and not table.topology.alone:
                    self.peers.begin_step()
                if self.swapped:
                    self.refuse_if_swapped("step()")
                self.refresh(advance=True)
                if self.followers is not None:
                    self.followers.warn_of_statistics()
                if not table.sharded:
                    # Before `.grad` is read, since this brings torch's records into the cache.
                    table.check_tensors(0, len(table.params))
                gradients = self.window.gradients() if fresh else [None] * len(table.params)
                scale = self.scale_of(gradients) if fresh else self._scale(None, None)
                if self.outcomes.monitor is not None:
                    self.outcomes.monitor.loss.close(self.window)
            finally:
                # This takes collectives, which the other ranks are in even if this one has failed.
                if fresh and (table.sharded or table.has_split or table.pipeline.ties):
                    gradients = collect.local_sums(
                        table, self.window.gradients(), self.window.is_true
                    )
            if table.sharded:
                table.topology.wrappers.reshard()
                table.check_tensors(0, len(table.params))
            if not table.topology.alone:
                status = self.peers.new_status()
            self.run(self._variant(fresh), gradients, scale, self._conclude, status=status)
        except BaseException as error:
            self.peers.withdraw(error, status)
            raise
        finally:
            sharing.holders.remove(thread)
        outcomes = self.outcomes
        if outcomes.replays is not None:
            outcomes.tell_graphs()
        if outcomes.unannounced or outcomes.late:
            outcomes.announce()

    def _capture(self) -> None:
        """Records the step into the CUDA graph that is being captured. It updates nothing yet."""
        table, outcomes = self.table, self.outcomes
        with cuda.outside_capture():
            self.refuse_if_swapped("step()")
            self.refuse_capturing_hooks()
            if self.followers is not None:
                self.refresh(advance=False)
                self.followers.start()
            self.refresh(advance=False)
            gradients = self.window.gradients()
            replays.refuse_unfit(table, gradients, outcomes.monitor is not None)
        scale = self.scale_of(gradients)
        with cuda.outside_capture():
            table.check_tensors(0, len(table.params))
            gradients = table.bind(gradients)
            arrived = table.cache.tensors.gradients.found
            scale.arrived = arrived > 0
            if not scale.arrived:
                raise refusal("a step without gradients", "Capture the backward pass before it")
            outcomes.tell_graphs()
            program = replays.program_for(table, self._with_idle(_USUAL, arrived))
            graphs = outcomes.replays or replays.Replays(table, program)
            executor = graphs.prepare(program, gradients)
        replays.record(executor, scale)
        if self.followers is not None:
            self.followers.follow(executor, was_applied(_USUAL, [executor]))
            graphs.kept += self.followers.tensors()
        outcomes.replays = graphs
        self._end_window(scale)

    def refuse_capturing_hooks(self) -> None:
        if self.hooks is not None:
            raise refusal("update_in_backward=True", "Turn that off")

    def run(
        self,
        variant: Variant,
        gradients: Gradients,
        scale: GradientScale,
        conclude: Callable[[Pending], None],
        first: int | None = None,
        status: RankStatus | None = None,
    ) -> None:
        """Updates all parameters, or one for each gradient from number `first` on.

        Their tensors must just have been checked. `conclude` is called right after the write,
        before any signal handler can run.
        """
        table, progress, topology = self.table, self.table.progress, self.table.topology
        gradients = table.bind(gradients, first or 0, whole=self.observer is not None)
        arrived = table.cache.tensors.gradients.found
        if first is None and (arrived < len(gradients) or table.traces.is_staggered):
            variant = self._with_idle(variant, arrived)
        executor = table.cache.executors.get((variant, first, len(gradients)))
        if executor is None:
            executor = prepare.step(table, variant, first, len(gradients))
        scale.arrived = scale.arrived or arrived > 0
        try:
            executor.start(gradients, progress.updates, progress.held_weight)
            if arrived < len(gradients) and first is not None:
                # Their gradients may still come. If not, `step()` sees to them.
                executor.has_gradient[executor.has_gradient == 0] = ALREADY_UPDATED
            elif arrived < len(gradients) and variant.fresh:
                self._check_absent(executor.has_gradient)
            if status is not None:
                self._describe_step(status, variant, gradients, scale, executor)
            executor.measure(scale, topology.averaged_over, status)
            if first is None and (self.observer or self.outcomes.monitor):
                self._observe(variant, gradients, scale, executor)
            with uninterrupted():
                executor.write(status)
                conclude(Pending(variant, scale, [executor], status.culprit if status else None))
                exports = prepare.gather_exports(executor) if executor.buffers.exports else None
                if status is not None:
                    status.sends_more = False
        finally:
            # Lets go of the gradients and the temporaries.
            executor.buffers.tensors = []
        if first is None and arrived == len(gradients):
            table.cache.had_gradient = b""
        if exports:
            prepare.deliver(table, executor, exports)

    def true_scale(self, find: Callable[[], GradientScale]) -> tuple[GradientScale, Any]:
        """What `find` gives, with the weight over all ranks, and this rank's own weight.

        If it raises on one rank, all raise.
        """
        status = None
        try:
            scale = find()
            own_weight = scale.weight
            if not self.table.topology.alone:
                status = self.peers.new_status()
                status.must_match(b"unscale", b"unscale")
                status.scale = scale
                status.tell_group(np.zeros(len(self.table.params)))
                status.tell_stages(np.zeros(STAGE_SUMS))
        except BaseException as error:
            self.peers.withdraw(error, status)
            raise
        return scale, own_weight

    def share_memory(self) -> None:
        self.refresh(advance=False)
        self.table.require([param for param in self.table.params if param.tensor.requires_grad])
        # Other processes will hold the tensors, so a load must not overwrite them.
        self.table.state_is_shared = True
        state.share_memory(self.table.params)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Surrounds a load, after which no step is under way."""
        self.refresh(advance=False)
        with uninterrupted():
            yield
            if self.hooks is not None:
                self.hooks.partial = None
            self.outcomes.reset_report()
            if self.followers is not None:
                self.followers.start()
        self.outcomes.tell_graphs()

    def refresh(self, advance: bool) -> None:
        """Takes in the last step's outcome, and outside edits. See `ParamTable.refresh`."""
        outcomes = self.outcomes
        if outcomes.pending is not None or outcomes.replays is not None:
            (outcomes.settle_before_step if advance else outcomes.settle)()
        self.follow_groups()
        if advance:
            self.table.refresh(advance)
        else:
            # Checking new state touches its memory. A step has the other threads waiting already.
            with sharing.held():
                self.table.refresh(advance)
        if self.followers is not None:
            self.followers.refresh()
        if advance and self.outcomes.monitor is not None:
            self.outcomes.monitor.note_rates()

    def follow_groups(self) -> None:
        """Takes on the tensors that are in `param_groups` now."""
        if not self.table.lists_its_groups():
            with self.relisting():
                relist.follow(self.table)

    @contextmanager
    def relisting(self) -> Iterator[None]:
        """Surrounds a change in which parameters are trained, or in their order."""
        self.outcomes.settle()
        if self.hooks is not None:
            self.hooks.refuse_saving()
        before = list(self.table.tensors)
        yield
        self.window.reorder(before)
        if self.peers.size.agreed is None:
            # This is the constructor, in which the ranks have compared their parameters.
            self.peers.size.agreed = len(self.table.params)
        others.take_over(set(self.table.tensors).difference(before))
        if self.hooks is not None:
            self.hooks.renumber()
        self.attach_hooks()
        self.outcomes.tell_graphs()

    def scale_of(self, gradients: Gradients) -> GradientScale:
        """Checks that these gradients may be used, and says what units they are in."""
        table = self.table
        for parameter in table.idle:
            if parameter.tensor.grad is not None:
                raise uncovered(parameter)
        if self.scaler_waiting and self.window.is_open and not self.window.is_true:
            raise RecipeError(
                "an outside GradScaler has changed the gradients of a weighted window. Drop it, "
                'and give the optimizer loss_scale="dynamic"'
            )
        weight, loss_scale = self.window.check(gradients)
        self.scaler_waiting = False
        scale = self._scale(weight, loss_scale)
        if self.borrowed.source is not None:
            self.peers.find()
        others.borrow(self.borrowed, self.window, scale, table.topology)
        if scale.weight is None and scale.lender is not None and table.topology.pipelined:
            # This optimizer may have no parameter on the stage that knows the weight.
            if self.borrowed.source is not None and self.borrowed.factor() is not None:
                scale.weight = scale.lender.mean_weight
        if scale.weight is not None or not table.settings.average:
            self.peers.find()
            if table.topology.wrappers.sums():
                raise RecipeError(
                    "FSDP2's gradient divide factor is set, but weights and average=False rely on "
                    "its default, the mean over its ranks. Leave the factor alone"
                )
        if self.hooks is not None and self.hooks.partial is not None:
            return self.hooks.partial.scale
        return scale

    def _scale(self, weight: Any, loss_scale: float | None) -> GradientScale:
        table = self.table
        return GradientScale(
            weight,
            loss_scale or table.progress.loss_scale,
            loss_scale is not None or table.settings.loss_scale is None,
            self.window.expects_weight or table.topology.pipelined,
        )

    def _variant(self, fresh: bool) -> Variant:
        recipe, progress = self.table.recipe, self.table.progress
        if recipe.holder is None and not recipe.periodic:
            return _USUAL
        hold = False
        if fresh and recipe.holder is not None:
            hold = progress.held_calls + 1 < recipe.transforms[recipe.holder].arguments["k"]
        periodic = recipe.periodic.items()
        due = (i for i, t in periodic if t.definition.due(t.arguments, progress.updates))
        return Variant(fresh, hold, frozenset(due))

    def _with_idle(self, variant: Variant, arrived: int) -> Variant:
        """Usual steps have a gradient for every parameter, and so do without the idle programs."""
        table, partial = self.table, self.hooks.partial if self.hooks else None
        absent = table.cache.tensors.ready - arrived - (len(partial.done) if partial else 0)
        may_sit_out = table.traces.is_staggered or (absent > 0 and not variant.hold)
        if not (table.recipe.averages and may_sit_out):
            return variant
        applied = partial is not None and bool(was_applied(variant, partial.executors))
        return variant._replace(idle=True, applied=applied)

    def _check_absent(self, has_gradient: np.ndarray) -> None:
        """Looks at why parameters have no gradient, and marks those that are updated already."""
        table = self.table
        pattern = has_gradient.tobytes()
        if pattern != table.cache.had_gradient and table.model is not None:
            absent = np.flatnonzero(has_gradient == 0).tolist()
            edits.refuse_replaced(table.model, [table.params[number] for number in absent])
            table.cache.had_gradient = pattern
        if self.hooks is not None and self.hooks.partial is not None:
            done = list(self.hooks.partial.done)
            has_gradient[done] = np.where(has_gradient[done], 1, ALREADY_UPDATED)

    def _describe_step(
        self,
        status: RankStatus,
        variant: Variant,
        gradients: Gradients,
        scale: GradientScale,
        executor: Executor,
    ) -> None:
        """Gives the other ranks what they need to tell whether they are making the same step."""
        table, progress, program = self.table, self.table.progress, executor.program
        position = np.array([progress.updates, progress.held_calls, progress.loss_scale]).tobytes()
        numbers = np.array([progress.held_weight, variant.hold, scale.loss_scale, scale.is_true])
        own = numbers, table.arguments, executor.has_gradient
        status.must_match(b"".join([position, *map(bytes, own), program.messages]), position)
        status.scale, status.sends_more = scale, executor.sends_more
        if table.has_split:
            # The sums of squares are those of each rank's own rows, and say nothing of the others.
            split = [param.number for param in table.params if param.is_split]
            status.checksum = lambda _: collect.checksum(self.window.gradients(), split)
        elif program.measures_norm:
            weights = checksum_weights(len(program.replicated))
            status.checksum = lambda squares: float(squares[program.replicated] @ weights)
        else:
            status.checksum = lambda _: collect.checksum(gradients, program.replicated)
        if variant.fresh and table.topology.wrappers.holds_unreduced():
            status.fault = Fault.UNSYNCHRONISED

    def _observe(
        self, variant: Variant, gradients: Gradients, scale: GradientScale, executor: Executor
    ) -> None:
        if self.observer is not None and variant.fresh:
            self.observer(gradients, *executor.factors, scale.weight is not None)
        if (monitor := self.outcomes.monitor) is not None and monitor.wants_histograms(variant):
            monitor.note_histograms(gradients, executor.factors[0])

    def _conclude(self, call: Pending) -> None:
        if self.hooks is not None and self.hooks.partial is not None:
            call.executors.extend(self.hooks.partial.executors)
            self.hooks.partial = None
        outcomes = self.outcomes
        skipped = outcomes.add(call)
        if self.followers is not None:
            # Another stage of a pipeline may be the only one to have made the update.
            applied = outcomes.report.updated if outcomes.pending is None else None
            self.followers.follow(
                call.executors[0],
                was_applied(call.variant, call.executors) if applied is None else applied,
            )
        # After an error the window stays open, for the caller to mend or to clear.
        if call.variant.fresh and not (skipped and self.table.settings.nonfinite == "raise"):
            self._end_window(call.scale)

    def _end_window(self, scale: GradientScale) -> None:
        if self.window.passes is not None:
            self.window.passes.exchanged = scale
        self.window.end()
        self.borrowed.end_step()
        if self.hooks is not None:
            self.hooks.resume()

    def loss_scale(self) -> float:
        if self.table.settings.dynamic is not None:
            self.outcomes.settle_before_step()
        return self.table.progress.loss_scale

    @property
    def report(self) -> Report:
        self.outcomes.settle()
        self.notice_outside_skip()
        return self.outcomes.report

    def monitor(self) -> Monitor:
        self.outcomes.settle()
        if self.outcomes.monitor is None:
            raise RecipeError("the recipe has no monitor. Add gw.monitor() before its rule")
        return self.outcomes.monitor

    def expect_outside_scaler(self) -> None:
        self.scaler_waiting = any(gradient is not None for gradient in self.window.gradients())

    def notice_outside_skip(self) -> None:
        """An outside GradScaler skips by not calling `step`. The report must not be the old one."""
        if not self.scaler_waiting:
            return
        # Or the step before would be counted later, and its report would replace this one.
        self.outcomes.settle()
        pairs = zip(self.table.params, self.window.gradients(), strict=True)
        present = [(param, gradient) for param, gradient in pairs if gradient is not None]
        culprit = next((p.name for p, g in present if not g.to_dense().isfinite().all()), None)
        if culprit or not present:
            self.scaler_waiting = False
            self.table.progress.skips += 1
            self.outcomes.reset_report(skipped=True, culprit=culprit)

    def attach_hooks(self) -> None:
        if self.table.frozen and self.freezer is None:
            self.freezer = others.Freezer(self.borrowed)
        if self.table.settings.update_in_backward:
            self.hooks = self.hooks or Hooks(
                self.table, self._begin_in_backward, self._run_some, self.borrowed
            )
            self.hooks.attach()

    def _begin_in_backward(self) -> tuple[Variant, GradientScale]:
        self.refuse_if_swapped("a backward pass that updates")
        if cuda.is_capturing():
            self.refuse_capturing_hooks()
        self.peers.find()
        self.refresh(advance=True)
        return self._variant(fresh=True), self._scale(*self.running)

    def _run_some(self, variant: Variant, gradients: Gradients, *rest: Any, first: int) -> None:
        with sharing.held():
            self.table.check_tensors(first, first + len(gradients))
            self.run(variant, gradients, *rest, first=first)  # type: ignore[misc]

    def refuse_late_weight(self) -> None:
        if self.hooks is not None:
            raise RecipeError(
                "update_in_backward=True needs the weight and the loss scale before the backward "
                "pass. Write opt.backward(loss, weight) in place of scale() and add_weight()"
            )

    def refuse_saving(self, action: str) -> None:
        self.refuse_if_swapped(action)
        if self.hooks is not None:
            self.hooks.refuse_saving()

    def refuse_if_swapped(self, action: str) -> None:
        if self.swapped:
            raise RecipeError(
                f"{action} cannot run inside averaged(), where the model holds the averaged "
                "weights. Leave the `with` block first"
            )
