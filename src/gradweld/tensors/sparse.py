"""Gradients that do not have all their values in memory."""

import torch


def dense(gradient: torch.Tensor) -> torch.Tensor:
    """The gradient with all its values in memory."""
    if gradient.layout is not torch.strided:
        return gradient.detach().to_dense()
    # The backward pass of `sgn` gives a symbolic zero, which has no memory.
    return gradient.clone() if gradient._is_zerotensor() else gradient
