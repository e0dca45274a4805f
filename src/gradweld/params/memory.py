"""The memory that a step reads and writes through raw pointers, checked again on every step."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradweld.compiler.ir.program import WEIGHT
from gradweld.errors import RecipeError
from gradweld.interop.tensors import checks, dtensor, layout, overlap
from gradweld.interop.tensors.pairs import as_pairs
from gradweld.interop.tensors.sparse import dense
from gradweld.params.param import GradientFormat, TrainedParam
from gradweld.params.watch import watch

Gradients = list[Any]


class TensorTable:
    """This rank's part of every weight and state tensor, in one list, by parameter.

    Build the table right after `Allocator.conform`: the tensors count as checked. Any later
    change shows in `unchanged`, and needs a new table.
    """

    def __init__(self, params: Sequence[TrainedParam]) -> None:
        self._params = params = list(params)
        tensors: list[Any] = []
        # Where each parameter's tensors start, in the order of `ParamFormat.streams`.
        self.starts = [0]
        for param in params:
            if param.format is not None:
                tensors.append(param.tensor)
                tensors += [param.state[key] for key in param.format.streams if key != WEIGHT]
            self.starts.append(len(tensors))
        # How many parameters have state. The others have never had a gradient.
        self.ready = sum(param.format is not None for param in params)
        self.tensors = dtensor.locals_of(tensors)
        weights = (self.starts[param.number] for param in params if param.format is not None)
        self._sharded = {i: tensors[i] for i in weights if tensors[i] is not self.tensors[i]}
        split = {self.starts[p.number]: p for p in params if p.is_split and p.format is not None}
        for place, param in split.items():
            self.tensors[place] = param.local
        # A view of some rows would not show that the weight has moved.
        self._split = [param.tensor for param in split.values()]
        self._complex: dict[int, torch.Tensor] = {}
        for param in (param for param in params if param.format and param.format.is_complex):
            places = range(self.starts[param.number], self.starts[param.number + 1])
            self._complex |= {place: tensors[place] for place in places}
        self._view_pairs()
        # Asking for a pointer also gives a copy-on-write tensor memory of its own.
        self.pointers = np.array(list(map(torch.Tensor.data_ptr, self.tensors)), np.int64)
        ndim = max(map(torch.Tensor.dim, self.tensors), default=0)
        self._watch = watch(len(self.tensors), ndim, may_move=False)
        self._watch.compare(self.tensors, 0, 0, len(self.tensors))
        self._watch_split = watch(len(split), ndim, may_move=False) if split else None
        self._has_split_moved()
        self._written: overlap.Written | None = None
        self.gradients = watch(len(params), ndim, may_move=True)

    def unchanged(self, first: int, stop: int) -> bool:
        """Whether the tensors of these parameters are laid out and placed as they were."""
        if self._sharded:
            # FSDP2 may give a parameter another local tensor.
            parts = dtensor.locals_of(list(self._sharded.values()))
            for place, part in zip(self._sharded, parts, strict=True):
                self.tensors[place] = part
        if self._complex:
            self._view_pairs()
        if self._split and self._has_split_moved():
            return False
        return not self._watch.compare(self.tensors, 0, self.starts[first], self.starts[stop])

    def _has_split_moved(self) -> bool:
        watch, count = self._watch_split, len(self._split)
        return watch is not None and bool(watch.compare(self._split, 0, 0, count))

    def _view_pairs(self) -> None:
        for place, tensor in self._complex.items():
            # A view of memory that was freed cannot be made. The tensor itself shows as changed.
            self.tensors[place] = tensor if checks.is_freed(tensor) else as_pairs(tensor)

    def refuse_overlap(self) -> overlap.Written:
        """Raises if any two tensors share memory. Returns their address ranges."""
        if self._written is not None:
            return self._written
        starts, params = self.starts, self._params

        def describe(place: int) -> str:
            param = params[bisect.bisect_right(starts, place) - 1]
            assert param.format is not None
            key = list(param.format.streams)[place - starts[param.number]]
            return param.name if key == WEIGHT else f"{key} of {param.name}"

        ranges = overlap.Written(self.tensors, describe)
        ranges.check()
        self._written = ranges
        return ranges

    def admit(self, gradients: Gradients, first: int, numbers: list[int]) -> bool:
        """Checks the gradients of these parameters in full, and makes them dense in the list.

        The list starts with parameter `first`. The result says whether any gradient differs from
        the last in a way that needs other programs.
        """
        formats = []
        for number in numbers:
            gradients[number - first] = gradient = dense(gradients[number - first])
            formats.append(_format_of(gradient, self._params[number]))
        new = [gradients[number - first] for number in numbers]
        names = (f"the gradient of {self._params[number].name}" for number in numbers)
        self.refuse_overlap().check_reading(new, lambda i: list(names)[i])
        self.gradients.accept(numbers, new)
        self.gradients.compare(gradients, first, first, first + len(gradients))
        differs = False
        for number, format in zip(numbers, formats, strict=True):
            differs |= format != self._params[number].gradient_format
            self._params[number].gradient_format = format
        return differs


def _format_of(gradient: torch.Tensor, param: TrainedParam) -> GradientFormat | None:
    """Checks a gradient. The result is None if it has its weight's type and the kernels' layout."""
    weight = param.format
    assert weight is not None
    checks.check_gradient(gradient, f"the gradient of {param.name}")
    if param.rows is not None:
        return GradientFormat(gradient.dtype, is_dense=True, rows=len(gradient))
    if (gradient.shape, gradient.device) != (weight.placement.sizes, weight.device):
        raise RecipeError(
            f"{param.name} is {weight.placement.sizes} on {weight.device}, but its gradient is "
            f"{tuple(gradient.shape)} on {gradient.device}"
        )
    if gradient.ndim != weight.signature.ndim:
        raise RecipeError(f"{param.name} changed its number of dimensions. Build a new optimizer")
    is_dense = layout.lies_as(gradient, weight.strides)
    usual = is_dense and gradient.dtype is weight.dtype
    return None if usual else GradientFormat(gradient.dtype, is_dense)
