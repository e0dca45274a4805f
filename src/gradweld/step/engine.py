"""One step, from the gradients in `.grad` to the report."""

from __future__ import annotations

import math
import operator
import warnings
from itertools import repeat
from typing import Any

import numpy as np
import torch

from gradweld.errors import NonFiniteError, RecipeError
from gradweld.ir.program import CALL_WEIGHT, HELD, HELD_WEIGHT, SCALE
from gradweld.launch import routes
from gradweld.launch.item import Inputs
from gradweld.launch.run import Run
from gradweld.step import checkpoint
from gradweld.step.interrupts import uninterrupted
from gradweld.step.marks import Gradients
from gradweld.step.progress import Report
from gradweld.step.roster import Roster
from gradweld.step.state import Slot, check_trainable
from gradweld.step.window import Claim, Window
from gradweld.trace.frame import Phase

# Which parameters have a gradient may change on every step, as with experts.
_RUNS_KEPT = 8


class Engine:
    """All that changes in an optimizer. Trainers wrap and copy the outer object, but share this."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.window = Window(roster.slots, roster.tensors)
        self.report = Report(loss_scale=roster.progress.loss_scale)
        # Inside `averaged()`.
        self.swapped = False
        self._sparse_gradients = False
        self._scaler_waiting = False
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
        self.window.discard(zeroed=not set_to_none)

    def step(self) -> None:
        self.refuse_if_swapped("step()")
        inputs = self.inputs(advance=True)
        self.roster.check_untrained()
        gradients = self.window.gradients()
        claim = self.window.claim(gradients)
        self._check_claim(claim, gradients)
        self._scaler_waiting = False
        self._apply(self._phase(fresh=True), gradients, claim, inputs)

    def flush(self) -> None:
        self.refuse_if_swapped("flush()")
        if self.window.is_open:
            raise RecipeError("flush() would leave out the gradients in .grad. Call step() first")
        if not self.roster.progress.held_calls:
            self.report = self._report()
            return
        inputs = self.inputs(advance=True)
        self._apply(
            self._phase(fresh=False), [None] * len(self.roster.slots), Claim(None, None), inputs
        )

    def inputs(self, advance: bool) -> Inputs:
        roster = self.roster
        shared, by_group = roster.numbers(advance)
        shared = {key: np.float64(number) for key, number in shared.items()}
        return Inputs(shared, by_group, roster.store.counters, roster.progress.updates)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _check_claim(self, claim: Claim, gradients: Gradients) -> None:
        if self._scaler_waiting and claim.weight is not None:
            raise RecipeError(
                "an outside GradScaler has changed the gradients of a weighted window. Drop it, "
                'and give the optimizer loss_scale="dynamic"'
            )
        unweighted = claim.weight is None and self.window.expects_weight
        unscaled = claim.scale is None and self.roster.settings.loss_scale is not None
        if (unweighted or unscaled) and any(gradient is not None for gradient in gradients):
            raise RecipeError(
                "this window has gradients but no weight, though earlier ones had. Call "
                "opt.add_weight(n) after each backward pass"
                if unweighted
                else "loss_scale is set, but a backward pass did not go through it. Write "
                "opt.backward(loss) or opt.scale(loss).backward()"
            )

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

    def _apply(self, phase: Phase, gradients: Gradients, claim: Claim, inputs: Inputs) -> None:
        settings, progress = self.roster.settings, self.roster.progress
        arrived = any(gradient is not None for gradient in gradients)
        weight = arrived * (1.0 if claim.weight is None else claim.weight)
        loss_scale = claim.scale or progress.loss_scale
        scale = 0.0 if weight == 0 else 1 / (loss_scale * (weight if settings.average else 1))
        inputs.shared[SCALE.attr] = np.float64(scale)
        inputs.shared[CALL_WEIGHT.attr] = np.float64(weight)
        inputs.shared[HELD_WEIGHT.attr] = np.float64(progress.held_weight)

        with np.errstate(all="ignore"):
            run = self._bound_run(phase, gradients)
            try:
                finite = run.measure(inputs, settings.guarded and phase.fresh and bool(run.batches))
                squares = run.squared_norm if run.batches else None
                facts = {
                    "grad_norm": None if squares is None else math.sqrt(squares),
                    "weight": claim.weight,
                    "loss_scale": loss_scale,
                }
                if not finite:
                    return self._skip(run.culprit(), facts)
                with uninterrupted():
                    updated = run.write()
                    self._count(phase, weight, updated)
                    self.report = self._report(updated=updated, **facts)
                    if phase.fresh:
                        self.window.end()
            finally:
                run.memory.release()
        self._deliver(run)

    def _count(self, phase: Phase, weight: float, updated: bool) -> None:
        progress = self.roster.progress
        progress.updates += updated
        if weight:
            progress.pass_guard(self.roster.settings.dynamic)
        if not phase.hold:
            progress.held_calls, progress.held_weight = 0, 0.0
        else:
            progress.held_calls += 1
            progress.held_weight += weight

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
        for item, (position, name), tensor in exports:
            parcels.setdefault((item.number, position), {})[name] = tensor
        for (number, position), outputs in sorted(parcels.items()):
            transform = self.roster.recipe.transforms[position]
            transform.definition.deliver(
                transform.arguments, self.roster.slots[number].name, outputs
            )

    def _bound_run(self, phase: Phase, gradients: Gradients) -> Run:
        roster = self.roster
        held = b""
        if not phase.hold and HELD.key in roster.store.counters:
            held = (roster.store.counters[HELD.key] > 0).tobytes()
        key = (phase, bytes(map(operator.is_, gradients, repeat(None))), held)
        if self._sparse_gradients:
            gradients = self._densified(gradients)
        run: Run | None = roster.runs.pop(key, None)
        if run is None or not run.memory.bind(gradients):
            gradients = self._densified(gradients)
            active = [
                s
                for s in roster.slots
                if gradients[s.number] is not None or (held and held[s.number])
            ]
            run = self._new_run(phase, active, gradients)
            bound = run.memory.bind(gradients)
            assert bound
        roster.runs[key] = run
        if len(roster.runs) > _RUNS_KEPT:
            del roster.runs[next(iter(roster.runs))]
        return run

    def _densified(self, gradients: Gradients) -> Gradients:
        if all(g is None or g.layout is torch.strided for g in gradients):
            return gradients
        self._sparse_gradients = True
        return [
            g if g is None or g.layout is torch.strided else g.detach().to_dense()
            for g in gradients
        ]

    def _new_run(self, phase: Phase, slots: list[Slot], gradients: Gradients) -> Run:
        roster = self.roster
        if phase.fresh:
            waiting = [
                s for s in roster.slots if s.tensor.requires_grad and gradients[s.number] is None
            ]
            roster.check_not_replaced(waiting)
        planner, ways = roster.programs.planner(phase), []
        for slot in slots:
            gradient = gradients[slot.number]
            roster.conform(slot)
            if gradient is not None:
                _check_gradient(slot, gradient)
            program = roster.programs.program(slot.signature, phase, gradient is not None)
            ways.append(routes.route(slot, program, gradient, planner, roster.settings.backend))
        return Run(routes.batches(slots, ways), gradients, planner.timeline)


def _check_gradient(slot: Slot, gradient: torch.Tensor) -> None:
    check_trainable(gradient, f"the gradient of {slot.name}")
    weight = slot.tensor
    if (gradient.shape, gradient.device) != (weight.shape, weight.device):
        raise RecipeError(
            f"{slot.name} is {tuple(weight.shape)} on {weight.device}, but its gradient is "
            f"{tuple(gradient.shape)} on {gradient.device}"
        )
    if weight.ndim != slot.signature.ndim:
        raise RecipeError(f"{slot.name} changed its number of dimensions. Build a new optimizer")
