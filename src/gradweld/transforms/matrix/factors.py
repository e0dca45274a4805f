"""Gram matrices, for several rules. Each tensor here is a stack, and an axis counts from 1."""

from __future__ import annotations

import torch

from gradweld import ops
from gradweld.compiler import products
from gradweld.compiler.trace.value import Number, Value

# The size of the term that makes a basis unique, relative to a factor's mean eigenvalue.
_TIE_BREAK = 1e-3


def gram(x: torch.Tensor, axis: int) -> torch.Tensor:
    lines = x.movedim(axis, -1).reshape(len(x), -1, x.shape[axis])
    return products.symmetric(lines.mT, lines)


def multiplied(x: torch.Tensor, axis: int, matrix: torch.Tensor) -> torch.Tensor:
    """Each line of x along the axis, as a row vector, times the matrix."""
    moved = x.movedim(axis, -1)
    return (moved.reshape(len(x), -1, x.shape[axis]) @ matrix).view(moved.shape).movedim(-1, axis)


def averaged(factor: torch.Tensor, new: torch.Tensor, beta: float) -> torch.Tensor:
    """The moving average, or the sum for a beta of 1. A term that has overflowed is left out."""
    result = new.mul_(1 - beta if beta < 1 else 1).add_(factor, alpha=beta)
    finite = result.diagonal(dim1=-2, dim2=-1).sum(-1).isfinite()
    if finite.is_cpu and finite.all():
        return result
    return torch.where(finite[:, None, None], result, factor)


def without_overflow(x: torch.Tensor) -> torch.Tensor:
    """In place. A finite gradient may overflow in another basis, and must not ruin the moments."""
    return x.nan_to_num_(0, 0, 0)


def unit_mean(factor: torch.Tensor) -> torch.Tensor:
    """The factor with a mean eigenvalue of 1, unless it is 0."""
    mean = factor.diagonal(dim1=-2, dim2=-1).mean(-1).clamp(min=torch.finfo(factor.dtype).tiny)
    return factor / mean[:, None, None]


def without_ties(factor: torch.Tensor) -> torch.Tensor:
    """The factor with a mean eigenvalue of 1, plus a small diagonal of distinct values.

    A factor of low rank has many equal eigenvalues, among which rounding would pick the basis.
    """
    ramp = torch.linspace(2, 1, factor.shape[-1], dtype=factor.dtype, device=factor.device)
    return unit_mean(factor) + torch.diag(_TIE_BREAK * ramp)


def corrections(betas: tuple[Number, Number], step: Value, original: bool) -> tuple[Number, Value]:
    """The factors on sqrt(v), before eps is added, and on the direction, that remove Adam's bias.

    The authors of SOAP and GaLore add eps before the correction, and AdamW after it.
    """
    first, second = 1 / (1 - betas[0] ** step), ops.rsqrt(1 - betas[1] ** step)
    return (1.0, first / second) if original else (second, first)


def with_decay(step: Value, p: Value, share: Number, original: bool) -> Value:
    """The authors of SOAP and GaLore decay the weight after the step, and AdamW before it."""
    return step + share * (p - step if original else p)
