"""Finding out which other optimizers a weighted or scaled backward pass reaches.

It compares their gradients before and after the pass. Autograd's graph would take longer to walk,
and does not show what lies inside a reentrant checkpoint.
"""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from gradweld.engine.gradients.borrowed import Borrowed
from gradweld.engine.gradients.passes import Passes, clock, is_one, multiply
from gradweld.engine.gradients.tamper import Gradients, nonzero_later
from gradweld.interop import torch_private

_grad = operator.attrgetter("grad")

# The passes that are running, in any thread.
running: list[Pass] = []


class _Before(NamedTuple):
    tensors: Sequence[torch.Tensor]
    gradients: Gradients
    versions: list[int]
    # One of these is true if a gradient was left from before that is not in the lender's units.
    leftover: Sequence[Any]
    is_receiving: bool


class Pass:
    """One backward pass, from the node `root` if that is known."""

    def __init__(self, passes: Passes, weight: Any, root: Any, thread: int) -> None:
        """`weight` is None if it comes only afterwards. `thread` has asked for the pass."""
        self.passes, self.weight = passes, weight
        self.number = torch_private.backward_pass_number()
        self._root, self._thread = root, thread
        self._before: dict[Borrowed, _Before] = {}

    @property
    def is_plain(self) -> bool:
        return self.passes.loss_scale == 1 and is_one(self.weight)

    def begin(self, others: list[Borrowed]) -> None:
        passes = self.passes
        for other in others:
            # One that another thread uses for another model must be left to that thread.
            if other.lender is passes.progress or other.thread == self._thread:
                other.catch_up()
            other.expect(passes)
        passes.last_began = next(clock)
        _follow_loss_scale(others, passes)
        self._before = {other: self._look_at(other) for other in others}
        running.append(self)

    def end(self, failed: bool) -> None:
        if self not in running:
            return
        running.remove(self)
        for other, before in self._before.items():
            if places := self.changed(other):
                weighted = set(other.weighted)
                added_to = (before.tensors[i] for i in places if before.gradients[i] is not None)
                leftover = () if weighted.issuperset(added_to) else before.leftover
                other.receive(self.passes, [before.tensors[i] for i in places], leftover, failed)
            other.receiving -= before.is_receiving
        self._before, self._root = {}, None

    def changed(self, other: Borrowed) -> list[int]:
        """The places, among the optimizer's parameters, of the gradients that it has changed."""
        if (before := self._before.get(other)) is None:
            return []
        now = list(map(_grad, before.tensors))
        if all(map(operator.is_, now, before.gradients)):
            if not before.versions or _versions(now) == before.versions:
                return []
        if not self.leads_to(other):
            return []
        old = [i for i, gradient in enumerate(before.gradients) if gradient is not None]
        versions = zip(old, before.versions, _versions(before.gradients), strict=True)
        same = {
            i for i, was, version in versions if was == version and now[i] is before.gradients[i]
        }
        return [i for i, gradient in enumerate(now) if gradient is not None and i not in same]

    def leads_to(self, other: Borrowed) -> bool:
        """Whether this pass, and no other, is what changes the optimizer's gradients now.

        Another thread may be running one, and the loss may be a sum with only one scaled term.
        """
        if other not in self._before or other.own_pass == self.number >= 0:
            return False
        if other.lender is self.passes.progress or self._root is None:
            return True
        leaves, is_complete = self.graph
        if not leaves.isdisjoint(other.tensors()):
            return True
        return not is_complete and (other.thread == self._thread or threading.active_count() == 1)

    @functools.cached_property
    def graph(self) -> tuple[set[torch.Tensor], bool]:
        return leaves_below(self._root)

    def _look_at(self, other: Borrowed) -> _Before:
        tensors = other.tensors()
        gradients = list(map(_grad, tensors))
        leftover: Sequence[Any] = ()
        is_receiving = other.lender is self.passes.progress
        if versions := _versions(gradients):
            weighted = set(other.weighted)
            own = [t.grad for t in tensors if t not in weighted] if weighted else gradients
            # Of an optimizer that no pass has reached, a sample must do after the first time.
            leftover = nonzero_later(own, in_full=other.lender is not None or not other.was_read)
            other.was_read = True
        other.receiving += is_receiving
        return _Before(tensors, gradients, versions, leftover, is_receiving)


def leaves_below(root: Any) -> tuple[set[torch.Tensor], bool]:
    """A graph's leaves, and whether those are all: a custom function may run a pass of its own."""
    nodes = [] if root is None else [root]
    seen = {None, *nodes}
    for node in nodes:
        new = {below for below, _ in node.next_functions} - seen
        seen |= new
        nodes += new
    custom = [node for node in nodes if isinstance(node, BackwardCFunction)]
    leaves = (getattr(node, "variable", None) for node in set(nodes).difference(custom))
    return {leaf for leaf in leaves if leaf is not None}, not custom


def _follow_loss_scale(others: list[Borrowed], passes: Passes) -> None:
    """An optimizer that sums several windows must not mix the values of a dynamic scale."""
    done: set[torch.Tensor] = set()
    for other in others:
        if other.weighted and other.lender is passes.progress and not other.receiving:
            if other.loss_scale != passes.loss_scale and not (other.is_used or other.fault()):
                multiply(set(other.weighted) - done, passes.loss_scale / other.loss_scale)
                done.update(other.weighted)
                other.watch(other.weighted, passes.loss_scale)


def _versions(gradients: Gradients) -> list[int]:
    present = [g for g in gradients if g is not None]
    # FSDP2 adds to a shard directly, which leaves the DTensor's own version as it was.
    shards = torch_private.local_tensors(present)
    return list(map(operator.add, _versions_of(present), _versions_of(shards)))


def _versions_of(tensors: Sequence[torch.Tensor]) -> Sequence[int | None]:
    try:
        return torch_private.versions(tensors)
    except RuntimeError:
        # A tensor made in inference mode has no version, and no backward pass can add to it.
        return [0 if each.is_inference() else torch_private.version(each) for each in tensors]
