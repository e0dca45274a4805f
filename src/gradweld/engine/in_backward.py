"""Updating each parameter during the backward pass, and freeing its gradient at once."""

from __future__ import annotations

import math
import threading
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from gradweld.compiler.ir import node as ir
from gradweld.compiler.plan import guard
from gradweld.compiler.trace.frame import Variant
from gradweld.engine.backward import SECOND_PASS
from gradweld.engine.buckets import buckets
from gradweld.engine.observer import BegunStep, Observer, StepCall
from gradweld.engine.repeats import Repeats
from gradweld.engine.step import Engine, release
from gradweld.engine.updating import take_over, updating
from gradweld.errors import NonFiniteError, RecipeError
from gradweld.interop import cuda
from gradweld.interop.autograd import after_backward
from gradweld.interop.signals import uninterrupted
from gradweld.interop.tensors import sharing
from gradweld.runtime.execute.captured import refusal
from gradweld.runtime.execute.executor import Executor


def _obstacle(engine: Engine) -> str | None:
    """What needs all the gradients before the first update, if anything does."""
    reason, table, topology = None, engine.table, engine.team.topology
    if not topology.alone or topology.wrappers.replicas is not None or not topology.known:
        reason = (
            "DDP, FSDP2 and pipelines finish a gradient only later, across ranks "
            '(in a job of independent processes, pass group="local")'
        )
    elif table.settings.dynamic is not None:
        reason = "a dynamic loss scale must skip the whole step when any gradient overflows"
    for param in {id(param.signature): param for param in table.params}.values():
        for node in ir.walk(engine.store.traces.of(Variant()).programs[param.signature][0].roots):
            if node.op == "call" and node.attr.joint:
                reason = f"{node.attr.name} may look at all its parameters at once"
            if node.op == "call" and node.attr.together:
                rule = table.groups[param.group].definition.__name__
                reason = f"{rule} takes {param.name} together with others"
            if node.op == "total" and node.attr != guard.NORM:
                transform = table.recipe.transforms[node.attr.key[0]]
                reason = f"{transform!r} reduces over all tensors"
                if "per" in transform.arguments:
                    reason += '. Give it per="tensor"'
    for skip in table.recipe.skips.values():
        reason = f"{skip!r} decides for the whole step"
    return reason


class _Waiting(NamedTuple):
    """The gradients of one bucket that have arrived. They stay in `.grad` until it runs."""

    step: BegunStep
    bucket: range
    numbers: set[int]


