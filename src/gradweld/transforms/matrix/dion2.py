"""Dion2: Muon on the strongest rows of the momentum."""

import math
from typing import Annotated, Any, Literal

import torch

from gradweld import linalg, ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Number, Value
from gradweld.errors import RecipeError
from gradweld.linalg.iteration import Coefficients, Precision
from gradweld.recipe.arguments import Fraction, Mark, NonNegative, Range
from gradweld.recipe.selectors import matrices
from gradweld.recipe.stages import rule
from gradweld.transforms.bounds import IN_MATRIX


@rule(state=["momentum_buffer"], on=matrices, lr=0.01, weight_decay=0.01)
def dion2(
    g: Value,
    p: Value,
    s: StateView,
    *,
    fraction: Annotated[Number, Range(0, 1, "(]")] = 0.25,
    momentum: Fraction = 0.95,
    coefficients: Annotated[Coefficients, Mark.AS_GIVEN] = "polar_express",
    eps: NonNegative = 1e-8,
    precision: Precision = "auto",
    stacked: Literal[True, False, None] = None,
) -> Value:
    """Dion2 (Ahn et al., 2025): orthogonalises only a `fraction` of the momentum, for less work.

    The momentum sums the gradients. Its rows of the largest L1 norm, or columns in a tall matrix,
    give the step, scaled by sqrt(rows / columns), and only they decay by `momentum`. They are
    chosen from the whole matrix in every layout. The other arguments are those of `muon`.
    """
    if len(shape := ops.shape()) < 2:
        raise RecipeError("it needs matrices. Write on=gw.matrices, and add a rule for the rest")
    total = s.momentum_buffer + ops.bounded(g, IN_MATRIX)
    how = fraction, coefficients, eps, precision
    direction, is_chosen = ops.call(_of_strongest, total, *how, results=2, batched=True)
    s.momentum_buffer = total * ops.where(is_chosen > 0, momentum, 1)
    return direction * ops.sqrt(shape[0] / shape[1])  # type: ignore[no-any-return]


def _of_strongest(
    x: torch.Tensor, fraction: float, coefficients: Any, eps: float, precision: Precision
) -> tuple[torch.Tensor, torch.Tensor]:
    """The direction, and 1 for each line that it has taken."""
    axis = -1 if x.shape[-2] > x.shape[-1] else -2
    sizes = x.abs().sum(-3 - axis, keepdim=True)
    order = sizes.argsort(dim=axis, descending=True, stable=True)
    chosen = order.narrow(axis, 0, math.ceil(fraction * x.shape[axis]))
    lines = linalg.polar(x.take_along_dim(chosen, axis), coefficients, eps=eps, precision=precision)
    direction = torch.zeros_like(x).scatter_(axis, chosen.expand_as(lines), lines)
    return direction, torch.zeros_like(sizes).scatter_(axis, chosen, 1)
