"""Gradients that one optimizer's weighted or scaled backward pass leaves with another optimizer.

They are in the units of the first, the lender, so the second borrows its weight and loss scale.
As in a window, that weight belongs to those very gradients, and edits to them must be noticed.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from gradweld.engine.gradients.passes import Passes, clock, is_one
from gradweld.engine.gradients.tamper import GradSnapshot, is_clear
from gradweld.errors import RecipeError
from gradweld.interop import torch_private
from gradweld.interop.autograd import TensorHooks
from gradweld.interop.tensors import dtensor

_grad = operator.attrgetter("grad")

_INTRODUCTION = "another optimizer's weighted or scaled backward pass gave this one its gradients, "
_EDITED = _INTRODUCTION + (
    "and they have changed since. Call unscale() on the optimizer that ran the pass before any "
    "other code touches them, or clear them all if they are not wanted"
)
MIXED = _INTRODUCTION + (
    "on top of gradients that it had in other units. Call zero_grad() on it before that pass, add "
    "up the losses for one opt.backward call, or keep the pass away from it with inputs="
)
_USED = _INTRODUCTION + "and step() has already used them. Call zero_grad() after each step"
_FAILED = _INTRODUCTION + "but that pass failed halfway. Call zero_grad() on every optimizer"
RUNNING = _INTRODUCTION + (
    "and is still running. Step after it, or use a gw.Optimizer with update_in_backward=True"
)
_OTHER_RANKS = _INTRODUCTION + (
    "and its weight over all ranks is not known yet. Call step() or unscale() on the optimizer "
    "that ran the pass first, once for each step of this one"
)


class Borrowed:
    """What other optimizers' passes have left in the gradients of one optimizer."""

    # The last window that reached them. None while they are the optimizer's own.
    source: Passes | None
    # The parameters whose gradients are still in the lender's units, and the scale in those units.
    weighted: list[torch.Tensor]
    loss_scale: float
    # A step has used them, and left them in those units.
    is_used: bool
    _fault: str | None
    # One of these is true if a pass found an older gradient. They may be on a device.
    _leftover: list[Any]
    # The weight of the windows before `source`, and whether each of them had weight 1.
    _earlier: Any
    _were_ones: bool
    # Parameters whose gradients were cleared while others' were not.
    _dropped: set[torch.Tensor]
    # The results of the last `autograd.grad`, which a loop may put in the gradients' place.
    _computed: list[weakref.ref[torch.Tensor]]

    def __init__(self, tensors: Callable[[], Sequence[torch.Tensor]], average: bool | None) -> None:
        """`average` is the optimizer's own setting, or None if it is one of torch's."""
        self.tensors = tensors
        self.average = average
        # The thread that last used the optimizer.
        self.thread = threading.get_ident()
        # The counters of the last optimizer whose pass reached this one, which identify it.
        self.lender: object = None
        # That optimizer's passes that are running, and may be changing the gradients.
        self.receiving = 0
        # A pass has read all its gradients, to see whether they are 0.
        self.was_read = False
        # The last of autograd's passes that went through this optimizer's own `scale()`.
        self.own_pass: int | None = None
        # When it last stepped, and when it last stepped or lost its gradients, by `clock`.
        self.stepped = self.restarted = 0
        # A parameter whose gradient an optimizer that froze it has discarded, and what was left.
        self.discarded: tuple[str, GradSnapshot] | None = None
        # What its own first pass reached that had no optimizer, and whether it has made that pass.
        self.unclaimed: Any = None
        self.has_looked = False
        # Called once there is something that the optimizer's step must look at.
        self.on_involved: Callable[[], None] = lambda: None
        self._hooks = TensorHooks(self._before_gradient)
        self._last_pass: int | None = None
        # For each window in which it restarted, the weight that the window had by then.
        self._left_out: weakref.WeakKeyDictionary[Passes, Any] = weakref.WeakKeyDictionary()
        self._forget()

    @property
    def weight(self) -> Any:
        """That of all passes since the restart, in the windows that have reached the gradients."""
        last = self._weight_in_source()
        if self._earlier is None:
            return last
        # Windows of weight 1 add up, as calls of `loss.backward()` do.
        return None if self._are_ones() else self._earlier + _or_one(last)

    @property
    def is_plain(self) -> bool:
        """Whether the gradients are those that `loss.backward()` would have left."""
        # Most stages of a pipeline never see the weight.
        summed = self.source is not None and self.source.topology.pipelined
        return self.loss_scale == 1 and self._are_ones() and not summed

    def restart(self) -> None:
        """The gradients were cleared or made final, so earlier passes no longer count."""
        self.restarted = next(clock)
        if self.source is not None:
            self._forget()

    def end_step(self) -> None:
        self.stepped = self.restarted = next(clock)
        if self.weighted and not self.is_plain:
            self.is_used = True
        elif self.source is not None:
            self._forget()

    def expect(self, passes: Passes) -> None:
        """A pass of this window is about to run, and may or may not reach the gradients."""
        if passes.weight is not None and self.restarted > passes.last_began:
            self._left_out[passes] = passes.weight

    def receive(
        self, passes: Passes, reached: list[torch.Tensor], leftover: Sequence[Any], failed: bool
    ) -> None:
        """A pass has added to these parameters' gradients. `leftover` is from `nonzero_later`."""
        if failed:
            self._fault = _FAILED
        elif self.source is not None and self._fault is None:
            alike = self.lender is passes.progress and self.loss_scale == passes.loss_scale
            if self.is_used or not (alike and self.weighted):
                self._fault = MIXED
            elif not self._dropped.isdisjoint(reached):
                self._fault = _EDITED
        if self._fault is None:
            self._leftover += leftover
        if self.source not in (None, passes):
            self._were_ones = self._are_ones()
            before = 0.0 if self._earlier is None else self._earlier
            self._earlier = before + _or_one(self._weight_in_source())
        self.source, self.lender, self._computed = passes, passes.progress, []
        self.watch(list(dict.fromkeys(self.weighted + reached)), passes.loss_scale)
        self._hooks.move_to(self.weighted)
        self.on_involved()

    def watch(self, weighted: list[torch.Tensor], loss_scale: float) -> None:
        """Takes the gradients of these parameters, as they are now, for the weighted ones."""
        self.weighted, self.loss_scale = weighted, loss_scale
        self._snapshot = GradSnapshot(list(map(_grad, weighted)), bucketed=True)

    def leave_out(self, tensors: Collection[torch.Tensor]) -> None:
        """The gradients of these parameters are no longer in the lender's units."""
        places = [i for i, tensor in enumerate(self.weighted) if tensor not in tensors]
        if len(places) < len(self.weighted):
            self.weighted = [self.weighted[i] for i in places]
            self._snapshot.reordered(places)

    def catch_up(self) -> None:
        """Notices what other code has done to the gradients since the last pass."""
        if self.source is None or self.receiving:
            return
        if not self.weighted:
            if all(is_clear(tensor.grad) for tensor in self.tensors()):
                self.restart()
            return
        gradients, snapshot = list(map(_grad, self.weighted)), self._snapshot
        changed = [i for i in range(len(gradients)) if not snapshot.same(gradients, i)]
        if not changed:
            return
        # FSDP2 makes a new gradient without a call of the hook that would have seen it cleared.
        sharded = any(map(dtensor.is_distributed, gradients))
        kept = snapshot.still_there(gradients) if sharded else range(len(gradients))
        fresh = {id(reference()) for reference in self._computed}
        if all(id(gradients[i]) in fresh or is_clear(gradients[i]) for i in kept):
            self.restart()
        elif all(is_clear(gradients[i]) for i in changed):
            self._dropped.update(self.weighted[i] for i in changed)
        elif self._fault is None:
            if snapshot.is_multiplied(gradients, self.factor()) and not self.is_plain:
                # The loop has divided by the weight itself.
                self.weighted = []
            else:
                self._fault = _EDITED

    def check(self) -> bool:
        """Whether a step must use the borrowed units. It raises if they are not known."""
        self.catch_up()
        if self.source is None:
            return False
        self.refuse_failed_pass()
        if self.is_used:
            raise RecipeError(_USED)
        if (fault := self.fault()) is not None:
            # What a plain `loss.backward()` would have left may be edited and added to.
            if self.is_plain:
                return False
            raise RecipeError(fault)
        self.source.was_used_unweighted |= self.source.is_unweighted
        return True

    def fault(self) -> str | None:
        """Why the true gradient cannot be had, as of the last `catch_up`."""
        return self._fault or (MIXED if any(self._leftover) else None)

    def refuse_failed_pass(self) -> None:
        if self._fault is _FAILED:
            raise RecipeError(_FAILED)

    def factor(self) -> Any:
        """What makes the gradients true, or None if that would take a message to other ranks."""
        source, weight = self.source, self.weight
        assert source is not None
        average = source.settings.average if self.average is None else self.average
        if not source.topology.alone and (weight is not None or source.topology.pipelined):
            if not average:
                return source.factor(None, self.loss_scale, average)
            weight = source.mean_weight
            if weight is None or self._earlier is not None or source in self._left_out:
                return None
        return source.factor(weight, self.loss_scale, average)

    def known_factor(self) -> Any:
        if (factor := self.factor()) is None and not self.is_plain:
            raise RecipeError(_OTHER_RANKS)
        return factor

    def _are_ones(self) -> bool:
        return self._were_ones and is_one(self._weight_in_source())

    def _weight_in_source(self) -> Any:
        if self.source is None or self.source.weight is None:
            return None
        return self.source.weight - self._left_out.get(self.source, 0.0)

    def _forget(self) -> None:
        self.source = self._fault = self._earlier = None
        self.is_used, self._were_ones = False, True
        self._leftover, self._dropped, self._computed = [], set(), []
        self.watch([], 1.0)

    def _before_gradient(self, gradient: torch.Tensor | None) -> None:
        """Once another pass has added to the gradients, nothing shows that they were cleared."""
        if self.source is not None and not self.receiving:
            if self._last_pass != (number := torch_private.backward_pass_number()):
                self._last_pass = number
                self.catch_up()
                self._computed = []
            if gradient is not None:
                self._computed.append(weakref.ref(gradient))


def _or_one(weight: Any) -> Any:
    return 1.0 if weight is None else weight