class InBackward(Observer):
    def __init__(self, engine: Engine) -> None:
        # Weak, since the engine owns this object, and its end must take the hooks away.
        self._engine: Engine = weakref.proxy(engine)
        self._table = engine.table
        self._handles: dict[torch.Tensor, Any] = {}
        self._is_always = engine.table.settings.always_in_backward
        self._is_paused = False
        self._waiting: _Waiting | None = None
        # Each parameter's bucket, and the table's version when they were found.
        self._buckets: list[range] = []
        self._bucketed_at = -1
        # The buckets that this step has opened. Each runs once, so a latecomer is updated alone.
        self._opened: set[range] = set()
        self._repeats = Repeats()
        # Autograd has a thread for each device.
        self._lock = threading.RLock()
        weakref.finalize(self, _remove, self._handles)

    def relisted(self) -> None:
        """Hooks the parameters anew. `step()` updates any that are missed."""
        if (reason := _obstacle(self._engine)) and self._is_always:
            raise RecipeError(
                f"update_in_backward=True cannot wait for all the gradients, but {reason}"
            )
        _remove(self._handles)
        if self._is_paused or reason:
            return
        tensors: list[Any] = self._table.tensors
        take_over(tensors)
        for number, tensor in enumerate(tensors):
            if tensor.requires_grad:
                hook = _Hook(weakref.ref(self), number)
                self._handles[tensor] = tensor.register_post_accumulate_grad_hook(hook)
                updating[tensor] = weakref.ref(self)

    def pause(self) -> None:
        self._is_paused = True
        _remove(self._handles)

    def written(self, call: StepCall, applied: bool | torch.Tensor) -> None:
        # The loop may have no `zero_grad()`, so what the hooks have left must go now.
        for tensor in self._table.tensors if self._is_paused else self._repeats.end_step():
            tensor.grad = None
        self._opened = set()
        if self._is_paused:
            # A step shows that no newer optimizer has replaced this one.
            self._is_paused = False
            self.relisted()

    def update(self, number: int) -> None:
        if not (self._is_always or (self._engine.is_in_only_pass and not cuda.is_capturing())):
            return
        with self._lock:
            param, waiting = self._table.params[number], self._waiting
            if self._repeats.must_wait(param.tensor):
                return
            step = waiting.step if waiting else self._engine.begun or self._begin()
            is_waiting = waiting is not None and number in waiting.numbers
            if is_waiting or number in step.written or number in step.dropped:
                raise RecipeError(f"{param.name} got a second gradient. {SECOND_PASS}{_OR_ELSE}")
            if param.tensor.grad is None:
                return
            if self._bucketed_at != self._table.version.number:
                self._buckets, self._bucketed_at = buckets(self._table), self._table.version.number
            bucket = self._buckets[number]
            is_open = waiting is not None and waiting.bucket == bucket
            is_late = bucket in self._opened and not is_open
            # Only on one stream are a bucket's gradients sure to be ready when it runs.
            if len(bucket) == 1 or is_late or cuda.is_on_side_stream(param.tensor):
                self._update(_Waiting(step, range(number, number + 1), {number}))
                return
            if waiting is None or not is_open:
                self._flush(waiting, failed=False)
                waiting = self._waiting = _Waiting(step, bucket, set())
                self._opened.add(bucket)
                after_backward(partial(self._flush, waiting))
            waiting.numbers.add(number)
            if len(waiting.numbers) == len(bucket):
                self._flush(waiting, failed=False)

    def _begin(self) -> BegunStep:
        engine, self._opened = self._engine, set()
        engine.refuse_if_swapped("a backward pass that updates")
        if cuda.is_capturing():
            raise refusal("update_in_backward=True", "Turn that off")
        engine.peers.find()
        engine.refresh(advance=True)
        return BegunStep(engine.variant(fresh=True), engine.window.for_running_pass())

    def _flush(self, waiting: _Waiting | None, failed: bool) -> None:
        with self._lock:
            if waiting is not None and waiting is self._waiting:
                self._waiting = None
                if not failed:
                    self._update(waiting)

    def _update(self, waiting: _Waiting) -> None:
        engine, table, (step, bucket, numbers) = self._engine, self._table, waiting
        gradients = [table.tensors[n].grad if n in numbers else None for n in bucket]
        call = StepCall(step.variant, step.scale, gradients, bucket.start)
        try:
            with sharing.held():
                engine.store.check_tensors(bucket.start, bucket.stop)
                engine.bind(call)
                call.executors[0].measure(call.scale, 1, None)
                with uninterrupted():
                    engine.write(call)
                    self._conclude(step, numbers, call.executors[0])
                engine.deliver(call)
        finally:
            release(call)

    def _conclude(self, step: BegunStep, numbers: set[int], executor: Executor) -> None:
        settings = self._table.settings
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
        self._engine.begun = step
        for number in numbers:
            self._table.tensors[number].grad = None


_OR_ELSE = (
    ". If a torch optimizer has taken this one's place, delete this one and its scheduler. If a "
    "reentrant checkpoint shares the weight, pass use_reentrant=False"
)


@dataclass
class _Hook:
    hooks: weakref.ref[InBackward]
    number: int
    __torch_unserializable__ = True

    def __call__(self, _: torch.Tensor) -> None:
        if (hooks := self.hooks()) is not None:
            hooks.update(self.number)


def _remove(handles: dict[torch.Tensor, Any]) -> None:
    for tensor, handle in handles.items():
        handle.remove()
        updating.pop(tensor, None)
    handles.clear()
