"""The tensors of a run, checked on every step, and the table of their raw pointers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gradweld.errors import RecipeError
from gradweld.ir.node import Node
from gradweld.ir.program import GRADIENT, PARTNER, WEIGHT
from gradweld.launch import layout
from gradweld.launch.batch import Batch
from gradweld.launch.item import Item
from gradweld.launch.layout import Strides
from gradweld.launch.watch import Watch

Gradients = Sequence[torch.Tensor | None]


class _Staged(NamedTuple):
    """A tensor that lies otherwise than its kernel walks, and is copied for the step."""

    place: int
    strides: Strides
    written: bool


class Memory:
    """One list of all tensors: for each batch and each of its streams, one for every item."""

    def __init__(self, batches: Sequence[Batch], gradients: Gradients) -> None:
        self.starts: dict[Batch, dict[str | Node, int]] = {batch: {} for batch in batches}
        self.tensors: list[Any] = []
        self._columns: list[Callable[[Gradients], Any]] = []
        self._owners: list[tuple[Item, str]] = []
        self._staged: list[_Staged] = []
        self._originals: list[torch.Tensor] = []
        for batch in batches:
            for name in batch.plan.streams:
                self.starts[batch][name] = len(self._owners)
                self._columns.append(_column(batch.items, name))
                self._owners += [(item, name) for item in batch.items]
        # The results of calls come last, and exist only during a step.
        size = len(self._owners)
        for batch in batches:
            for call in (call for each in batch.plan.rounds for call in each.calls):
                self.starts[batch][call] = size
                size += len(batch.items)
        self._room = [None] * (size - len(self._owners))
        self.pointers = np.zeros(size, np.int64)
        self.address: int = self.pointers.ctypes.data
        self._last: list[int] = []

        tensors = self._gather(gradients)
        self._watch = Watch(tensors)
        # Gradients move on every step. When the others move, they are checked anew.
        self._lasting = np.flatnonzero(
            [name not in (GRADIENT, PARTNER) for _, name in self._owners]
        )
        self._checked = np.full(len(self._lasting), -1)
        self._filled = np.array([tensor.numel() > 0 for tensor in tensors], bool)
        for batch in batches:
            if batch.backend != "torch":
                self._plan_copies(batch, tensors)

    def bind(self, gradients: Gradients) -> bool:
        """Takes this step's tensors, or says that they no longer fit."""
        try:
            tensors = self._gather(gradients)
        except KeyError:
            return False
        if not self._watch.holds(tensors):
            return False
        pointers = list(map(torch.Tensor.data_ptr, tensors))
        if pointers != self._last:
            self._check(tensors, np.array(pointers, np.int64))
            self.pointers[: len(pointers)] = self._last = pointers
        self._originals = [tensors[staged.place] for staged in self._staged]
        self.tensors = tensors + self._room
        for staged in self._staged:
            self.put(staged.place, layout.copy_as(tensors[staged.place], staged.strides))
        return True

    def put(self, place: int, tensor: torch.Tensor) -> None:
        self.tensors[place] = tensor
        self.pointers[place] = tensor.data_ptr()

    def copy_back(self) -> None:
        for staged, original in zip(self._staged, self._originals, strict=True):
            if staged.written:
                original.copy_(self.tensors[staged.place])

    def refresh_partners(self) -> None:
        """Copies again the partners that were staged, now that their weights are written."""
        for staged, original in zip(self._staged, self._originals, strict=True):
            if self._owners[staged.place][1] == PARTNER:
                self.tensors[staged.place].copy_(original)

    def release(self) -> None:
        """Lets go of the gradients, so that `zero_grad` frees them."""
        self.tensors, self._originals = [], []

    def _gather(self, gradients: Gradients) -> list[Any]:
        tensors: list[Any] = []
        for column in self._columns:
            tensors += column(gradients)
        return tensors

    def _plan_copies(self, batch: Batch, tensors: list[torch.Tensor]) -> None:
        written = {name for name, _ in batch.plan.program.stores}
        for i, item in enumerate(batch.items):
            strides = layout.dense(item.tensor)
            for name in batch.plan.streams:
                place = self.starts[batch][name] + i
                if not layout.lies_as(tensors[place], strides):
                    self._staged.append(_Staged(place, strides, name in written))

    def _check(self, tensors: list[torch.Tensor], pointers: np.ndarray) -> None:
        missing = np.flatnonzero((pointers == 0) & self._filled).tolist()
        moved = not np.array_equal(pointers[self._lasting], self._checked)
        lasting = self._lasting.tolist() if moved else []
        for i in missing + [i for i in lasting if _outruns_storage(tensors[i])]:
            raise RecipeError(f"{self._describe(i)} has no memory: its storage was freed or shrunk")
        layout.refuse_overlap([tensors[i] for i in lasting], lambda i: self._describe(lasting[i]))
        self._checked = pointers[self._lasting]

    def _describe(self, place: int) -> str:
        item, name = self._owners[place]
        return item.name if name == WEIGHT else f"{name} of {item.name}"


def _column(items: Sequence[Item], name: str) -> Callable[[Gradients], Any]:
    if name == GRADIENT:
        numbers = [item.number for item in items]
        return lambda gradients: map(gradients.__getitem__, numbers)
    if name in (WEIGHT, PARTNER):
        tensors = [item.stream(name) for item in items]
        return lambda _: tensors
    states, get = [item.state for item in items], operator.itemgetter(name)
    return lambda _: map(get, states)


def _outruns_storage(tensor: torch.Tensor) -> bool:
    end = int(tensor.storage_offset()) * tensor.element_size() + layout.span(tensor)
    return tensor.numel() > 0 and end > tensor.untyped_storage().nbytes()
