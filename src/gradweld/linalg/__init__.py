"""Plain torch functions on matrices or stacks of them, for use inside `gw.ops.call`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradweld.compiler import products
from gradweld.linalg import decompositions, iteration

__all__ = ["eigh", "polar", "power"]


def polar(
    x: torch.Tensor,
    coefficients: str | Sequence[iteration.Step] = "polar_express",
    *,
    eps: float = 1e-7,
    precision: iteration.Precision | None = None,
) -> torch.Tensor:
    """x with its singular values brought near 1, by Muon's iteration. Zero rows stay zero.

    `coefficients` is a table of (a, b, c), or the name of one, as in `gw.muon`. The products have
    the type of x, unless `precision` names another, or is "auto" for the fastest.
    """
    steps, safety = iteration.table(coefficients)
    chosen = precision or str(x.dtype).removeprefix("torch.")
    stack = x.reshape(x.shape[:-2].numel(), *x.shape[-2:]).clone()
    return iteration.polar(stack, steps, safety, eps, None, chosen).to(x.dtype).reshape(x.shape)


def eigh(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The eigenvalues of a symmetric x, largest first, and its eigenvectors as columns.

    If the decomposition fails, it is tried again in fp64 on the CPU. `otherwise=` of `gw.ops.call`
    says what to keep if that fails too.
    """
    try:
        values, vectors = decompositions.decomposed(torch.linalg.eigh, x)
    except RuntimeError as error:
        if x.dtype is torch.float64 or not decompositions.has_failed(error):
            raise
        values, vectors = (decompositions.like(y, x) for y in torch.linalg.eigh(x.cpu().double()))
    return values.flip(-1), vectors.flip(-1)


def power(
    x: torch.Tensor, exponent: float, *, eps: float = 0, relative_eps: float = 0
) -> torch.Tensor:
    """(x + eI)^exponent of a positive semi-definite x, by `eigh`.

    e is `eps` plus `relative_eps` times the largest eigenvalue.
    """
    values, vectors = eigh(x)
    # Rounding may have left the least eigenvalue below 0.
    values = values - values[..., -1:].clamp(max=0) + (eps + relative_eps * values[..., :1])
    return products.symmetric(vectors * values[..., None, :] ** exponent, vectors.mT)
