"""Each parameter's state: allocating it, and keeping it fit for the kernels."""

from __future__ import annotations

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
from gradweld.step import storage
from gradweld.step.arena import Arena
from gradweld.step.storage import Stored

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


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
        self._size = size
        self._arena = Arena()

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
            view = self._views.get((key, slot.number))
            if stored.state.extent != SCALAR:
                new |= self.fitted(slot, stored, held)
            elif view is None or view is not held.get(key):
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
        _check_shape(value, shape, key, slot)
        if state.extent == SCALAR:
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
            _check_shape(scales, scales_shape, scale_key, slot)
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
        given = isinstance(value, torch.Tensor)
        part = shards.part_for(weight, value, region) if given else value
        strides = layout.contiguous(shape) if strides is None else strides
        placed = self._placed(part, shape, strides, dtype, slot, copy)
        if given and placed is shards.local(value) and type(value) is _kind(weight):
            return value  # type: ignore[no-any-return]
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
            if fits and layout.lies_as(value, strides):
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
        self._views[key, number] = torch.from_numpy(self.counters[key][number, ...])
        return self._views[key, number]


def _check_shape(value: Any, shape: tuple[int, ...], key: str, slot: Slot) -> None:
    if isinstance(value, torch.Tensor) and value.shape != shape and (shape or value.numel() != 1):
        raise RecipeError(
            f"{key} of {slot.name} has shape {tuple(value.shape)}, where the parameter, "
            f"of shape {tuple(slot.tensor.shape)}, needs {shape}"
        )


def _kind(weight: torch.Tensor) -> type:
    return type(weight) if shards.is_distributed(weight) else torch.Tensor


def shape_of(state: State, tensor: torch.Tensor) -> tuple[int, ...]:
    if state.extent == SCALAR:
        return ()
    kept = range(tensor.ndim) if state.extent is None else state.extent
    return tuple(size if dim in kept else 1 for dim, size in enumerate(tensor.shape))


def check_trainable(tensor: torch.Tensor, name: str) -> None:
    problem = None
    if isinstance(tensor, torch.nn.parameter.UninitializedParameter):
        problem = "is lazy and has no shape yet. Run one forward pass first"
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        problem = f"is a {type(tensor).__name__}, a subclass whose memory gradweld cannot know"
    elif tensor.is_meta:
        problem = "is on the meta device and has no values. Materialise the model first"
    elif tensor.layout is not torch.strided or tensor.is_nested:
        problem = "is not a dense tensor. Train a dense one, under gw.sparse if need be"
    elif tensor.is_complex():
        problem = "is complex. Keep it real, and use torch.view_as_complex in the forward pass"
    elif tensor.dtype not in _DTYPES:
        problem = f"has dtype {tensor.dtype}, not one of {', '.join(map(str, _DTYPES))}. Freeze it"
    elif tensor.is_inference():
        problem = "was made in inference mode, and cannot be trained. Clone it outside that mode"
    if problem:
        raise RecipeError(f"{name} {problem}")
