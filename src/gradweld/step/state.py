"""Each parameter's state: allocating it, and keeping it fit for the kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
from gradweld.plan.passes import real_type
from gradweld.ranks import shards
from gradweld.recipe.chain import Signature
from gradweld.recipe.resolve import Member
from gradweld.step.arena import Arena

_DTYPES = (torch.float32, torch.float64)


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
        self, slot: Slot, states: Sequence[State], initial: Callable[[], dict[str, Any]]
    ) -> None:
        """Allocates what is missing, and moves the rest to the weight's device, type and layout."""
        check_trainable(slot.local, slot.name)
        slot.locate()
        starts = initial() if any(state.key not in slot.state for state in states) else {}
        for state in states:
            old = slot.state.get(state.key, starts.get(state.key, 0.0))
            if state.extent != SCALAR:
                new = self.fitted(slot, state, old)
            elif (new := self._views.get((state.key, slot.number))) is not old:
                new = self._counter(state.key, slot.number, self.fitted(slot, state, old))
            if new is not slot.state.get(state.key):
                # Not through the dict's own method: this is no outside change.
                dict.__setitem__(slot.state, state.key, new)

    def fitted(self, slot: Slot, state: State, value: Any, copy: bool = False) -> Any:
        """A number or tensor as this state of this parameter; a counter as a float."""
        weight, shape = slot.tensor, shape_of(state, slot.tensor)
        given = isinstance(value, torch.Tensor)
        if given and value.shape != shape and (shape or value.numel() != 1):
            raise RecipeError(
                f"{state.key} of {slot.name} has shape {tuple(value.shape)}, where the parameter, "
                f"of shape {tuple(weight.shape)}, needs {shape}"
            )
        if state.extent == SCALAR:
            return float(value)
        dtype = torch.bool if state.storage == "mask" else real_type(weight.dtype)
        if state.extent is not None:
            # Small enough for every rank to keep whole.
            return self._placed(value, shape, layout.contiguous(shape), dtype, slot, copy)
        part = shards.part_for(weight, value, slot.region) if given else value
        placed = self._placed(part, slot.local.shape, layout.dense(slot.local), dtype, slot, copy)
        if given and placed is shards.local(value) and type(value) is _kind(weight):
            return value
        return shards.like(weight, placed)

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
