"""Each parameter's state: allocating it, and keeping it fit for the kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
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
from gradweld.recipe.chain import Signature
from gradweld.recipe.resolve import Member

_DTYPES = (torch.float32, torch.float64)


@dataclass(eq=False)
class Slot(Item):
    """A trained parameter."""

    member: Member = field(kw_only=True)
    signature: Signature = field(init=False)


class Store:
    """Counters such as `step` are 0-d views into one fp64 table for each key, on the host, so
    that a step reads and advances thousands of them at once."""

    def __init__(self) -> None:
        self.counters: dict[str, npt.NDArray[np.float64]] = {}
        # For each key of state that no kernel watches: the dicts, and what they should hold.
        self._small: dict[str, dict[int, tuple[dict[str, Any], torch.Tensor]]] = {}
        self._lists: list[tuple[str, list[dict[str, Any]], list[torch.Tensor]]] | None = None
        self._size = 0

    def resize(self, size: int) -> None:
        """Starts new tables. `conform` moves each parameter's counters over."""
        self.__init__()  # type: ignore[misc]
        self._size = size

    def intact(self) -> bool:
        """Whether nobody has replaced or removed a counter or other small state."""
        if self._lists is None:
            self._lists = [
                (key, [d for d, _ in pairs.values()], [t for _, t in pairs.values()])
                for key, pairs in self._small.items()
            ]
        return all(
            all(map(operator.is_, map(dict.get, dicts, repeat(key)), tensors))
            for key, dicts, tensors in self._lists
        )

    def conform(
        self, slot: Slot, states: Sequence[State], initial: Callable[[], dict[str, Any]]
    ) -> None:
        """Allocates what is missing, and moves the rest to the weight's device, type and layout."""
        check_trainable(slot.tensor, slot.name)
        starts = initial() if any(state.key not in slot.state for state in states) else {}
        values = {
            state: fitted(slot, state, slot.state.get(state.key, starts.get(state.key, 0.0)), False)
            for state in states
        }
        self.install(slot, values.items())

    def install(self, slot: Slot, values: Iterable[tuple[State, Any]]) -> None:
        for state, value in values:
            known = self._small.get(state.key, {}).get(slot.number)
            if state.extent == SCALAR:
                if state.key not in self.counters:
                    self.counters[state.key] = np.zeros(self._size)
                table = self.counters[state.key]
                table[slot.number] = value
                value = known[1] if known else torch.from_numpy(table[slot.number, ...])
            slot.state[state.key] = value
            if state.extent is not None and not (
                known and known[0] is slot.state and known[1] is value
            ):
                self._small.setdefault(state.key, {})[slot.number] = slot.state, value
                self._lists = None


def shape_of(state: State, tensor: torch.Tensor) -> tuple[int, ...]:
    if state.extent == SCALAR:
        return ()
    kept = range(tensor.ndim) if state.extent is None else state.extent
    return tuple(size if dim in kept else 1 for dim, size in enumerate(tensor.shape))


def fitted(slot: Slot, state: State, value: Any, copy: bool) -> Any:
    """A number or tensor as this state of this parameter; a counter as a float."""
    weight, shape = slot.tensor, shape_of(state, slot.tensor)
    if isinstance(value, torch.Tensor) and value.shape != shape and (shape or value.numel() != 1):
        raise RecipeError(
            f"{state.key} of {slot.name} has shape {tuple(value.shape)}, where the parameter, "
            f"of shape {tuple(weight.shape)}, needs {shape}"
        )
    if state.extent == SCALAR:
        return float(value)
    dtype = torch.bool if state.storage == "mask" else real_type(weight.dtype)
    strides = layout.dense(weight) if state.extent is None else layout.contiguous(shape)
    if isinstance(value, torch.Tensor) and not copy:
        if (value.dtype, value.device) == (dtype, weight.device) and layout.lies_as(value, strides):
            return value
    # State made in inference mode could never be written outside it.
    with torch.inference_mode(False), torch.no_grad():
        fresh = torch.empty_strided(shape, strides, dtype=dtype, device=weight.device)
        return fresh.copy_(value) if isinstance(value, torch.Tensor) else fresh.fill_(value)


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
