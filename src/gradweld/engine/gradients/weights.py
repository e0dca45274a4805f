"""Arithmetic on weights, each of which is a float, or a tensor that stays on its device."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from gradweld.engine.gradients.sweeps import Number
from gradweld.errors import RecipeError


def checked_weight(weight: Any, name: str = "a weight") -> Number:
    if type(weight) is int and weight >= 0:
        return float(weight)
    if isinstance(weight, Tensor) and weight.is_cuda and weight.numel() == 1:
        # Looking at it would wait for the device. A total that is not above 0 makes no update.
        return weight.detach().to(torch.float64, copy=True).reshape(())
    value = weight.item() if isinstance(weight, Tensor) and weight.numel() == 1 else weight
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise RecipeError(f"{name} must be one finite number, 0 or more; got {weight!r}")
    return float(value)


def scaled(loss: Any, factor: Number) -> Tensor:
    """`loss * factor`, formed in at least fp32."""
    if not isinstance(loss, Tensor):
        raise RecipeError(f"the loss must be a tensor; got {type(loss).__name__}")
    is_wide = loss.dtype is torch.float32 or loss.dtype is torch.float64
    wide = loss if is_wide else loss.to(torch.promote_types(loss.dtype, torch.float32))
    product: Tensor = wide * (factor.to(wide) if isinstance(factor, Tensor) else factor)
    return product


def plus(so_far: Number, weight: Number) -> Number:
    return weight if so_far is None else so_far + weight


def nonzero(weight: Number) -> Number:
    """A divisor for gradients of this weight. Those of weight 0 are 0, so any will do."""
    return weight.where(weight > 0, 1.0) if isinstance(weight, Tensor) else weight or 1.0
