"""Where the small values of a step live: the norms, rates and factors between its passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gradweld.ir import meaning

# A numpy array or scalar. The first axis, if any, runs over the tensors of a batch.
Array = Any

_NUMPY_TYPES = {torch.float64: np.float64, torch.float32: np.float32, torch.int64: np.int64}


class Host:
    """Small values in numpy, which takes a third of torch's time for each op."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Array:
        return np.zeros(shape, _NUMPY_TYPES[dtype])

    def address(self, array: Array) -> int:
        address: int = array.ctypes.data
        return address

    def assign(self, target: Array, value: Array) -> None:
        target[...] = value

    def assign_columns(self, target: Array, values: list[Array]) -> None:
        """Fills column i of a matrix with `values[i]`: one number, or one for each row."""
        target[...] = [0.0 if value.ndim else float(value) for value in values]
        for column, value in enumerate(values):
            if value.ndim:
                target[:, column] = value.reshape(-1)

    def adopt(self, tensor: torch.Tensor) -> Array:
        return tensor.detach().cpu().double().numpy()

    def on_host(self, array: Array) -> Array:
        return array

    def function(self, op: str) -> Callable[..., Array]:
        return meaning.NUMPY[op]

    def permute(self, array: Array, order: Sequence[int]) -> Array:
        return array.transpose(order)

    def reduce(self, op: str, x: Array, axes: tuple[int, ...]) -> Array:
        if op == "max":
            return x.max(axes, keepdims=True, initial=-np.inf)
        return x.sum(axes, keepdims=True)

    def total(self, op: str, terms: list[Array]) -> Array:
        """Reduces several vectors to one number."""
        if op == "max":
            return np.concatenate([*terms, [-np.inf]]).max()
        return np.float64(sum([sum(term.tolist()) for term in terms]))

    def segments(self, op: str, x: Array, starts: Array) -> Array:
        """Reduces each run of `x` from one of `starts` to the next."""
        return (np.maximum if op == "max" else np.add).reduceat(x, starts)


HOST = Host()
