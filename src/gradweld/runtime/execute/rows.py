"""Copying the rows that a sparse gradient lists to temporaries, and back."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from gradweld.params.param import TrainedParam
from gradweld.runtime.execute.buffers import Buffers
from gradweld.runtime.program.commands import Rows


def copy(command: Rows, buffers: Buffers, params: Sequence[TrainedParam]) -> None:
    rows, tensors = params[command.number].rows, buffers.tensors
    if not buffers.may_hold(command.condition):
        if command.writes_back:
            return
        # Small state is read even for a parameter without a gradient.
        for whole, part in command.places:
            buffers.put(part, tensors[whole].new_zeros(command.size, *tensors[whole].shape[1:]))
        return
    assert rows is not None
    for whole, part in command.places:
        if command.writes_back:
            _put_rows(tensors[whole], rows.index[: rows.count], tensors[part][: rows.count])
        else:
            buffers.put(part, tensors[whole].index_select(0, rows.index).contiguous())


def _put_rows(tensor: torch.Tensor, index: torch.Tensor, rows: torch.Tensor) -> None:
    if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg():
        # torch would copy an element at a time.
        _as_records(tensor)[index.numpy()] = _as_records(rows)
    else:
        tensor.index_copy_(0, index, rows)


def _as_records(tensor: torch.Tensor) -> np.ndarray:
    """A view in which each row is one item."""
    size = math.prod(tensor.shape[1:]) * tensor.itemsize
    return tensor.detach().view(-1).view(torch.uint8).numpy().view(f"V{size}")
