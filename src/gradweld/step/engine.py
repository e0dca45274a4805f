"""One step, from the gradients in `.grad` to the report."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gradweld.errors import RecipeError
from gradweld.ir.program import HELD_WEIGHT, SCALE
from gradweld.launch.item import Inputs
from gradweld.launch.run import Run
from gradweld.launch.tally import Fault, Tally
from gradweld.step import binding, checkpoint, in_backward
from gradweld.step import gradients as sources
from gradweld.step.binding import Cast
from gradweld.step.in_backward import Hooks, Partial
from gradweld.step.interrupts import uninterrupted
from gradweld.step.ledger import Entry, Ledger
from gradweld.step.marks import Gradients, is_freed
from gradweld.step.progress import Report
from gradweld.step.recorder import Recorder
from gradweld.step.roster import Roster
from gradweld.step.window import Claim, Window, scaled
from gradweld.trace.frame import Phase

_NARROW_CALLS = 16


class Engine:
    """All that changes in an optimizer. Trainers wrap and copy the outer object, but share this."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.window = Window(roster.slots, roster.tensors)
        self.ledger = Ledger(roster)
        self.hooks: Hooks | None = None
        # The weight and the loss scale of the backward pass that is running.
        self.announced = Claim(None, None)
        # Inside `averaged()`.
        self.swapped = False
        # Shown each step's local gradients, with the factor that makes them the true ones.
        self.observer: Callable[[Gradients, float, Tally], None] | None = None
        self._sparse_gradients = False
        self._scaler_waiting = False

    def __getstate__(self) -> dict[str, Any]:
        if self.hooks is not None:
            self.hooks.refuse_saving()
        self.ledger.settle()
        return vars(self) | {"hooks": None}

    def attach_hooks(self) -> None:
        if self.roster.settings.update_in_backward:
            in_backward.refuse_unfit(self.roster)
            self.hooks = self.hooks or Hooks(self.roster, self._begin_in_backward)
            self.hooks.attach()

    @property
    def report(self) -> Report:
        self.ledger.settle()
        self.notice_outside_skip()
        return self.ledger.report

    def recorder(self) -> Recorder:
        self.ledger.settle()
        if self.ledger.recorder is None:
            raise RecipeError("the recipe has no monitor. Add gw.monitor() before its rule")
        return self.ledger.recorder

    def loss_scale(self) -> float:
        if self.roster.settings.dynamic is not None:
            self.ledger.settle()
        return self.roster.progress.loss_scale

    def refuse_if_swapped(self, action: str) -> None:
        if self.swapped:
            raise RecipeError(
                f"{action} cannot run inside averaged(), where the model holds the averaged "
                "weights. Leave the `with` block first"
            )

    def load(self, saved: Any, strict: bool, hyperparameters: bool) -> checkpoint.Loaded:
        self.inputs(advance=False)
        with uninterrupted():
            loaded = checkpoint.load(self.roster, saved, strict, hyperparameters)
            if self.hooks is not None:
                self.hooks.partial = None
            self.ledger.report = self.ledger.new_report()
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
            self.ledger.report = self.ledger.new_report(skipped=True, culprit=culprit)

    def zero_grad(self, set_to_none: bool) -> None:
        self.notice_outside_skip()
        self._scaler_waiting = False
        roster = self.roster
        tensors = [tensor for group in roster.param_groups for tensor in group["params"]]
        for tensor in tensors + [parameter.tensor for parameter in roster.frozen + roster.idle]:
            if set_to_none or (tensor.grad is not None and is_freed(tensor.grad)):
                tensor.grad = None
            elif tensor.grad is not None:
                # A gradient that is part of a graph, as after create_graph=True, must leave it.
                (tensor.grad.detach_() if tensor.grad.requires_grad else tensor.grad).zero_()
        roster.peers.wrappers.discard_unreduced()
        self.window.discard(zeroed=not set_to_none)

    def backward(self, loss: torch.Tensor, weight: Any, summed: bool) -> None:
        scale = self.loss_scale()
        # As a number, since a tensor of booleans times a float would be only fp32.
        seeded = scaled(loss, scale * (weight * 0 + (weight > 0) if summed else weight))
        if seeded.numel() != 1:
            raise RecipeError(f"the loss must be one number; got shape {tuple(loss.shape)}")
        if self.hooks is not None:
            self.hooks.refuse_second_pass()
        self.window.expect_backward(scale, weighted=True)
        self.announced = Claim(weight, scale)
        try:
            seeded.backward()  # type: ignore[no-untyped-call]
        except BaseException:
            self.window.abandon_backward()
            raise
        finally:
            self.announced = Claim(None, None)
        self.declare(weight)

    def refuse_late_weight(self) -> None:
        if self.hooks is not None:
            raise RecipeError(
                "update_in_backward=True needs the weight and the loss scale before the backward "
                "pass. Write opt.backward(loss, weight) in place of scale() and add_weight()"
            )

    def declare(self, weight: Any) -> None:
        """Adds the weight of the backward pass that has just run."""
        peers = self.roster.peers
        self.window.declare(weight, any(ddp.gradient_as_bucket_view for ddp in peers.wrappers.ddp))
        if self.window.calls == _NARROW_CALLS + 1:
            if any(g is not None and g.dtype.itemsize < 4 for g in self.window.gradients()):
                self.ledger.warn_once(
                    "narrow",
                    f"more than {_NARROW_CALLS} backward passes are being summed in a 16-bit "
                    ".grad, which loses accuracy (0.5% at 16, 13% at 512). gw.accumulate(k), with "
                    "a step() after each, sums in fp32",
                )

    def step(self) -> None:
        self.refuse_if_swapped("step()")
        try:
            inputs = self.inputs(advance=True)
        except RecipeError:
            sources.withdraw(self.roster, self.window.gradients())
            raise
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
        self.ledger.settle()
        if self.window.is_open or (self.hooks and self.hooks.partial):
            raise RecipeError("flush() would leave out the gradients in .grad. Call step() first")
        if not self.roster.progress.held_calls:
            self.ledger.report = self.ledger.new_report()
            return
        inputs, nothing = self.inputs(advance=True), [None] * len(self.roster.slots)
        self._apply(self._phase(fresh=False), nothing, Claim(None, None), inputs, None)

    def inputs(self, advance: bool) -> Inputs:
        roster = self.roster
        self.ledger.settle()
        shared, by_group = roster.numbers(advance)
        if advance and self.ledger.recorder is not None:
            self.ledger.recorder.note(shared, by_group)
        shared[HELD_WEIGHT.attr] = roster.progress.held_weight
        shared = {key: np.float64(number) for key, number in shared.items()}
        return Inputs(shared, by_group, roster.store.counters, roster.progress.updates)

    def _begin_in_backward(self) -> Partial:
        self.refuse_if_swapped("a backward pass that updates")
        inputs, everything = self.inputs(advance=True), Cast(b"", True, False, False)
        return Partial(self._phase(True), inputs, self._tally(self.announced, everything, None))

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
        relies = claim.weight is not None or not self.roster.settings.average
        if relies and self.roster.peers.wrappers.sums():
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
        settings, ledger = roster.settings, self.ledger
        if roster.sharded:
            roster.peers.wrappers.reshard()
            gradients = sources.localised(roster, gradients)
        if roster.pipeline.ties and phase.fresh:
            gradients, untied = sources.tied(roster, gradients)
            error = error or untied

        earlier = self.hooks and self.hooks.partial
        with np.errstate(all="ignore"):
            try:
                run, cast = self._bound_run(phase, gradients, earlier.done if earlier else set())
            except RecipeError:
                sources.withdraw(roster)
                raise
            try:
                tally = self._tally(claim, cast, error)
                if earlier:
                    tally = replace(earlier.tally, direct=cast.direct, holding=cast.holding)
                    tally.direct |= earlier.direct
                    tally.holding |= earlier.holding
                if not roster.peers.alone:
                    self._prepare_to_compare(tally, phase, cast, gradients, inputs)
                finite = run.measure(inputs, tally, settings.guarded and phase.fresh)
                if self.observer is not None and phase.fresh:
                    self.observer(gradients, float(inputs.shared[SCALE.attr]), tally)
                if ledger.recorder is not None and (tally.direct or not phase.hold):
                    ledger.recorder.note_histograms(gradients, inputs.shared[SCALE.attr])
                with uninterrupted():
                    if finite:
                        run.write()
                    reads = [run.result(), *(earlier.results if earlier else ())]
                    ledger.pending = Entry(phase, tally, reads)
                    results = (
                        None
                        if run.space.deferred or (earlier and earlier.deferred)
                        else ledger.enter()
                    )
                    if self.hooks is not None:
                        self.hooks.partial = None
                    if phase.fresh and (finite or settings.nonfinite == "skip"):
                        self.window.end()
            finally:
                run.memory.release()
        if run.exports:
            binding.deliver(roster, run)
        if results is not None:
            ledger.announce(results)

    def _tally(self, claim: Claim, cast: Cast, error: RecipeError | None) -> Tally:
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
        position = inputs.update, roster.progress.held_calls, tally.loss_scale
        tally.position = zlib.crc32(np.array(position, np.float64).tobytes())
        if phase.fresh and roster.peers.wrappers.holds_unreduced():
            tally.fault = Fault.UNSYNCHRONISED

    def _bound_run(self, phase: Phase, gradients: Gradients, done: set[int]) -> tuple[Run, Cast]:
        if self._sparse_gradients:
            gradients = sources.densified(gradients)
        if (found := binding.reuse(self.roster, phase, gradients, done)) is not None:
            return found
        dense = sources.densified(gradients)
        self._sparse_gradients |= dense is not gradients
        return binding.build(self.roster, phase, dense, done)
