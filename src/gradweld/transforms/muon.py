"""Muon, whose matrix products run in torch between the fused passes."""

from typing import Annotated, Literal

import torch

from gradweld import ops
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import NonNegative, Range
from gradweld.recipe.selectors import matrices
from gradweld.recipe.stages import rule
from gradweld.trace.frame import StateView, Trait, current
from gradweld.trace.value import Number, Value


@rule(state=["momentum_buffer"], on=matrices, lr=1e-3, weight_decay=0.1)
def muon(
    g: Value,
    p: Value,
    s: StateView,
    *,
    momentum: NonNegative = 0.95,
    nesterov: bool = True,
    ns_coefficients: Annotated[tuple[Number, ...], Range()] = (3.4445, -4.7750, 2.0315),
    eps: NonNegative = 1e-7,
    ns_steps: Annotated[int, Range(0, 100, "[)")] = 5,
    adjust_lr_fn: Literal["original", "match_rms_adamw", None] = None,
    stacked: Literal[True, False, None] = None,
) -> Value:
    """Muon (Jordan et al., 2024), as in torch: steps along the orthogonalised momentum.

    A tensor of more than two dimensions is either flattened to (outputs, rest), as suits a
    convolution, or is a stack of matrices such as experts (`stacked=True`). By default, three
    dimensions are a stack unless a convolution module owns them. Keeps `momentum_buffer`.
    """
    frame = current()
    if frame.ndim < 2:
        raise RecipeError("it needs matrices. Write on=gw.matrices, and add a rule for the rest")
    if stacked is None:
        stacked = frame.ndim == 3 and Trait.CONVOLUTION not in frame.traits
    s.momentum_buffer = ops.lerp(s.momentum_buffer, g, 1 - momentum)
    update = ops.lerp(g, s.momentum_buffer, momentum) if nesterov else s.momentum_buffer
    first = frame.ndim - 2 if stacked else 0
    direction = frame.call(
        _orthogonalized, (update, eps, *ns_coefficients), (ns_steps, first), torch.bfloat16
    )
    rows, columns = frame.size(first), frame.size(*range(first + 1, frame.ndim))
    if adjust_lr_fn == "match_rms_adamw":
        return direction * (0.2 * ops.sqrt(ops.maximum(rows, columns)))
    return direction * ops.sqrt(ops.maximum(1, rows / columns))


def _orthogonalized(
    update: torch.Tensor, eps: float, a: float, b: float, c: float, steps: int, row_dim: int
) -> torch.Tensor:
    """The Newton-Schulz iteration X <- aX + (bG + cGG)X with G = XX', in bf16."""
    x = update.bfloat16().flatten(row_dim + 1)
    x = x.flatten(0, row_dim - 1) if row_dim else x
    add_product = torch.baddbmm if row_dim else torch.addmm
    # G is then the smaller of the two Gram matrices.
    tall = x.shape[-2] > x.shape[-1]
    x = x.mT if tall else x
    x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).reshape(update.shape)
