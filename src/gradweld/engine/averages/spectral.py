"""Spectral norm's vectors, which fit only the weight that they were iterated on."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradweld.interop import torch_private
from gradweld.interop.tensors import dtensor
from gradweld.interop.torch_private import SpectralNorm

# From the live vectors, the norm is then right to a thousandth unless the spectrum is flat.
_ITERATIONS = 50


def fitted(model: nn.Module, values: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """The vectors for those of the model's weights that `values` replaces."""
    found: dict[Tensor, Tensor] = {}
    for norm in torch_private.spectral_norms(model):
        if norm.weight in values:
            weight = dtensor.like(norm.weight, values[norm.weight].contiguous())
            found[norm.u], found[norm.v] = iterated(norm, weight, _ITERATIONS)
    return found


@torch.no_grad()
def iterated(norm: SpectralNorm, weight: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """u and v after `count` more steps of the power iteration on this weight."""
    weight = dtensor.whole(weight).to(norm.u.dtype)
    for earlier in norm.before:
        weight = earlier(weight)
    matrix, u, v = weight.movedim(norm.dim, 0).flatten(1), norm.u, norm.v
    for _ in range(count):
        u = F.normalize(matrix @ v, dim=0)
        v = F.normalize(matrix.mH @ u, dim=0)
    return u, v
