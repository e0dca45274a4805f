"""Updating each parameter during the backward pass, and freeing its gradient at once."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from gradweld.errors import NonFiniteError, RecipeError
from gradweld.ir import node as ir
from gradweld.launch.item import Inputs
from gradweld.launch.result import Result
from gradweld.launch.run import Run
from gradweld.launch.tally import Tally
from gradweld.plan import guard
from gradweld.step import binding
from gradweld.step import gradients as sources
from gradweld.step.interrupts import uninterrupted
from gradweld.step.roster import Roster
from gradweld.step.state import Slot
from gradweld.trace.frame import Phase

# The handle of each parameter's hook. An optimizer that was replaced may live on in a scheduler.
_hooked: Any = WeakIdKeyDictionary()


def refuse_unfit(roster: Roster) -> None:
    """Refuses whatever needs all the gradients before the first update."""
    reason = None
    peers = roster.peers
    if not peers.alone or peers.wrappers.replicas is not None or not peers.known:
        reason = (
            "DDP, FSDP2 and pipelines finish a gradient only later, across ranks "
            '(in a job of independent processes, pass group="local")'
        )
    elif roster.settings.dynamic is not None:
        reason = "a dynamic loss scale must skip the whole step when any gradient overflows"
    for slot in {slot.signature: slot for slot in roster.slots}.values():
        if slot.partner is not None:
            reason = f"fast_weights updates {slot.name} only after {slot.partner.name}"
        for node in ir.walk(roster.programs.program(slot.signature, Phase()).roots):
            if node.op == "total" and node.attr != guard.NORM:
                transform = roster.recipe.transforms[node.attr.key[0]]
                reason = f'{transform!r} reduces over all tensors (clip_norm has per="tensor")'
    if reason:
        raise RecipeError(
            f"update_in_backward=True cannot wait for all the gradients, but {reason}"
        )


@dataclass
class Partial:
    """What the hooks have done since the last `step()`."""

    phase: Phase
    inputs: Inputs
    # As it was before any parameter was updated.
    tally: Tally
    written: set[int] = field(default_factory=set)
    # Those whose gradient the guard threw away.
    dropped: set[int] = field(default_factory=set)
    direct: bool = False
    holding: bool = False
    deferred: bool = False
    results: list[Callable[[], Result]] = field(default_factory=list)

    @property
    def done(self) -> set[int]:
        """What `step()` must leave alone. Once any parameter is written the call counts, so what
        `accumulate` holds for a dropped one is due with the others."""
        return self.written or self.dropped


class Hooks:
    def __init__(self, roster: Roster, begin: Callable[[], Partial]) -> None:
        self.partial: Partial | None = None
        self._roster = roster
        # Weak, since the engine owns this object, and its end must take the hooks away.
        self._begin = weakref.WeakMethod(begin)
        self._handles: dict[int, Any] = {}
        # Autograd has a thread for each device.
        self._lock = threading.Lock()
        weakref.finalize(self, _remove, self._handles)

    def attach(self) -> None:
        """Hooks the parameters that are not hooked yet. `step()` updates any that are missed."""
        for slot in self._roster.slots:
            if slot.tensor.requires_grad and slot.number not in self._handles:
                tensor: Any = slot.tensor
                if tensor in _hooked:
                    _hooked[tensor].remove()
                hook = _Hook(weakref.ref(self), slot.number)
                handle = tensor.register_post_accumulate_grad_hook(hook)
                self._handles[slot.number] = _hooked[tensor] = handle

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
        with self._lock, np.errstate(all="ignore"):
            begin: Any = self._begin()
            partial = self.partial or begin()
            slot = self._roster.slots[number]
            (gradient,) = sources.densified([slot.tensor.grad])
            if number in partial.written or number in partial.dropped:
                raise RecipeError(f"{slot.name} got a second gradient. {_SECOND_PASS}")
            if gradient is None:
                return
            run = self._bound_run(slot, gradient, partial.phase)
            try:
                self._run(run, slot, partial)
            finally:
                run.memory.release()
            binding.deliver(self._roster, run)

    def _run(self, run: Run, slot: Slot, partial: Partial) -> None:
        settings = self._roster.settings
        finite = run.measure(partial.inputs, replace(partial.tally), settings.guarded)
        if not finite and settings.nonfinite == "raise":
            raise NonFiniteError(
                f"the gradient of {slot.name} is not finite. It is unchanged, but "
                f"{len(partial.written)} parameters were already updated in this backward pass"
            )
        with uninterrupted():
            if finite:
                run.write()
                holds = self._roster.recipe.holder in slot.member.chain
                partial.direct |= not holds
                partial.holding |= holds
            partial.results.append(run.result())
            partial.deferred |= run.space.deferred
            (partial.written if finite else partial.dropped).add(slot.number)
            # Only now, so that an error before the first write leaves no window to close.
            self.partial = partial
            slot.tensor.grad = None

    def _bound_run(self, slot: Slot, gradient: torch.Tensor, phase: Phase) -> Run:
        runs = self._roster.runs.setdefault(("in backward", phase), {})
        gradients: Any = {slot.number: gradient}
        run: Run | None = runs.get(slot.number)
        if run is None or not run.memory.bind(gradients):
            run = runs[slot.number] = binding.bound_run(self._roster, phase, [slot], gradients)
        return run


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


def _remove(handles: dict[int, Any]) -> None:
    for handle in handles.values():
        handle.remove()
