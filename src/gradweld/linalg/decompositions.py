"""Running torch's decompositions on any device, and telling when one has failed."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

# torch raises `LinAlgError` for only one of these libraries' statuses. Lack of memory is no failure
# of the matrix, and must reach the caller.
_OF_A_GPU_LIBRARY = re.compile(r"(cu|hip)solver error(?!.*ALLOC_FAILED)", re.IGNORECASE)


def has_failed(error: BaseException) -> bool:
    """Whether the error says that a decomposition did not work on its matrix."""
    is_plain = isinstance(error, torch.linalg.LinAlgError)  # type: ignore[attr-defined]
    return is_plain or (
        isinstance(error, RuntimeError) and bool(_OF_A_GPU_LIBRARY.match(str(error)))
    )


def decomposed(function: Callable[..., Any], x: torch.Tensor, **options: Any) -> list[torch.Tensor]:
    """Apple's GPUs lack most decompositions, so there it runs on the CPU."""
    return [each.to(x.device) for each in function(x.cpu() if x.is_mps else x, **options)]


def in_fp64(x: torch.Tensor) -> torch.Tensor:
    """Apple's GPUs have no fp64, so there it is on the CPU."""
    return (x.cpu() if x.is_mps else x).double()


def like(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """The way back from `in_fp64`. The type changes first, while x is where fp64 exists."""
    return x.to(other.dtype).to(other.device)
