"""The tensors of a run, checked on every step, and the table of their raw pointers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gradweld.errors import RecipeError
from gradweld.ir.node import Node
from gradweld.ir.program import GRADIENT, PARTNER, PARTNER_REST, WEIGHT
from gradweld.launch import layout
from gradweld.launch.batch import Batch
from gradweld.launch.item import Item
from gradweld.launch.layout import Strides
from gradweld.launch.spaces import Device
from gradweld.launch.watch import watch
from gradweld.plan.codecs import is_blocked
from gradweld.ranks import shards

Gradients = Sequence[torch.Tensor | None]

_READ_ONLY = (GRADIENT, PARTNER, PARTNER_REST)


class _Staged(NamedTuple):
    """A tensor that lies otherwise than its kernel walks, and is copied for the step."""

    place: int
    strides: Strides
    written: bool


class Memory:
    """One list of all tensors: the gradients, the weights, the state, then the results of calls.

    Whoever puts another tensor in an item's state must drop this object.
    """

    def __init__(self, batches: Sequence[Batch], gradients: Gradients) -> None:
        self.starts: dict[Batch, dict[str | Node, int]] = {batch: {} for batch in batches}
        self.tensors: list[Any] = []
        self._owners: list[tuple[Item, str]] = []
        self._uploads: dict[torch.device, tuple[bytes, torch.Tensor]] = {}
        self._staged: list[_Staged] = []
        self._originals: list[torch.Tensor] = []
        self._first_weight = self._add(batches, lambda name: name == GRADIENT)
        self._first_state = self._add(batches, lambda name: name in (WEIGHT, PARTNER))
        size = self._add(batches, lambda name: name not in (GRADIENT, WEIGHT, PARTNER))
        for batch in batches:
            for call in (call for each in batch.plan.rounds for call in each.calls):
                self.starts[batch][call] = size
                size += len(batch.items)
        self._room = [None] * (size - len(self._owners))
        self.pointers = np.zeros(size, np.int64)
        self.address: int = self.pointers.ctypes.data

        self._numbers = [item.number for item, _ in self._owners[: self._first_weight]]
        lasting = [item.stream(name) for item, name in self._owners[self._first_weight :]]
        split = self._first_state - self._first_weight
        self._weights, self._states = lasting[:split], list(map(shards.local, lasting[split:]))
        self._sharded = any(map(shards.is_distributed, self._weights))
        given = self._given(gradients)
        tensors = given + self._states
        self._check_writable(tensors)
        self._watch = watch(given, self._states)
        self._places = self._watch.pointers[self._first_weight :].tobytes()
        for batch in batches:
            if batch.backend != "torch":
                self._plan_copies(batch, tensors)
        in_torch = any(batch.backend == "torch" or batch.plan.exports for batch in batches)
        self._in_torch = bool(in_torch or self._staged or self._room)

    def bind(self, gradients: Gradients) -> bool:
        """Takes this step's tensors, or says that they no longer fit."""
        given, pointers = self._given(gradients), self._watch.pointers
        # Gradients move on every step. Anything else that has moved needs a closer look.
        if not self._watch.holds(given) or pointers[self._first_weight :].tobytes() != self._places:
            return False
        self.pointers[: len(pointers)] = pointers
        # Compiled kernels need only the pointers, and the gradients kept alive.
        self.tensors = tensors = given + self._states + self._room if self._in_torch else given
        self._originals = [tensors[staged.place] for staged in self._staged]
        for staged in self._staged:
            self.put(staged.place, layout.copy_as(tensors[staged.place], staged.strides))
        return True

    def pointers_on(self, space: Device) -> torch.Tensor:
        """The pointer table on a device, uploaded again only if it has changed."""
        current = self.pointers.tobytes()
        if self._uploads.get(space.device, (None,))[0] != current:
            self._uploads[space.device] = current, space.lift(self.pointers)
        return self._uploads[space.device][1]

    def put(self, place: int, tensor: torch.Tensor) -> None:
        self.tensors[place] = tensor
        self.pointers[place] = tensor.data_ptr()

    def copy_back(self) -> None:
        for staged, original in zip(self._staged, self._originals, strict=True):
            if staged.written:
                original.detach().copy_(self.tensors[staged.place])

    def refresh_partners(self) -> None:
        """Copies again the partners that were staged, now that their weights are written."""
        for staged, original in zip(self._staged, self._originals, strict=True):
            if self._owners[staged.place][1] in (PARTNER, PARTNER_REST):
                self.tensors[staged.place].copy_(original.detach())

    def release(self) -> None:
        self.tensors, self._originals = [], []

    def _add(self, batches: Sequence[Batch], wanted: Callable[[str], bool]) -> int:
        for batch in batches:
            for name in filter(wanted, batch.plan.streams):
                self.starts[batch][name] = len(self._owners)
                self._owners += [(item, name) for item in batch.items]
        return len(self._owners)

    def _given(self, gradients: Gradients) -> list[Any]:
        weights = self._weights
        if self._sharded:
            # FSDP2 may give a parameter another local tensor.
            weights = shards.locals_of(weights)
        return [*map(gradients.__getitem__, self._numbers), *weights]

    def _plan_copies(self, batch: Batch, tensors: list[torch.Tensor]) -> None:
        written = {name for name, _ in batch.plan.program.stores}
        for i, item in enumerate(batch.items):
            strides = layout.dense(item.local)
            for name in batch.plan.streams:
                place = self.starts[batch][name] + i
                if not (is_blocked(name) or layout.lies_as(tensors[place], strides)):
                    self._staged.append(_Staged(place, strides, name in written))

    def _check_writable(self, tensors: list[torch.Tensor]) -> None:
        for i in (i for i, tensor in enumerate(tensors) if layout.outruns_storage(tensor)):
            raise RecipeError(f"{self._describe(i)} has no memory: its storage was freed or shrunk")
        places = [i for i, (_, name) in enumerate(self._owners) if name not in _READ_ONLY]
        places = [*range(read := self._first_weight), *places]
        layout.refuse_overlap(
            [tensors[i] for i in places], lambda i: self._describe(places[i]), read
        )

    def _describe(self, place: int) -> str:
        item, name = self._owners[place]
        return item.name if name == WEIGHT else f"{name} of {item.name}"
