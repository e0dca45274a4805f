"""One step, from the gradients in `.grad` to the report."""

from __future__ import annotations

import math
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gradweld.errors import NonFiniteError, RecipeError
from gradweld.ir.program import HELD_WEIGHT, SCALE
from gradweld.launch.item import Inputs
from gradweld.launch.run import Run
from gradweld.launch.tally import Fault, Tally
from gradweld.ranks import shards
from gradweld.step import binding, checkpoint
from gradweld.step import gradients as sources
from gradweld.step.binding import Cast
from gradweld.step.interrupts import uninterrupted
from gradweld.step.marks import Gradients
from gradweld.step.progress import Report
from gradweld.step.roster import Roster
from gradweld.step.window import Claim, Window
from gradweld.trace.frame import Phase


class Engine:
    """All that changes in an optimizer. Trainers wrap and copy the outer object, but share this."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.window = Window(roster.slots, roster.tensors)
        self.report = Report(loss_scale=roster.progress.loss_scale)
        # Inside `averaged()`.
        self.swapped = False
        # Shown each step's local gradients, with the factor that makes them the true ones.
        self.observer: Callable[[Gradients, float, Tally], None] | None = None
        self._sparse_gradients = False
        self._scaler_waiting = self._last_was_local = False
        self._warned: set[str] = set()

    def refuse_if_swapped(self, action: str) -> None:
        if self.swapped:
            raise RecipeError(
                f"{action} cannot run inside averaged(), where the model holds the averaged "
                "weights. Leave the `with` block first"
            )

    def load(self, saved: Any, strict: bool, hyperparameters: bool) -> checkpoint.Loaded:
        self.inputs(advance=False)
        loaded = checkpoint.load(self.roster, saved, strict, hyperparameters)
        self.report = self._report()
        return loaded

    def expect_outside_scaler(self) -> None:
        self._scaler_waiting = any(gradient is not None for gradient in self.window.gradients())

    def notice_outside_skip(self) -> None:
        """An outside GradScaler skips by not calling `step`. The report must not be the old one."""
        if not self._scaler_waiting:
            return
        pairs = zip(self.roster.slots, self.window.gradients(), strict=True)
        present = [(slot, gradient) for slot, gradient in pairs if gradient is not None]
        culprit = next((s.name for s, g in present if not g.to_dense().isfinite().all()), None)
        if culprit or not present:
            self._scaler_waiting = False
            self.roster.progress.skips += 1
            self.report = self._report(skipped=True, culprit=culprit)

    def zero_grad(self, set_to_none: bool) -> None:
        self.notice_outside_skip()
        self._scaler_waiting = False
        roster = self.roster
        tensors = [tensor for group in roster.param_groups for tensor in group["params"]]
        for tensor in tensors + [parameter.tensor for parameter in roster.frozen + roster.idle]:
            if set_to_none:
                tensor.grad = None
            elif tensor.grad is not None:
                # A gradient that is part of a graph, as after create_graph=True, must leave it.
                (tensor.grad.detach_() if tensor.grad.requires_grad else tensor.grad).zero_()
        roster.peers.wrappers.discard_unreduced()
        self.window.discard(zeroed=not set_to_none)

    def declare(self, weight: Any) -> None:
        """Adds the weight of the backward pass that has just run."""
        peers = self.roster.peers
        self.window.declare(weight, any(ddp.gradient_as_bucket_view for ddp in peers.wrappers.ddp))
        # A pipeline's schedule runs every forward pass unsynchronised, and reduces by itself.
        self._last_was_local = peers.wrappers.forward_was_local() and not peers.pipelined

    def step(self) -> None:
        self.refuse_if_swapped("step()")
        inputs = self.inputs(advance=True)
        gradients, error = self.window.gradients(), None
        try:
            claim = self._claim(gradients)
        except RecipeError as refusal:
            if self.roster.peers.alone:
                raise
            # The other ranks are about to wait for this one, which must go and tell them.
            claim, error = Claim(None, None), refusal
        self._apply(self._phase(fresh=True), gradients, claim, inputs, error)

    def flush(self) -> None:
        self.refuse_if_swapped("flush()")
        if self.window.is_open:
            raise RecipeError("flush() would leave out the gradients in .grad. Call step() first")
        if not self.roster.progress.held_calls:
            self.report = self._report()
            return
        inputs, nothing = self.inputs(advance=True), [None] * len(self.roster.slots)
        self._apply(self._phase(fresh=False), nothing, Claim(None, None), inputs, None)

    def inputs(self, advance: bool) -> Inputs:
        roster = self.roster
        shared, by_group = roster.numbers(advance)
        shared = {key: np.float64(number) for key, number in shared.items()}
        return Inputs(shared, by_group, roster.store.counters, roster.progress.updates)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _claim(self, gradients: Gradients) -> Claim:
        self.roster.check_untrained()
        claim = self.window.claim(gradients)
        waiting, self._scaler_waiting = self._scaler_waiting, False
        if waiting and claim.weight is not None:
            self._scaler_waiting = True
            raise RecipeError(
                "an outside GradScaler has changed the gradients of a weighted window. Drop it, "
                'and give the optimizer loss_scale="dynamic"'
            )
        if self.roster.peers.wrappers.sums() and (claim.weight or not self.roster.settings.average):
            raise RecipeError(
                "FSDP2's gradient divide factor is set, but weights and average=False rely on its "
                "default, the mean over its ranks. Leave the factor alone"
            )
        return claim

    def _phase(self, fresh: bool) -> Phase:
        recipe, progress = self.roster.recipe, self.roster.progress
        hold = False
        if fresh and recipe.holder is not None:
            hold = progress.held_calls + 1 < recipe.transforms[recipe.holder].arguments["k"]
        due = frozenset(
            position
            for position, transform in recipe.transforms.items()
            if transform.definition.due(transform.arguments, progress.updates)
        )
        return Phase(fresh, hold, due)

    def _apply(
        self,
        phase: Phase,
        gradients: Gradients,
        claim: Claim,
        inputs: Inputs,
        error: RecipeError | None,
    ) -> None:
        roster = self.roster
        settings, progress = roster.settings, roster.progress
        inputs.shared[HELD_WEIGHT.attr] = np.float64(progress.held_weight)
        if roster.sharded:
            roster.peers.wrappers.reshard()
            gradients = sources.localised(roster.slots, gradients)
        if roster.pipeline.ties and phase.fresh:
            gradients, untied = sources.tied(roster, gradients)
            error = error or untied

        with np.errstate(all="ignore"):
            run, cast = self._bound_run(phase, gradients)
            try:
                tally = self._tally(phase, claim, cast, error)
                if not roster.peers.alone:
                    self._prepare_to_compare(tally, phase, cast, gradients, inputs)
                finite = run.measure(inputs, tally, settings.guarded and phase.fresh)
                if self.observer is not None and phase.fresh:
                    self.observer(gradients, float(inputs.shared[SCALE.attr]), tally)
                squares = run.squared_norm if tally.arrived else None
                facts = {
                    "grad_norm": None if squares is None else math.sqrt(squares),
                    "weight": tally.weight,
                    "loss_scale": tally.loss_scale,
                }
                if not finite:
                    return self._skip(self._culprit(run, tally), facts)
                with uninterrupted():
                    run.write()
                    self.report = self._report(updated=self._count(phase, tally), **facts)
                    if phase.fresh:
                        self.window.end()
            finally:
                run.memory.release()
        if run.exports:
            self._deliver(run)

    def _tally(self, phase: Phase, claim: Claim, cast: Cast, error: RecipeError | None) -> Tally:
        roster = self.roster
        return Tally(
            roster.peers,
            roster.settings.average,
            claim.scale or roster.progress.loss_scale,
            claim.weight,
            cast.arrived,
            cast.direct,
            cast.holding,
            scaled=claim.scale is not None or roster.settings.loss_scale is None,
            needs_weight=self.window.expects_weight or roster.peers.pipelined,
            error=error,
        )

    def _prepare_to_compare(
        self, tally: Tally, phase: Phase, cast: Cast, gradients: Gradients, inputs: Inputs
    ) -> None:
        roster = self.roster
        numbers = [n for each in (inputs.shared, *inputs.by_group) for n in each.values()]
        summary = np.array([*numbers, inputs.update, phase.hold, tally.loss_scale]).tobytes()
        tally.fingerprint = zlib.crc32(summary + cast.absent)
        tally.checksum = lambda: sources.checksum(roster.slots, gradients)
        local = tally.weight is not None and self._last_was_local
        if phase.fresh and (local or roster.peers.wrappers.holds_unreduced()):
            tally.fault = Fault.UNSYNCHRONISED

    def _culprit(self, run: Run, tally: Tally) -> str | None:
        if self.roster.peers.stages.size > 1 and tally.culprit is not None:
            return self.roster.pipeline.names[tally.culprit[0]][tally.culprit[1]]
        culprit = run.culprit()
        return culprit and culprit.name  # type: ignore[return-value]

    def _count(self, phase: Phase, tally: Tally) -> bool:
        """Counts a call that was written. True if it was an update."""
        progress, weight = self.roster.progress, tally.call_weight
        released = tally.holding and not phase.hold and weight + progress.held_weight > 0
        updated = bool(released or (tally.direct and weight > 0))
        progress.updates += updated
        if weight:
            progress.pass_guard(self.roster.settings.dynamic)
        if phase.hold:
            progress.held_calls += 1
            progress.held_weight += weight
        else:
            progress.held_calls, progress.held_weight = 0, 0.0
        return updated

    def _skip(self, culprit: str | None, facts: dict[str, Any]) -> None:
        settings, progress = self.roster.settings, self.roster.progress
        problem = f"the gradient of {culprit} is not finite"
        if settings.nonfinite == "raise":
            self.report = self._report(skipped=True, culprit=culprit, **facts)
            raise NonFiniteError(f"{problem}. Nothing was changed")
        with uninterrupted():
            progress.skip(settings.dynamic)
            self.report = self._report(skipped=True, culprit=culprit, **facts)
            self.window.end()
        if progress.skips_in_a_row > settings.max_skips:
            raise NonFiniteError(
                f"{progress.skips_in_a_row} steps in a row were skipped, more than max_skips="
                f"{settings.max_skips}. In the last, {problem}"
            )
        if settings.dynamic is None:
            self.warn_once("skip", f"step skipped: {problem}. opt.report counts later skips")

    def _report(self, **facts: Any) -> Report:
        progress = self.roster.progress
        facts.setdefault("loss_scale", progress.loss_scale)
        return Report(updates=progress.updates, skips=progress.skips, **facts)

    def _deliver(self, run: Run) -> None:
        parcels: dict[tuple[int, int], dict[str, torch.Tensor]] = {}
        exports, run.exports = run.exports, []
        for item, (position, name), part in sorted(exports, key=lambda e: (e[0].number, e[1])):
            whole = shards.whole(shards.like(item.tensor, part.contiguous()))
            parcels.setdefault((item.number, position), {})[name] = whole
        for (number, position), outputs in parcels.items():
            transform = self.roster.recipe.transforms[position]
            transform.definition.deliver(
                transform.arguments, self.roster.slots[number].name, outputs
            )

    def _bound_run(self, phase: Phase, gradients: Gradients) -> tuple[Run, Cast]:
        if self._sparse_gradients:
            gradients = sources.densified(gradients)
        if (found := binding.reuse(self.roster, phase, gradients)) is not None:
            return found
        dense = sources.densified(gradients)
        self._sparse_gradients |= dense is not gradients
        return binding.build(self.roster, phase, dense)
