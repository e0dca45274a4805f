"""Complex tensors as pairs of real numbers, which is how kernels see them, and torch's rules."""

from __future__ import annotations

from typing import Any

import torch

from gradweld.interop.tensors import dtensor
from gradweld.interop.tensors.sparse import dense


def as_pairs(tensor: Any) -> Any:
    """A view with a last dimension of 2. A lazy conjugate or a shard stays complex."""
    is_complex = isinstance(tensor, torch.Tensor) and tensor.is_complex()
    if not is_complex or tensor.is_conj() or tensor.layout is not torch.strided:
        return tensor
    if dtensor.is_distributed(tensor):
        return dtensor.local(tensor)
    return torch.view_as_real(tensor.detach())


def read_as_pairs(tensor: Any) -> Any:
    """As `as_pairs`, but a copy where there is no view."""
    is_complex = isinstance(tensor, torch.Tensor) and tensor.is_complex()
    return as_pairs(dense(tensor).resolve_conj()) if is_complex else tensor


def like(weight: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
    """Real values as a tensor of the weight's type, complex or not."""
    if not weight.is_complex():
        return pairs.to(weight.dtype)
    return torch.view_as_complex(pairs.to(weight.dtype.to_real()).contiguous())
