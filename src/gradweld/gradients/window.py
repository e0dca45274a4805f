"""The window: the backward passes between two steps, and the weight that they add up to.

In a weighted window `.grad` is the weighted sum, times the loss scale. The weight belongs to
those very gradients, so the window notices when they are cleared, edited or used twice.
"""

from __future__ import annotations

import math
import numbers
import operator
import weakref
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch

from gradweld.errors import RecipeError
from gradweld.gradients.tamper import Gradients, GradSnapshot, is_clear
from gradweld.params.param import TrainedParam

_grad = operator.attrgetter("grad")

_CHANGED = (
    "the gradient of {} changed after its weight was declared. In a weighted window .grad is in "
    "the optimizer's own units: clip with gw.clip_norm in the recipe, and pass all the losses of "
    "a micro-batch to one opt.backward call"
)
_REUSED = (
    "the gradient of {} is a weighted one that step() has already used. "
    "Call opt.zero_grad() after each step"
)
_STRAY = (
    "{} already has a gradient that came with no weight. Call opt.zero_grad() before the "
    "window, and pass all the losses of a micro-batch to one opt.backward call"
)


class Contents(Enum):
    """What the gradients were when the snapshot was taken."""

    ZEROS = auto()
    WEIGHTED = auto()
    USED = auto()


class Window:
    weight: Any
    # The backward passes so far.
    calls: int
    _scale: float | None
    _contents: Contents | None
    _snapshot: GradSnapshot | None
    _fault: str | None
    # Since the last snapshot: a backward pass was announced; the hook saw one begin.
    _announced: bool
    _seen: bool

    def __init__(self, params: Sequence[TrainedParam], tensors: Sequence[torch.Tensor]) -> None:
        self._params, self._tensors = params, tensors
        # `add_weight` has been used, so a window without a weight is a slip.
        self.expects_weight = False
        self._hook: tuple[torch.Tensor, weakref.finalize[Any, Any]] | None = None
        self._reset()

    def gradients(self) -> list[Any]:
        return list(map(_grad, self._tensors))

    @property
    def is_open(self) -> bool:
        """Whether weighted gradients are waiting for a step."""
        gradients, snapshot = self.gradients(), self._snapshot
        if (
            self._contents is not Contents.WEIGHTED
            or snapshot is None
            or all(g is None for g in gradients)
        ):
            return False
        return snapshot.all_same(gradients) or not all(map(is_clear, gradients))

    def expect_backward(self, scale: float, weighted: bool) -> None:
        """Called before a backward pass that carries `scale`."""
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
        if self._scale not in (None, scale):
            raise RecipeError("the loss scale changed inside a window. Call opt.zero_grad() first")
        self._announced, self._scale = True, scale

    def abandon_backward(self) -> None:
        """The backward pass failed, and may have left a part of its gradients."""
        self._announced = False

    def declare(self, weight: Any, bucketed: bool) -> None:
        """Called after a backward pass, with its weight."""
        gradients = self.gradients()
        if not self._announced:
            self._check_after_backward(gradients)
            self._unscaled = True
        self._raise_fault()
        self.weight = weight if self.weight is None else self.weight + weight
        self.calls += 1
        self._remember(GradSnapshot(gradients, bucketed))

    def check(self, gradients: Gradients) -> tuple[Any, float | None]:
        """Checks the gradients that a step is about to use.

        It gives their weight, and the loss scale if every backward pass went through it.
        """
        if self._contents is None:
            return self.weight, None if self._unscaled else self._scale
        if self._contents is Contents.WEIGHTED and self._snapshot is not None:
            self._fault = None
            self._check_before_backward(gradients)
        elif self._contents is Contents.USED:
            self._check_after_backward(gradients)
        if self._contents in (Contents.WEIGHTED, Contents.USED):
            self._raise_fault()
        return self.weight, None if self._unscaled else self._scale

    def end(self) -> None:
        """The step has used the gradients, and left them as they were."""
        snapshot = self._snapshot if self._contents is Contents.WEIGHTED else None
        self._reset()
        if snapshot is not None:
            self._contents, self._snapshot = Contents.USED, snapshot

    def discard(self, zeroed: bool) -> None:
        self._reset()
        if zeroed:
            # Spares the next backward pass a scan for stray gradients.
            self._contents, self._snapshot = Contents.ZEROS, GradSnapshot(self.gradients())

    def _reset(self) -> None:
        self.weight = self._scale = self._contents = self._snapshot = self._fault = None
        self.calls = 0
        self._announced = self._seen = self._unscaled = False

    def _remember(self, snapshot: GradSnapshot) -> None:
        self._contents, self._snapshot = Contents.WEIGHTED, snapshot
        self._announced = self._seen = False
        if self._snapshot.sampled is not None:
            self._listen(self._tensors[self._snapshot.sampled])

    def _check_before_backward(self, gradients: Gradients) -> None:
        """Checks the gradients against the snapshot, when no backward pass has run since."""
        snapshot = self._snapshot
        if (
            snapshot is not None
            and self._contents is not Contents.USED
            and snapshot.all_same(gradients)
        ):
            return
        if all(map(is_clear, gradients)):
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
            self._set_fault(_REUSED if reused else _STRAY, first)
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
            self._set_fault(_REUSED, used[0])
        else:
            self._reset()

    def _on_backward(self) -> None:
        """The sampled gradient is about to be added to, so this is the last chance to check it."""
        snapshot = self._snapshot
        if self._announced or self._seen or snapshot is None or self._contents is Contents.ZEROS:
            return
        if snapshot.sampled is None:
            return
        gradients = self.gradients()
        same = snapshot.same(gradients, snapshot.sampled)
        if not same and is_clear(gradients[snapshot.sampled]):
            # This backward pass may have reached others already, but what it has not must be clear.
            left = (i for i in snapshot.still_there(gradients) if snapshot.same(gradients, i))
            if (kept := next((i for i in left if not is_clear(gradients[i])), None)) is None:
                self._reset()
            else:
                self._seen = True
                self._set_fault(_CHANGED if self._contents is Contents.WEIGHTED else _REUSED, kept)
        elif self._contents is Contents.WEIGHTED:
            self._seen = True
            lost = snapshot.first_lost(gradients) if same else snapshot.sampled
            if lost is not None:
                self._set_fault(_CHANGED, lost)
        elif not is_clear(gradients[snapshot.sampled]):
            self._seen = True
            self._set_fault(_REUSED, snapshot.sampled)

    def _listen(self, tensor: torch.Tensor) -> None:
        if self._hook is not None:
            if self._hook[0] is tensor:
                return
            self._hook[1]()
        self._hook = None
        if tensor.requires_grad:
            handle = tensor.register_hook(_Listener(self))  # type: ignore[no-untyped-call]
            self._hook = tensor, weakref.finalize(self, handle.remove)

    def _set_fault(self, message: str, number: int) -> None:
        self._fault = message.format(self._params[number].name)

    def _raise_fault(self) -> None:
        if self._fault is not None and all(map(is_clear, self.gradients())):
            self._reset()
        if self._fault is not None:
            raise RecipeError(self._fault)


class _Listener:
    # Tells torch.save that the hook is not meant to be saved.
    __torch_unserializable__ = True

    def __init__(self, window: Window) -> None:
        self._window = weakref.ref(window)

    def __call__(self, _: torch.Tensor) -> None:
        if (window := self._window()) is not None:
            window._on_backward()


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
    wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
    product: torch.Tensor = wide * (factor.to(wide) if isinstance(factor, torch.Tensor) else factor)
    return product
