"""The window: the backward passes between two steps, and the weight that they add up to.

In a weighted window `.grad` is the weighted sum, times the loss scale. The weight belongs to
those very gradients, so the window notices when they are cleared, edited or used twice.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch

from gradweld.engine.gradients.passes import Passes, is_one
from gradweld.engine.gradients.tamper import Gradients, GradSnapshot, all_clear, is_clear
from gradweld.errors import RecipeError
from gradweld.interop import torch_private
from gradweld.interop.autograd import TensorHooks
from gradweld.params.table import ParamTable

_grad = operator.attrgetter("grad")

_CHANGED = (
    "the gradient of {} changed after its weight was declared. In a weighted window .grad is in "
    "the optimizer's own units, which tensor hooks and .grad.data see too. Call opt.unscale() "
    "before other code reads, clips, edits or all-reduces it, or clip with gw.clip_norm in the "
    "recipe; and pass all the losses of a micro-batch to one opt.backward call"
)
_REUSED = (
    "the gradient of {} is a weighted one that step() has already used. "
    "Call opt.zero_grad() after each step"
)
_STRAY = (
    "{} already has a gradient that came with no weight. Call opt.zero_grad() before the "
    "window, and pass all the losses of a micro-batch to one opt.backward call"
)
_PARTIAL = (
    "a backward pass failed, and left a part of its gradients, such as that of {}. "
    "Call opt.zero_grad(), and start the window again"
)
_TOO_LATE = (
    "another optimizer has already used the gradients of this backward pass, without its weight. "
    "Call add_weight before any optimizer steps, or write opt.backward(loss, weight)"
)
_AFTER_UNSCALE = (
    "a backward pass came after unscale(), which has made .grad the whole batch's gradient. "
    "Call opt.zero_grad() first"
)


class Contents(Enum):
    """What the gradients were when the snapshot was taken."""

    ZEROS = auto()
    WEIGHTED = auto()
    # Of no more use: a step has applied them, or a backward pass failed halfway.
    USED = auto()
    # The true gradient, after `unscale()`.
    TRUE = auto()


class Window:
    weight: Any
    # The backward passes so far.
    calls: int
    passes: Passes | None = None
    # The window of another optimizer, if the gradients came from its passes.
    lender: Passes | None
    _scale: float | None
    _contents: Contents | None
    _snapshot: GradSnapshot | None
    _fault: str | None
    # Since the last snapshot: a backward pass was announced; the hook saw one begin.
    _announced: bool
    _seen: bool

    def __init__(self, table: ParamTable) -> None:
        self._table, self._tensors = table, table.tensors
        # `add_weight` has been used, so a window without a weight is a slip.
        self.expects_weight = False
        self._hook = TensorHooks(self._on_backward)
        # On all parameters, and only in a loop that calls `unscale()`.
        self._unscale_hooks = (
            TensorHooks(self._before_late_pass),
            TensorHooks(self._after_late_pass, accumulated=True),
        )
        # FSDP2 holds the gradients of a failed pass, where only `zero_grad()` clears them.
        self._failed_unseen = False
        self._reset()

    def gradients(self) -> list[Any]:
        return list(map(_grad, self._tensors))

    @property
    def is_true(self) -> bool:
        return self._contents is Contents.TRUE

    @property
    def is_open(self) -> bool:
        """Whether weighted gradients are waiting for a step."""
        gradients, snapshot = self.gradients(), self._snapshot
        if self.is_true:
            return self.weight is not None and not all_clear(gradients)
        if (
            self._contents is not Contents.WEIGHTED
            or snapshot is None
            or all(g is None for g in gradients)
        ):
            return False
        return snapshot.all_same(gradients) or not all_clear(gradients)

    def expect_backward(self, scale: float, weighted: bool) -> None:
        """Called before a backward pass that carries `scale`."""
        self._refuse_unseen_failure()
        if self.is_true:
            if not all_clear(self.gradients()):
                raise RecipeError(_AFTER_UNSCALE)
            self._reset()
        gradients, snapshot = self.gradients(), self._snapshot
        # Several passes through `scale` may share one `add_weight`, so they are not checked in
        # between, unless there is a sign that the gradients have been cleared since.
        lost = (
            self._announced and snapshot is not None and snapshot.first_lost(gradients) is not None
        )
        if weighted or not self._announced or lost or self._fault or self._scale != scale:
            self._check_before_backward(gradients)
        if weighted or self._contents in (Contents.WEIGHTED, Contents.USED):
            self._raise_fault()
        self._announce(scale)

    def begin_pass(self, scale: float, weight: Any) -> Passes:
        """A backward pass begins. Its `weight` is None if that is declared only afterwards."""
        self.passes = self.passes or Passes(self._table, scale, self.weight)
        self.passes.is_unweighted = weight is None
        return self.passes

    def fail_pass(self) -> None:
        """A backward pass has failed, and may have left a part of its gradients."""
        self._announced = False
        self._failed_unseen |= self._table.topology.wrappers.holds_unreduced()
        gradients, snapshot = self.gradients(), self._snapshot
        if not (self._contents is Contents.WEIGHTED and snapshot and snapshot.all_same(gradients)):
            self._reset()
            self._remember(Contents.USED, GradSnapshot(gradients))
            self._if_reused = _PARTIAL

    def went_through(self, lender: Passes) -> None:
        """The backward pass just made was another optimizer's."""
        if not self._announced:
            self._check_after_backward(self.gradients())
            self._announce(lender.loss_scale)
            self.lender = lender

    def declare(self, weight: Any) -> None:
        """Called after a backward pass, with its weight."""
        self._refuse_unseen_failure()
        gradients = self.gradients()
        if self.is_true:
            raise RecipeError(_AFTER_UNSCALE)
        if not self._announced:
            self._check_after_backward(gradients)
            self._missed_scale = True
        self._raise_fault()
        if self.passes is not None and self.passes.was_used_unweighted and not is_one(weight):
            raise RecipeError(_TOO_LATE)
        self.weight = weight if self.weight is None else self.weight + weight
        self.calls += 1
        if self.passes is not None:
            self.passes.weight = self.weight
            self.passes.is_unweighted = self.passes.was_used_unweighted = False
        bucketed = self._table.topology.wrappers.uses_buckets
        self._remember(Contents.WEIGHTED, GradSnapshot(gradients, bucketed))

    def make_true(self, weight: Any, scale: float, lender: Passes | None) -> None:
        """`unscale()` has made the gradients, which had this weight and scale, the true ones."""
        passes = self.passes
        self._reset()
        self.weight, self._scale, self.passes, self.lender = weight, scale, passes, lender
        self._contents, self._snapshot = Contents.TRUE, GradSnapshot(self.gradients())
        for hooks in self._unscale_hooks:
            hooks.move_to(self._tensors)

    def accept_drops(self) -> None:
        """Lets the window go on if a trainer's hook has cleared some gradients, and edited none."""
        gradients, snapshot = self.gradients(), self._snapshot
        if self._contents is not Contents.WEIGHTED or snapshot is None or self._announced:
            return
        if snapshot.all_same(gradients) or all_clear(gradients):
            return
        if all(snapshot.same(gradients, i) or is_clear(g) for i, g in enumerate(gradients)):
            bucketed = self._table.topology.wrappers.uses_buckets
            self._remember(Contents.WEIGHTED, GradSnapshot(gradients, bucketed))

    def reorder(self, before: Sequence[torch.Tensor]) -> None:
        """The table now lists other tensors than `before`, or lists them in another order."""
        if self._snapshot is not None:
            places = {tensor: place for place, tensor in enumerate(before)}
            self._snapshot.reordered([places.get(tensor) for tensor in self._tensors])

    def check(self, gradients: Gradients) -> tuple[Any, float | None]:
        """Checks the gradients that a step is about to use.

        It gives their weight, and the loss scale if every backward pass went through it.
        """
        if self._failed_unseen:
            self._refuse_unseen_failure()
        if self._contents is None:
            return self.weight, None if self._missed_scale else self._scale
        if self._contents is Contents.WEIGHTED and self._snapshot is not None:
            self._fault = None
            self._check_before_backward(gradients)
        elif self._contents is Contents.USED:
            self._check_after_backward(gradients)
        if self._contents not in (None, Contents.ZEROS):
            self._raise_fault()
        return self.weight, None if self._missed_scale else self._scale

    def end(self) -> None:
        """The step has used the gradients, and left them as they were."""
        contents, snapshot, scale = self._contents, self._snapshot, self._scale
        if self.passes is not None and self.passes.has_overflowed:
            # Again, since this step has counted toward the scale's growth.
            self.passes.overflowed()
        self._reset()
        if contents is Contents.WEIGHTED:
            self._contents, self._snapshot = Contents.USED, snapshot
        elif contents is Contents.TRUE:
            self._contents, self._snapshot, self._scale = contents, snapshot, scale
            self._stepped = True

    def discard(self, zeroed: bool) -> None:
        self._reset()
        self._failed_unseen = False
        if zeroed:
            # Spares the next backward pass a scan for stray gradients.
            snapshot = GradSnapshot(self.gradients(), self._table.topology.wrappers.uses_buckets)
            self._contents, self._snapshot = Contents.ZEROS, snapshot

    def _reset(self) -> None:
        self.weight = self._scale = self._contents = self._snapshot = self._fault = None
        if self.passes is not None:
            self.passes.waiting = []
        self.calls, self.passes, self.lender, self._if_reused = 0, None, None, _REUSED
        self._announced = self._seen = self._missed_scale = self._stepped = False
        # The last backward pass that found the true gradient still there.
        self._late_pass: int | None = None

    def _refuse_unseen_failure(self) -> None:
        if self._failed_unseen:
            raise RecipeError(_PARTIAL.format("a sharded parameter"))

    def _announce(self, scale: float) -> None:
        if self._scale not in (None, scale):
            raise RecipeError("the loss scale changed inside a window. Call opt.zero_grad() first")
        self._announced, self._scale = True, scale

    def _remember(self, contents: Contents, snapshot: GradSnapshot) -> None:
        self._contents, self._snapshot = contents, snapshot
        self._announced = self._seen = False
        if snapshot.sampled is not None:
            self._hook.move_to([self._tensors[snapshot.sampled]])

    def _check_before_backward(self, gradients: Gradients) -> None:
        """Checks the gradients against the snapshot, when no backward pass has run since."""
        snapshot = self._snapshot
        if (
            snapshot is not None
            and self._contents is not Contents.USED
            and snapshot.all_same(gradients)
        ):
            return
        if all_clear(gradients):
            self._reset()
        elif snapshot is not None and self._contents is Contents.WEIGHTED:
            self._set_fault(_CHANGED, snapshot.first_changed(gradients))
        else:
            first = next(i for i, gradient in enumerate(gradients) if not is_clear(gradient))
            reused = (
                snapshot is not None
                and self._contents is Contents.USED
                and snapshot.still_there(gradients)
            )
            self._set_fault(self._if_reused if reused else _STRAY, first)
            if not reused:
                self._contents = None

    def _check_after_backward(self, gradients: Gradients) -> None:
        """Checks the gradients after a backward pass that nobody announced."""
        snapshot = self._snapshot
        if snapshot is None or self._seen or self._contents is Contents.ZEROS or self._announced:
            return
        still_there = snapshot.still_there(gradients)
        if self._contents is Contents.WEIGHTED:
            if snapshot.sampled is not None and not still_there:
                self._reset()
        elif used := [i for i in still_there if not is_clear(gradients[i])]:
            self._set_fault(self._if_reused, used[0])
        else:
            self._reset()

    def _on_backward(self, _: torch.Tensor) -> None:
        """The sampled gradient is about to be added to, so this is the last chance to check it."""
        snapshot = self._snapshot
        if self._announced or snapshot is None or self._contents is Contents.ZEROS:
            return
        if snapshot.sampled is None or self.is_true:
            return
        gradients = self.gradients()
        if self._seen:
            # An earlier pass has changed them, and they may have been cleared since.
            if all(
                is_clear(gradients[i]) for i in (snapshot.sampled, *snapshot.still_there(gradients))
            ):
                self._reset()
            return
        same = snapshot.same(gradients, snapshot.sampled)
        if not same and is_clear(gradients[snapshot.sampled]):
            # This backward pass may have reached others already, but what it has not must be clear.
            left = (i for i in snapshot.still_there(gradients) if snapshot.same(gradients, i))
            if (kept := next((i for i in left if not is_clear(gradients[i])), None)) is None:
                self._reset()
            else:
                self._seen = True
                weighted = self._contents is Contents.WEIGHTED
                self._set_fault(_CHANGED if weighted else self._if_reused, kept)
        elif self._contents is Contents.WEIGHTED:
            self._seen = True
            lost = snapshot.first_lost(gradients) if same else snapshot.sampled
            if lost is not None:
                self._set_fault(_CHANGED, lost)
        elif not is_clear(gradients[snapshot.sampled]):
            self._seen = True
            self._set_fault(self._if_reused, snapshot.sampled)

    def _before_late_pass(self, _: torch.Tensor) -> None:
        """A gradient is being computed, which may or may not go into `.grad`."""
        if self.is_true and self._late_pass != (number := torch_private.backward_pass_number()):
            self._late_pass = number
            if all_clear(self.gradients()):
                self._reset()

    def _after_late_pass(self, _: torch.Tensor) -> None:
        if not self.is_true or self._snapshot is None:
            return
        if self._late_pass is None and not self._snapshot.still_there(self.gradients()):
            # FSDP2 calls only this hook, and the gradients had been dropped.
            self._reset()
            return
        self._fault = _AFTER_UNSCALE
        # After the step the pass may be another model's, as in a GAN, and be cleared before use.
        if not self._stepped:
            raise RecipeError(_AFTER_UNSCALE)

    def _set_fault(self, message: str, number: int) -> None:
        self._fault = message.format(self._table.params[number].name)

    def _raise_fault(self) -> None:
        if self._fault is not None and all_clear(self.gradients()):
            self._reset()
        if self._fault is not None:
            raise RecipeError(self._fault)


def checked_weight(weight: Any) -> Any:
    if isinstance(weight, torch.Tensor) and weight.is_cuda and weight.numel() == 1:
        # Looking at it would wait for the device. A total that is not above 0 makes no update.
        return weight.detach().to(torch.float64, copy=True).reshape(())
    value = weight.item() if isinstance(weight, torch.Tensor) and weight.numel() == 1 else weight
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise RecipeError(f"a weight must be one finite number, 0 or more; got {weight!r}")
    return float(value)


def scaled(loss: Any, factor: Any) -> torch.Tensor:
    """`loss * factor`, formed in at least fp32."""
    if not isinstance(loss, torch.Tensor):
        raise RecipeError(f"the loss must be a tensor; got {type(loss).__name__}")
    is_wide = loss.dtype is torch.float32 or loss.dtype is torch.float64
    wide = loss if is_wide else loss.to(torch.promote_types(loss.dtype, torch.float32))
    product: torch.Tensor = wide * (factor.to(wide) if isinstance(factor, torch.Tensor) else factor)
    return product
