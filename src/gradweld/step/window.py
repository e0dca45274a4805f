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
from typing import Any, NamedTuple

import torch

from gradweld.errors import RecipeError
from gradweld.launch.item import Item
from gradweld.step.marks import Gradients, Marks, is_clear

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


class Held(Enum):
    """What the marked gradients are."""

    ZEROS = auto()
    WEIGHTED = auto()
    SPENT = auto()


class Claim(NamedTuple):
    """What a window says about the gradients in `.grad`."""

    weight: Any
    # The loss scale that they carry, or None if the backward pass did not go through it.
    scale: float | None


class Window:
    weight: Any
    # The backward passes so far.
    calls: int
    _scale: float | None
    _held: Held | None
    _marks: Marks | None
    _fault: str | None
    # Since the last mark: we were told of a backward pass; the hook saw one begin.
    _announced: bool
    _seen: bool

    def __init__(self, items: Sequence[Item], tensors: Sequence[torch.Tensor]) -> None:
        self.items, self.tensors = items, tensors
        # `add_weight` has been used, so a window without a weight is a slip.
        self.expects_weight = False
        self._hook: tuple[torch.Tensor, weakref.finalize[Any, Any]] | None = None
        self._reset()

    def __reduce__(self) -> Any:
        # Copies of parameters come without their gradients, so the copy's window is empty.
        return Window, (self.items, self.tensors), {"expects_weight": self.expects_weight}

    def gradients(self) -> list[torch.Tensor | None]:
        return list(map(_grad, self.tensors))

    @property
    def is_open(self) -> bool:
        """Whether weighted gradients are waiting for a step."""
        gradients, marks = self.gradients(), self._marks
        if self._held is not Held.WEIGHTED or marks is None or all(g is None for g in gradients):
            return False
        return marks.all_same(gradients) or not all(map(is_clear, gradients))

    def expect_backward(self, scale: float, weighted: bool) -> None:
        """Called before a backward pass that carries `scale`."""
        gradients, marks = self.gradients(), self._marks
        # Several passes through `scale` may share one `add_weight`, so they are not audited in
        # between, unless there is a sign that the gradients have been cleared since.
        lost = self._announced and marks is not None and marks.first_lost(gradients) is not None
        if weighted or not self._announced or lost or self._fault or self._scale != scale:
            self._audit(gradients)
        if weighted or self._held in (Held.WEIGHTED, Held.SPENT):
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
            self._audit_late(gradients)
            self._unscaled = True
        self._raise_fault()
        self.weight = weight if self.weight is None else self.weight + weight
        self.calls += 1
        self._mark(Marks(gradients, bucketed))

    def claim(self, gradients: Gradients) -> Claim:
        """Checks the gradients that a step is about to use."""
        if self._held is Held.WEIGHTED and self._marks is not None:
            self._fault = None
            self._audit(gradients)
        elif self._held is Held.SPENT:
            self._audit_late(gradients)
        if self._held in (Held.WEIGHTED, Held.SPENT):
            self._raise_fault()
        return Claim(self.weight, None if self._unscaled else self._scale)

    def end(self) -> None:
        """The step has used the gradients, and left them as they were."""
        marks = self._marks if self._held is Held.WEIGHTED else None
        self._reset()
        if marks is not None:
            self._held, self._marks = Held.SPENT, marks

    def discard(self, zeroed: bool) -> None:
        self._reset()
        if zeroed:
            # Spares the next backward pass a scan for stray gradients.
            self._held, self._marks = Held.ZEROS, Marks(self.gradients())

    def _reset(self) -> None:
        self.weight = self._scale = self._held = self._marks = self._fault = None
        self.calls = 0
        self._announced = self._seen = self._unscaled = False

    def _mark(self, marks: Marks) -> None:
        self._held, self._marks = Held.WEIGHTED, marks
        self._announced = self._seen = False
        if self._marks.witness is not None:
            self._listen(self.tensors[self._marks.witness])

    def _audit(self, gradients: Gradients) -> None:
        """Judges the gradients at a moment when no backward pass is unaccounted for."""
        marks = self._marks
        if marks is not None and self._held is not Held.SPENT and marks.all_same(gradients):
            return
        if all(map(is_clear, gradients)):
            self._reset()
        elif marks is not None and self._held is Held.WEIGHTED:
            self._blame(_CHANGED, marks.first_changed(gradients))
        else:
            first = next(i for i, gradient in enumerate(gradients) if not is_clear(gradient))
            reused = marks is not None and self._held is Held.SPENT and marks.survivors(gradients)
            self._blame(_REUSED if reused else _STRAY, first)
            if not reused:
                self._held = None

    def _audit_late(self, gradients: Gradients) -> None:
        """Judges the marked gradients after a backward pass that nobody announced."""
        marks = self._marks
        if marks is None or self._seen or self._held is Held.ZEROS or self._announced:
            return
        survivors = marks.survivors(gradients)
        if self._held is Held.WEIGHTED:
            if marks.witness is not None and not survivors:
                self._reset()
        elif used := [i for i in survivors if not is_clear(gradients[i])]:
            self._blame(_REUSED, used[0])
        else:
            self._reset()

    def _before_backward(self) -> None:
        """The witness is about to be added to: the last chance to see what became of it."""
        marks = self._marks
        if self._announced or self._seen or marks is None or self._held is Held.ZEROS:
            return
        if marks.witness is None:
            return
        gradients = self.gradients()
        same = marks.same(gradients, marks.witness)
        if not same and is_clear(gradients[marks.witness]):
            # This backward pass may have reached others already, but what it has not must be clear.
            left = (i for i in marks.survivors(gradients) if marks.same(gradients, i))
            if (kept := next((i for i in left if not is_clear(gradients[i])), None)) is None:
                self._reset()
            else:
                self._seen = True
                self._blame(_CHANGED if self._held is Held.WEIGHTED else _REUSED, kept)
        elif self._held is Held.WEIGHTED:
            self._seen = True
            lost = marks.first_lost(gradients) if same else marks.witness
            if lost is not None:
                self._blame(_CHANGED, lost)
        elif not is_clear(gradients[marks.witness]):
            self._seen = True
            self._blame(_REUSED, marks.witness)

    def _listen(self, tensor: torch.Tensor) -> None:
        if self._hook is not None:
            if self._hook[0] is tensor:
                return
            self._hook[1]()
        self._hook = None
        if tensor.requires_grad:
            handle = tensor.register_hook(_Listener(self))  # type: ignore[no-untyped-call]
            self._hook = tensor, weakref.finalize(self, handle.remove)

    def _blame(self, message: str, number: int) -> None:
        self._fault = message.format(self.items[number].name)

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
            window._before_backward()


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
