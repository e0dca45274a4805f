"""Gradients that do not have all their values in memory."""

import torch

from gradweld.errors import RecipeError
from gradweld.interop import torch_private


def dense(gradient: torch.Tensor) -> torch.Tensor:
    """The gradient with all its values in memory."""
    if gradient.layout is not torch.strided:
        return gradient.detach().to_dense()
    # The backward pass of `sgn` gives a symbolic zero, which has no memory.
    return gradient.clone() if torch_private.is_symbolic_zero(gradient) else gradient


def marked(gradient: torch.Tensor, name: str) -> torch.Tensor:
    """A sparse gradient made dense, with -0.0 for a 0 that it lists and 0.0 where it lists none."""
    if not gradient.is_sparse:
        raise RecipeError(
            f"the gradient of {name} is dense, but its recipe needs a sparse one. Give the "
            "embedding sparse=True, or train it with plain Adam"
        )
    gradient = gradient.detach().coalesce()
    values = gradient.values()
    result = values.new_zeros(gradient.shape)
    # `to_dense` adds the values to zeros, which would lose the sign.
    if values.numel():
        result[tuple(gradient.indices())] = values.masked_fill(values == 0, -0.0)
    return result
