"""Finding tensors that share memory, which a kernel would update twice or read half written."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch

from gradweld.errors import RecipeError
from gradweld.interop.tensors import dtensor, layout


class Written:
    """The address ranges of tensors that a step writes. `describe(i)` names one in an error."""

    def __init__(self, tensors: Sequence[torch.Tensor], describe: Callable[[int], str]) -> None:
        self._tensors = list(tensors)
        self._describe = describe
        starts, stops = _ranges(tensors)
        self._order = np.argsort(starts, kind="stable")
        self._starts, self._stops = starts[self._order], stops[self._order]
        # The furthest that any range up to this one reaches.
        self._reach = np.maximum.accumulate(self._stops)

    def check(self) -> None:
        """Raises if any of them overlaps another, or itself."""
        for i, tensor in enumerate(self._tensors):
            if not tensor.is_contiguous() and _repeats(tensor):
                raise _updated_twice(self._describe(i), "itself")
        for before in np.flatnonzero(self._starts[1:] < self._reach[:-1]).tolist():
            i = int(self._order[before + 1])
            if (j := self._sharing(self._tensors[i], before + 1)) is not None:
                raise _updated_twice(*map(self._describe, sorted((i, j))))

    def check_reading(self, tensors: Sequence[torch.Tensor], names: Callable[[int], str]) -> None:
        """Raises if any of these tensors, which are only read, overlaps a written one."""
        starts, stops = _ranges(tensors)
        counts = np.searchsorted(self._starts, stops)
        reach = np.concatenate([[0], self._reach])[counts]
        for i in np.flatnonzero(reach > starts).tolist():
            if (j := self._sharing(tensors[i], counts[i])) is not None:
                raise RecipeError(
                    f"{names(i)} shares memory with {self._describe(j)}, which is written. Clone it"
                )

    def _sharing(self, tensor: torch.Tensor, count: int) -> int | None:
        """Which of the first `count` ranges has an element in common with the tensor."""
        for j in self._order[np.flatnonzero(self._stops[:count] > tensor.data_ptr())].tolist():
            other = self._tensors[j]
            # Ranges alone cannot tell: column slices of one matrix interleave without touching.
            if other.device == tensor.device and other.numel() and tensor.numel():
                if np.shares_memory(_addresses(tensor), _addresses(other)):
                    return int(j)
        return None


def _updated_twice(first: str, second: str) -> RecipeError:
    return RecipeError(
        f"{first} shares memory with {second}, so it would be updated twice. Tie weights by using "
        "one Parameter, or clone them"
    )


def _ranges(tensors: Sequence[torch.Tensor]) -> tuple[np.ndarray, np.ndarray]:
    starts = np.array(list(map(torch.Tensor.data_ptr, tensors)), np.int64)
    gapless = all(map(torch.Tensor.is_contiguous, tensors))
    spans = map(operator.attrgetter("nbytes") if gapless else layout.span, tensors)
    return starts, starts + np.array(list(spans), np.int64)


def _repeats(tensor: torch.Tensor) -> bool:
    """Whether two of its elements lie at one address, as after `expand`."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    """An array over the tensor's addresses, for numpy's overlap solver. It is never read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(type("Addresses", (), {"__array_interface__": interface})())


def is_alias(a: object, b: object) -> bool:
    """Whether both are tensors with the very same elements in memory."""
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return False
    if a is b or type(a) is not type(b):
        return a is b
    a, b = dtensor.local(a), dtensor.local(b)
    alike = (a.dtype, a.device, a.layout) == (b.dtype, b.device, torch.strided)
    return alike and type(a) is torch.Tensor and not a.is_meta and a.is_set_to(b)
