"""Updating each parameter during the backward pass, and freeing its gradient at once."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from gradweld.compiler.ir import node as ir
from gradweld.compiler.plan import guard
from gradweld.compiler.trace.frame import Variant
from gradweld.engine.buckets import buckets
from gradweld.engine.gradients import others
from gradweld.engine.gradients.borrowed import Borrowed
from gradweld.engine.outcome import Pending
from gradweld.errors import NonFiniteError, RecipeError
from gradweld.interop import cuda
from gradweld.interop.autograd import after_backward
from gradweld.params.table import ParamTable
from gradweld.runtime.execute.executor import Executor
from gradweld.runtime.scaling import GradientScale


def _refuse_unfit(table: ParamTable) -> None:
    """Refuses whatever needs all the gradients before the first update."""
    reason, topology = None, table.topology
    if not topology.alone or topology.wrappers.replicas is not None or not topology.known:
        reason = (
            "DDP, FSDP2 and pipelines finish a gradient only later, across ranks "
            '(in a job of independent processes, pass group="local")'
        )
    elif table.settings.dynamic is not None:
        reason = "a dynamic loss scale must skip the whole step when any gradient overflows"
    for param in {id(param.signature): param for param in table.params}.values():
        if param.partner is not None:
            rule = table.groups[param.group].definition.__name__
            reason = f"{rule} updates {param.name} only after {param.partner.name}"
        for node in ir.walk(table.traces.of(Variant()).programs[param.signature][0].roots):
            if node.op == "call" and node.attr.joint:
                reason = f"{node.attr.name} may look at all its parameters at once"
            if node.op == "total" and node.attr != guard.NORM:
                transform = table.recipe.transforms[node.attr.key[0]]
                reason = f"{transform!r} reduces over all tensors"
                if "per" in transform.arguments:
                    reason += '. Give it per="tensor"'
    if reason:
        raise RecipeError(
            f"update_in_backward=True cannot wait for all the gradients, but {reason}"
        )


@dataclass
class PartialStep:
    """What the hooks have done since the last `step()`."""

    variant: Variant
    scale: GradientScale
    executors: list[Executor] = field(default_factory=list)
    written: set[int] = field(default_factory=set)
    # Those whose gradient the guard threw away.
    dropped: set[int] = field(default_factory=set)
    # The buckets that have been opened. Each runs once, so a latecomer is updated alone.
    buckets: set[range] = field(default_factory=set)

    @property
    def done(self) -> set[int]:
        """The parameters that `step()` must leave alone.

        Once any is written the call counts. An accumulator's earlier gradients for a dropped one
        are then due with the others.
        """
        return self.written or self.dropped


class _Waiting(NamedTuple):
    """The gradients of one bucket that have arrived. They stay in `.grad` until it runs."""

    step: PartialStep
    bucket: range
    numbers: set[int]


class Hooks:
    def __init__(
        self,
        table: ParamTable,
        begin: Callable[[], tuple[Variant, GradientScale]],
        run: Callable[..., None],
        borrowed: Borrowed,
    ) -> None:
        """`begin` and `run` are methods of the engine, for a pass's first gradient and for each."""
        self.partial: PartialStep | None = None
        self._table, self._borrowed = table, borrowed
        # Weak, since the engine owns this object, and its end must take the hooks away.
        self._begin: Any = weakref.WeakMethod(begin)
        self._run: Any = weakref.WeakMethod(run)
        self._handles: dict[torch.Tensor, Any] = {}
        self._is_paused = False
        self._waiting: _Waiting | None = None
        # Autograd has a thread for each device.
        self._lock = threading.RLock()
        weakref.finalize(self, _remove, self._handles)

    def attach(self) -> None:
        """Hooks the parameters that are not hooked yet. `step()` updates any that are missed."""
        _refuse_unfit(self._table)
        others.listen_to_torch()
        pause = weakref.WeakMethod(self._pause)
        for param in () if self._is_paused else self._table.params:
            if param.tensor.requires_grad and param.tensor not in self._handles:
                tensor: Any = param.tensor
                others.take_over([tensor])
                hook = _Hook(weakref.ref(self), param.number)
                self._handles[tensor] = tensor.register_post_accumulate_grad_hook(hook)
                others.updating[tensor] = pause

    def renumber(self) -> None:
        """Hooks the parameters anew, after the table has listed them in another way."""
        _remove(self._handles)
        self.attach()

    def resume(self) -> None:
        """Called after a step, which shows that no newer optimizer has replaced this one."""
        if self._is_paused:
            self._is_paused = False
            # As the hooks would have done, since the loop may have no `zero_grad()`.
            for tensor in self._table.tensors:
                tensor.grad = None
            self.attach()

    def _pause(self) -> None:
        self._is_paused = True
        _remove(self._handles)

    def refuse_second_pass(self) -> None:
        if self.partial is not None:
            raise RecipeError(_SECOND_PASS)

    def refuse_saving(self) -> None:
        if self.partial is not None:
            raise RecipeError(
                "with update_in_backward=True the backward pass has updated the weights, but the "
                "update is not counted yet. Call step() first"
            )

    def update(self, number: int) -> None:
        with self._lock:
            waiting = self._waiting
            step = waiting.step if waiting else self.partial or self._first_gradient()
            param = self._table.params[number]
            is_waiting = waiting is not None and number in waiting.numbers
            if is_waiting or number in step.written or number in step.dropped:
                raise RecipeError(f"{param.name} got a second gradient. {_SECOND_PASS}")
            if param.tensor.grad is None:
                return
            cache = self._table.cache
            cache.buckets = cache.buckets or buckets(self._table)
            bucket = cache.buckets[number]
            is_open = waiting is not None and waiting.bucket == bucket
            is_late = bucket in step.buckets and not is_open
            # Only on one stream are a bucket's gradients sure to be ready when it runs.
            if len(bucket) == 1 or is_late or cuda.is_on_side_stream(param.tensor):
                self._update(_Waiting(step, range(number, number + 1), {number}))
                return
            if waiting is None or not is_open:
                self._flush(waiting, failed=False)
                waiting = self._waiting = _Waiting(step, bucket, set())
                step.buckets.add(bucket)
                after_backward(partial(self._flush, waiting))
            waiting.numbers.add(number)
            if len(waiting.numbers) == len(bucket):
                self._flush(waiting, failed=False)

    def _flush(self, waiting: _Waiting | None, failed: bool) -> None:
        with self._lock:
            if waiting is not None and waiting is self._waiting:
                self._waiting = None
                if not failed:
                    self._update(waiting)

    def _update(self, waiting: _Waiting) -> None:
        step, bucket, numbers = waiting
        gradients = [self._table.tensors[n].grad if n in numbers else None for n in bucket]
        conclude = partial(self._conclude, step, numbers)
        self._run()(step.variant, gradients, step.scale, conclude, first=bucket.start)

    def _first_gradient(self) -> PartialStep:
        step = PartialStep(*self._begin()())
        if step.scale.weight is None:
            others.borrow_in_backward(self._borrowed, step.scale)
        return step

    def _conclude(self, step: PartialStep, numbers: set[int], call: Pending) -> None:
        (executor,), settings = call.executors, self._table.settings
        # A bucket of several parameters is always asynchronous.
        finite = (
            executor.asynchronous or not settings.guarded or math.isfinite(executor.outcome()[0])
        )
        if not finite and settings.nonfinite == "raise":
            raise NonFiniteError(
                f"the gradient of {executor.params[0].name} is not finite. It is unchanged, but "
                f"{len(step.written)} parameters were already updated in this backward pass"
            )
        step.executors.append(executor)
        (step.written if finite else step.dropped).update(numbers)
        # Only now, so that an error before the first write leaves no window to close.
        self.partial = step
        for number in numbers:
            self._table.tensors[number].grad = None


_SECOND_PASS = (
    "With update_in_backward=True a window is one backward pass, and the last one has already "
    "updated the weights. Call step() after each; gw.accumulate(k) can sum several"
)


@dataclass
class _Hook:
    hooks: weakref.ref[Hooks]
    number: int
    __torch_unserializable__ = True

    def __call__(self, _: torch.Tensor) -> None:
        if (hooks := self.hooks()) is not None:
            hooks.update(self.number)


def _remove(handles: dict[torch.Tensor, Any]) -> None:
    for tensor, handle in handles.items():
        handle.remove()
        others.updating.pop(tensor, None)
    handles.clear()
