"""Orthogonalising a stack of matrices by a polynomial iteration, with matrix products alone."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

Step = tuple[float, float, float]


class Table(NamedTuple):
    # (a, b, c) of each step X <- aX + (bG + cGG)X, where G = XX'.
    steps: tuple[Step, ...]
    # X starts as the matrix divided by safety * its norm + eps.
    safety: float = 1.0


# Below this the Gram form saves no time, and its rounding errors are larger.
_SMALLEST_GRAM = 128
_JORDAN = 3.4445, -4.7750, 2.0315

TABLES = {
    "jordan": Table((_JORDAN,) * 5),
    "you": Table(
        (
            (4.0848, -6.8946, 2.9270),
            (3.9505, -6.3029, 2.6377),
            (3.7418, -5.5913, 2.3037),
            (2.8769, -3.1427, 1.2046),
            (2.8366, -3.0525, 1.2012),
        )
    ),
    # Amsel et al., 2025, in the form that modded-nanogpt and Dion use.
    "polar_express": Table(
        (
            (8.156554524902461, -22.48329292557795, 15.878769915207462),
            (4.042929935166739, -2.808917465908714, 0.5000178451051316),
            (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
            (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
            (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
        ),
        safety=1.02,
    ),
    "deepseek": Table((_JORDAN,) * 8 + ((2.0, -1.5, 0.5),) * 2),
}


def polar(
    x: torch.Tensor,
    steps: Sequence[Step],
    safety: float | None,
    eps: float,
    gram: bool | None,
    precision: str,
) -> torch.Tensor:
    """With a `safety` of None, x is normalised as torch does it."""
    # A product of stacks may round otherwise than one of matrices, which is what torch takes.
    as_torch = (safety, gram, precision) == (None, False, "bfloat16")
    if x.ndim > 2 and (as_torch or len(x) == 1):
        each = [polar(matrix, steps, safety, eps, gram, precision) for matrix in x]
        return each[0][None] if len(x) == 1 else torch.stack(each)
    # G is then the smaller of the two Gram matrices.
    tall = x.shape[-2] > x.shape[-1]
    x = x.mT if tall else x
    is_long = x.shape[-1] > 1.5 * x.shape[-2] and x.shape[-2] >= _SMALLEST_GRAM
    dtype = _fastest(x.dtype, x.device) if precision == "auto" else getattr(torch, precision)
    wants_gram = is_long if gram is None else gram
    if wants_gram and precision == "auto" and dtype is torch.bfloat16 and (gram or not x.is_cpu):
        dtype = torch.float32 if x.is_cpu else torch.float16
    # In bf16 the Gram form diverges on real gradients, which have many tiny singular values.
    gram = wants_gram and dtype is not torch.bfloat16
    if safety is None:
        # The range of fp16 cannot hold a gradient before it is normalised.
        x = x if dtype is torch.float16 else x.to(dtype)
        x = x / _norm(x).clamp(min=eps)
    else:
        x = x / (safety * _norm(x) + eps).clamp(min=torch.finfo(x.dtype).tiny)
    x = x.to(dtype)
    # Rounding makes the Gram matrix drift from XX', so it is formed anew after a few steps.
    starts = [0, *range(2, len(steps), 3)] if gram else range(len(steps))
    for start, stop in zip(starts, [*starts[1:], len(steps)], strict=False):
        x = _iterated(x, steps[start:stop])
    return x.mT if tall else x


def _iterated(x: torch.Tensor, steps: Sequence[Step]) -> torch.Tensor:
    """Several steps as one product QX. Only the small matrices G and Q change in between."""
    if not steps:
        return x
    add_product = torch.baddbmm if x.ndim > 2 else torch.addmm
    gram, product = x @ x.mT, None
    for number, (a, b, c) in enumerate(steps, 1):
        # The term aI is kept out of z, since it would round away the rest of the diagonal.
        z = add_product(gram, gram, gram, beta=b, alpha=c)
        if len(steps) == 1:
            return add_product(x, z, x, beta=a)
        if number < len(steps):
            half = add_product(gram, gram, z, beta=a)
            gram = add_product(half, z, half, beta=a)
        if product is None:
            z.diagonal(dim1=-2, dim2=-1).add_(a)
        product = z if product is None else add_product(product, product, z, beta=a)
    assert product is not None
    return product @ x


def _norm(x: torch.Tensor) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True)
    return norm


@functools.cache
def _fastest(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The device's fastest type with at least the precision of bf16. fp64 stays as it is."""
    if dtype is torch.float64:
        return dtype
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8,) else torch.float16
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
        return torch.bfloat16 if native else torch.float32
    return torch.bfloat16
