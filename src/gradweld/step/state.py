"""Each parameter's state: allocating it, and keeping it fit for the kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from gradweld.errors import RecipeError
from gradweld.ir.node import SCALAR
from gradweld.ir.program import State
from gradweld.launch import layout
from gradweld.launch.item import Item
from gradweld.plan import codecs, formats
from gradweld.ranks import shards
from gradweld.recipe.chain import Signature
from gradweld.recipe.resolve import Member
from gradweld.step import fitness, storage
from gradweld.step.arena import Arena
from gradweld.step.storage import Stored


@dataclass(eq=False)
class Slot(Item):
    """A trained parameter."""

    member: Member = field(kw_only=True)
    signature: Signature = field(init=False)


class Store:
    """Counters such as `step` are 0-d views into one fp64 table for each key, on the host, so
    that a step reads and advances thousands of them at once."""

    def __init__(self, size: int) -> None:
        self.counters: dict[str, npt.NDArray[np.float64]] = {}
        self._views: dict[tuple[str, int], torch.Tensor] = {}
        self._witness: tuple[torch.Tensor, int] | None = None
        self._size = size
        self._arena = Arena()

    def counters_moved(self) -> bool:
        """Whether a view has left its table, by `.data =` or `share_memory_()`.

        Such edits are made in a loop over all state, so one counter is enough to look at.
        """
        return self._witness is not None and self._witness[0].data_ptr() != self._witness[1]

    def conform(
        self, slot: Slot, wanted: Sequence[Stored], initial: Callable[[], dict[str, Any]]
    ) -> None:
        """Allocates what is missing, and moves the rest to the weight's device, type and layout."""
        held = slot.state
        if any(state.key not in held for state, _ in wanted):
            held = {**initial(), **held}
        new: dict[str, Any] = {}
        for stored in wanted:
            key = stored.state.key
            if stored.state.extent != SCALAR:
                new |= self.fitted(slot, stored, held)
            elif not self._is_counter(key, slot.number, held.get(key)):
                new[key] = self._counter(key, slot.number, self.fitted(slot, stored, held)[key])
        # A codec's own state has no meaning without it.
        companions = [*map(codecs.scale_key, new), *(key for key, _ in codecs.RESTS.values())]
        # Not through the dict's own methods: this is no outside change.
        for key in (key for key in companions if key not in new):
            dict.pop(slot.state, key, None)
        dict.update(slot.state, new)

    def fitted(
        self, slot: Slot, stored: Stored, source: Mapping[str, Any], copy: bool = False
    ) -> dict[str, Any]:
        """One state of this parameter, with its scales if any, from `source` or else zero.

        A counter comes as a float.
        """
        (state, dtype), weight = stored, slot.tensor
        key, shape, value = state.key, shape_of(state, weight), source.get(state.key, 0.0)
        _check(value, shape, key, slot)
        if state.extent == SCALAR:
            if not 0 <= float(value) < math.inf:
                raise RecipeError(f"{key} of {slot.name} is {float(value)}, and not 0 or more")
            return {key: float(value)}
        if state.extent is not None:
            # Small enough for every rank to keep whole.
            return {key: self._placed(value, shape, layout.contiguous(shape), dtype, slot, copy)}

        scale_key, scales_shape = codecs.scale_key(key), formats.scales_shape(shape)
        scales = source.get(scale_key, 0.0)
        coded = getattr(value, "dtype", None) is torch.int8
        if coded:
            if not isinstance(scales, torch.Tensor):
                raise RecipeError(f"{key} of {slot.name} is int8, but its {scale_key} is missing")
            _check(scales, scales_shape, scale_key, slot)
        if coded and dtype is not torch.int8:
            value = storage.dequantized(shards.whole(value), shards.whole(scales))
        elif dtype is torch.int8 and not coded and (isinstance(value, torch.Tensor) or value):
            part = self._part(
                slot, value, slot.region, layout.dense(slot.local), torch.float32, False
            )
            codes, blocks = storage.quantized(shards.local(part))
            value, scales = shards.like(weight, codes), shards.like(weight, blocks, scales_shape)
        result = {key: self._part(slot, value, slot.region, layout.dense(slot.local), dtype, copy)}
        if dtype is torch.int8:
            region = storage.scales_region(slot)
            result[scale_key] = self._part(
                slot, scales, region, None, torch.float32, copy, scales_shape
            )
        return result

    def _part(
        self,
        slot: Slot,
        value: Any,
        region: tuple[slice, ...],
        strides: layout.Strides | None,
        dtype: torch.dtype,
        copy: bool,
        whole_shape: tuple[int, ...] | None = None,
    ) -> torch.Tensor:
        """`value`, distributed as the weight is. It is `value` itself if that fits already."""
        weight, shape = slot.tensor, tuple(part.stop - part.start for part in region)
        part = shards.part_for(weight, value, region) if isinstance(value, torch.Tensor) else value
        strides = layout.contiguous(shape) if strides is None else strides
        placed = self._placed(part, shape, strides, dtype, slot, copy)
        if type(value) is _kind(weight) and placed is shards.local(value):
            return value
        return shards.like(weight, placed, whole_shape)

    def _placed(
        self,
        value: Any,
        shape: tuple[int, ...],
        strides: layout.Strides,
        dtype: torch.dtype,
        slot: Slot,
        copy: bool,
    ) -> torch.Tensor:
        device = slot.local.device
        if isinstance(value, torch.Tensor) and not copy:
            fits = (value.dtype, value.device, value.shape) == (dtype, device, shape)
            if fits and layout.lies_as(value, strides) and fitness.is_writable(value):
                return value
        # State made in inference mode could never be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            fresh = self._arena.empty(shape, strides, dtype, device)
            if isinstance(value, torch.Tensor):
                return fresh.copy_(value.reshape(shape))
            return fresh.fill_(value)

    def _counter(self, key: str, number: int, value: float) -> torch.Tensor:
        if key not in self.counters:
            self.counters[key] = np.zeros(self._size)
        self.counters[key][number] = value
        self._views[key, number] = view = torch.from_numpy(self.counters[key][number, ...])
        self._witness = view, view.data_ptr()
        return view

    def _is_counter(self, key: str, number: int, value: Any) -> bool:
        view = self._views.get((key, number))
        if view is None or view is not value:
            return False
        return view.data_ptr() == self.counters[key].ctypes.data + number * view.itemsize


def _check(value: Any, shape: tuple[int, ...], key: str, slot: Slot) -> None:
    fitness.check_state(shards.local(value), f"{key} of {slot.name}")
    if isinstance(value, torch.Tensor) and value.shape != shape and (shape or value.numel() != 1):
        raise RecipeError(
            f"{key} of {slot.name} has shape {tuple(value.shape)}, where the parameter, "
            f"of shape {tuple(slot.tensor.shape)}, needs {shape}"
        )


def _kind(weight: torch.Tensor) -> type[torch.Tensor]:
    return type(weight) if shards.is_distributed(weight) else torch.Tensor


def shape_of(state: State, tensor: torch.Tensor) -> tuple[int, ...]:
    if state.extent == SCALAR:
        return ()
    kept = range(tensor.ndim) if state.extent is None else state.extent
    return tuple(size if dim in kept else 1 for dim, size in enumerate(tensor.shape))
