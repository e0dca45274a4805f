"""Muon, whose matrix products run in torch between the fused passes."""

from typing import Annotated, Literal

import torch

from gradweld import ops
from gradweld.errors import RecipeError
from gradweld.ir import node as ir
from gradweld.recipe.arguments import NonNegative, Range
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.selectors import matrices
from gradweld.recipe.stages import Rule, defines
from gradweld.recipe.transform import Arguments, refuse_complex
from gradweld.trace.frame import StateView, Trait, current
from gradweld.trace.value import Number, Value, real


class _Muon(Rule):
    def accept(self, arguments: Arguments, parameter: Parameter) -> None:
        refuse_complex(parameter)


class MuonAsInTorch(_Muon):
    """Refuses all but matrices."""

    def accept(self, arguments: Arguments, parameter: Parameter) -> None:
        super().accept(arguments, parameter)
        if parameter.tensor.ndim != 2:
            raise RecipeError(
                f"Muon takes only 2D parameters, and this one is {tuple(parameter.tensor.shape)}. "
                "To train a whole model, write gw.Optimizer(model, [gw.muon(), gw.adamw()])"
            )


@defines(_Muon, "momentum_buffer", on=matrices, lr=1e-3, weight_decay=0.1)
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
    s.momentum_buffer = _lerp(s.momentum_buffer, g, 1 - momentum)
    update = _lerp(g, s.momentum_buffer, momentum) if nesterov else s.momentum_buffer
    first = frame.ndim - 2 if stacked else 0
    direction = frame.call(
        _orthogonalized, (update, eps, *ns_coefficients), (ns_steps, first), torch.bfloat16
    )
    rows, columns = frame.size(first), frame.size(*range(first + 1, frame.ndim))
    if adjust_lr_fn == "match_rms_adamw":
        return direction * (0.2 * ops.sqrt(ops.maximum(rows, columns)))
    return direction * ops.sqrt(ops.maximum(1, rows / columns))


def _lerp(start: Value, end: Value, weight: Number) -> Value:
    """torch's lerp to the last bit, which the rounding to bf16 and the iteration would magnify.

    torch rounds the weight to the tensors' type before it subtracts 1, so the kernel must too.
    """
    return ops.lerp(start, end, Value(ir.spread(real(weight))))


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
