"""Gradients that one optimizer's weighted or scaled backward pass leaves with another optimizer.

They are in the first optimizer's units, so the second borrows its weight and its loss scale.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradweld.errors import RecipeError
from gradweld.gradients.hooks import TensorHooks
from gradweld.gradients.tamper import Gradients, GradSnapshot, is_clear, is_nonzero_later
from gradweld.params.table import ParamTable
from gradweld.tensors import dtensor

_grad = operator.attrgetter("grad")

_INTRODUCTION = "another optimizer's weighted or scaled backward pass gave this one its gradients"
_EDITED = (
    "and they have changed since. Call unscale() on the optimizer that ran the pass before any "
    "other code touches them, or clear them if they are not wanted"
)
_MIXED = (
    "on top of gradients that it had in other units. Call zero_grad() on it before that pass, "
    "or keep the pass away from it with opt.backward(..., inputs=)"
)
_UNFINISHED = "but that pass has failed, or is still running. Call zero_grad() on every optimizer"


@dataclass(eq=False)
class Passes:
    """The backward passes of one window. Its units outlive it here, for other optimizers."""

    table: ParamTable
    loss_scale: float
    # This rank's weight so far.
    weight: Any = None
    # The mean weight over the replicas, once a step or `unscale()` has exchanged it.
    mean_weight: Any = None

    def overflowed(self) -> None:
        self.table.progress.back_off(self.table.settings.dynamic, self.loss_scale)


class Borrowed:
    """What other optimizers' passes have left in the gradients of one optimizer."""

    # The last window that reached them. None while they are the optimizer's own.
    source: Passes | None
    # They were made the true gradient, so other code may edit them.
    is_true: bool

    def __init__(self, tensors: Callable[[], Sequence[torch.Tensor]], average: bool | None) -> None:
        """`average` is the optimizer's own setting, or None if it is one of torch's."""
        self.tensors = tensors
        self.average = average
        # The thread that last used the optimizer, and the last pass through its own `scale`.
        self.thread = threading.get_ident()
        self.own_pass: int | None = None
        self._hook = TensorHooks(self._on_backward)
        self._watched: Sequence[torch.Tensor] = ()
        # The pass that is running, if any, and the gradients' identities and versions before it.
        self._running: Passes | None = None
        self._marks: list[Any] = []
        self._nonzero: list[torch.Tensor] = []
        # A window, and its weight when these gradients were last cleared inside it.
        self._cleared: tuple[Passes | None, Any] = None, None
        self.source = None
        self.reset()

    @property
    def is_idle(self) -> bool:
        return self.source is None and self._running is None

    @property
    def weight(self) -> Any:
        """That of all passes since the gradients were cleared, whether each reached them or not."""
        if self.source is None or self.source.weight is None:
            return None
        return self.source.weight + self.offset

    @property
    def is_plain(self) -> bool:
        """Whether every window was one pass of weight 1 without a scale, as `loss.backward()` is."""
        if self.source is None:
            return True
        weight = self.source.weight
        if weight is not None and self._cleared[0] is self.source:
            weight = weight - self._cleared[1]
        is_one = weight is None or (isinstance(weight, float) and weight == 1)
        return self._was_plain and is_one and self.source.loss_scale == 1

    def reset(self) -> None:
        if self.source is not None and self.source.weight is not None:
            self._cleared = self.source, self.source.weight
        self.source = self._running = None
        # The weight of earlier windows, less what this one had before the gradients were cleared.
        self.offset: Any = 0.0
        self.windows = 0
        self.is_true = self._used = self._seen = False
        self._was_plain = True
        self._snapshot: GradSnapshot | None = None
        self._fault: str | None = None
        self._earlier: list[torch.Tensor] = []

    def before_pass(self, passes: Passes) -> None:
        self.catch_up()
        gradients = list(map(_grad, self.tensors()))
        if (marks := _marks(gradients)) != self._marks:
            # A gradient that was zeroed in place cannot be told from an old one after the pass.
            present = [gradient for gradient in gradients if gradient is not None]
            self._marks, self._nonzero = marks, list(map(is_nonzero_later, present[-4:]))
        self._running = passes

    def after_pass(self, reached: Callable[[Borrowed], bool] = lambda _: True) -> bool:
        """True if the pass has changed these gradients. `reached` may deny that it was the pass."""
        passes, self._running, tensors = self._running, None, list(self.tensors())
        gradients = list(map(_grad, tensors))
        if passes is None or _marks(gradients) == self._marks or not reached(self):
            return False
        if self.source is None:
            self._earlier = self._nonzero
            self.offset = -self._cleared[1] if self._cleared[0] is passes else 0.0
        elif self._used or self.is_true or passes.loss_scale != self.source.loss_scale:
            self._fault, self.is_true = _MIXED, False
        if self.source is not passes:
            if self.source is not None:
                self._was_plain, self.offset = self.is_plain, _or_zero(self.weight)
            self.source, self.windows = passes, self.windows + 1
        self._watched, self._snapshot = tensors, GradSnapshot(gradients, bucketed=True)
        sampled = [] if self._snapshot.sampled is None else [tensors[self._snapshot.sampled]]
        self._hook.move_to(sampled)
        # FSDP2 fills `.grad` without the hook.
        self._seen = any(map(dtensor.is_distributed, sampled))
        return True

    def catch_up(self) -> None:
        """Notices what other code has done to the gradients since the last pass."""
        if self._running is not None and self.after_pass():
            self._fault = _UNFINISHED
        if (snapshot := self._snapshot) is None:
            return
        gradients = list(map(_grad, self._watched))
        changed = [i for i in range(len(gradients)) if not snapshot.same(gradients, i)]
        if not changed:
            return
        edited = [i for i in changed if not is_clear(gradients[i])]
        any_left = not all(is_clear(gradients[i]) for i in snapshot.still_there(gradients))
        # A new gradient that no backward pass has made was computed from the old one.
        if not any_left and (self._seen or snapshot.sampled not in edited):
            self.reset()
        elif edited and not self.is_true:
            self._fault = self._fault or _EDITED

    def problem(self) -> str | None:
        """Why the true gradient cannot be had. Call `catch_up` first."""
        return self._fault or (_MIXED if any(self._earlier) else None)

    def check(self) -> bool:
        """Whether a step must use the borrowed units. It raises if they are not known."""
        self.catch_up()
        problem = self.problem()
        if self.is_plain and (problem or self.windows != 1):
            return False
        if problem:
            raise RecipeError(f"{_INTRODUCTION}, {problem}")
        return True

    def end(self) -> None:
        """A step has used the gradients."""
        if self.is_true or self.is_plain:
            self.reset()
        else:
            self._used = True

    def _on_backward(self) -> None:
        """A pass is about to add to the sampled gradient, which may have been zeroed in place."""
        snapshot = self._snapshot
        if self._running is not None or snapshot is None or snapshot.sampled is None:
            return
        self._seen, gradients = True, list(map(_grad, self._watched))
        if not snapshot.same(gradients, snapshot.sampled) and is_clear(gradients[snapshot.sampled]):
            untouched = (i for i in snapshot.still_there(gradients) if snapshot.same(gradients, i))
            if all(is_clear(gradients[i]) for i in untouched):
                self.reset()


def _marks(gradients: Gradients) -> list[Any]:
    return [*map(id, gradients), *[g._version for g in gradients if g is not None]]


def _or_zero(weight: Any) -> Any:
    return 0.0 if weight is None else weight
