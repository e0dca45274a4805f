"""Orthogonalising a stack of matrices by a polynomial iteration, with matrix products alone."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from gradweld.compiler import products
from gradweld.errors import RecipeError

Step = tuple[float, float, float]
Coefficients = str | tuple[Step, ...]
Precision = Literal["auto", "bfloat16", "float16", "float32", "float64"]


class Table(NamedTuple):
    # (a, b, c) of each step X <- aX + (bG + cGG)X, where G = XX'.
    steps: tuple[Step, ...]
    # X starts as the matrix divided by safety * its norm + eps.
    safety: float = 1.0


# Below this the Gram form saves no time, and its rounding errors are larger.
_SMALLEST_GRAM = 128
# How far a pair of steps in bf16 may overshoot.
_OVERSHOOT = 1.04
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


def table(given: Any) -> Table:
    for name, known in TABLES.items() if isinstance(given, str) else ():
        if re.sub("[-_]", "", given.lower()) == name.replace("_", ""):
            return known
    steps = given if isinstance(given, tuple | list) else [()]
    triples = all(isinstance(step, tuple | list) and len(step) == 3 for step in steps)
    if not (triples and all(_is_finite(x) for step in steps for x in step)):
        raise RecipeError(
            f"coefficients must be one of {', '.join(map(repr, TABLES))}, or a list with an "
            "(a, b, c) of finite numbers for each step"
        )
    return Table(tuple(map(tuple, given)))


def _is_finite(x: Any) -> bool:
    return isinstance(x, numbers.Real) and math.isfinite(x)


def polar(
    x: torch.Tensor,
    steps: Sequence[Step],
    safety: float | None,
    eps: float,
    gram: bool | None,
    precision: str,
) -> torch.Tensor:
    """With a `safety` of None, x is normalised as torch does it. It may be changed in place."""
    # A product of stacks or of panels may round otherwise than the one that torch takes.
    as_torch = (safety, gram, precision) == (None, False, "bfloat16")
    if x.ndim > 2 and (as_torch or len(x) == 1):
        each = [polar(matrix, steps, safety, eps, gram, precision) for matrix in x]
        return each[0][None] if len(x) == 1 else torch.stack(each)
    # G is then the smaller of the two Gram matrices.
    tall = x.shape[-2] > x.shape[-1]
    x = x.mT if tall else x
    dtype, runs = _plan(x, steps, gram, precision)
    if safety is not None:
        norm = (safety * _norm(x) + eps).clamp(min=torch.finfo(x.dtype).tiny)
    else:
        # The range of fp16 cannot hold a gradient before it is normalised. And to round once, and
        # not twice as torch does, gains more on real gradients than the Gram form loses in bf16.
        later = dtype is torch.float16 or (dtype is torch.bfloat16 and len(runs) < len(steps))
        x = x if later else x.to(dtype)
        norm = _norm(x).clamp(min=eps)
    # A GPU rounds as it divides, which saves a pass. A CPU would make a temporary for that.
    x = torch.div(x, norm, out=x if x.is_cpu else torch.empty_like(x, dtype=dtype)).to(dtype)
    for run in runs:
        x = _as_torch(x, *run) if as_torch else _iterated(x, run)
    return x.mT if tall else x


def _plan(
    x: torch.Tensor, steps: Sequence[Step], gram: bool | None, precision: str
) -> tuple[torch.dtype, list[Sequence[Step]]]:
    """The type of the products, and the steps in runs that each start from a new G = XX'."""
    auto, count = precision == "auto", len(steps)
    dtype = products.fastest_type(x.dtype, x.device) if auto else getattr(torch, precision)
    is_long = x.shape[-1] > 1.5 * x.shape[-2] and x.shape[-2] >= _SMALLEST_GRAM
    wants_gram = is_long if gram is None else gram
    # AMD's MI200 flushes subnormal fp16 inputs to 0, and most of a Gram matrix is that small.
    has_fp16 = not (x.is_cpu or torch.version.hip)
    if wants_gram and auto and dtype is torch.bfloat16 and (gram or has_fp16):
        dtype = torch.float16 if has_fp16 else torch.float32
    starts: Sequence[int]
    if not wants_gram or (dtype is torch.bfloat16 and not auto):
        starts = range(count)
    elif dtype is torch.bfloat16:
        starts = _in_pairs(tuple(steps))
    else:
        # Rounding makes G drift from XX', and most of all in the first steps.
        starts = [0, *range(2, count, 3)][:count]
    return dtype, [steps[start:stop] for start, stop in itertools.pairwise([*starts, count])]


@functools.lru_cache(maxsize=64)
def _in_pairs(steps: tuple[Step, ...]) -> list[int]:
    """Where runs start in bf16, which diverges on real gradients in a run of more than two steps.

    Even a pair may leave a singular value a few percent too large. So two steps form one only if
    the later steps do not magnify that, as those of a tightly fitted table do.
    """
    values = [torch.linspace(0, 1, 4096, dtype=torch.float64, device="cpu")]
    for step in steps:
        values.append(_mapped(values[-1], [step]))
    starts, stop = [], len(steps)
    while stop:
        worst = _mapped(_OVERSHOOT * values[stop], steps[stop:]).abs().max()
        forgiven = worst <= 1.01 * _OVERSHOOT * values[-1].abs().max()
        stop -= 2 if stop > 2 and forgiven else 1
        starts.append(stop)
    return starts[::-1]


def _mapped(values: torch.Tensor, steps: Sequence[Step]) -> torch.Tensor:
    """What these steps make of singular values."""
    for a, b, c in steps:
        values = a * values + b * values**3 + c * values**5
    return values


def _iterated(x: torch.Tensor, steps: Sequence[Step]) -> torch.Tensor:
    """Several steps as one product QX. Only the small matrices G and Q change in between.

    These are all polynomials in XX', so each of their products is symmetric.
    """
    gram, q = products.symmetric(x, x.mT), None
    for number, (a, b, c) in enumerate(steps, 1):
        # The term aI is kept out of z, since it would round away the rest of the diagonal.
        z = products.symmetric(gram, gram, gram, b, c)
        if len(steps) == 1:
            return _times(z, x, a)
        if q is None:
            # Here Q needs it, and G must follow the very Q that is applied.
            z.diagonal(dim1=-2, dim2=-1).add_(a)
            q, gram = z, products.symmetric(z, products.symmetric(gram, z))
            continue
        if number < len(steps):
            half = products.symmetric(gram, z, gram, a)
            gram = products.symmetric(z, half, half, a)
        q = products.symmetric(z, q, q, a)
    assert q is not None
    return _times(q, x)


def _times(q: torch.Tensor, x: torch.Tensor, a: float = 0) -> torch.Tensor:
    """(Q + aI)X, laid out as X is, since a copy that transposes is slow."""
    if x.mT.is_contiguous():
        return (products.added(x.mT, x.mT, q.mT, a) if a else x.mT @ q.mT).mT
    return products.added(x, q, x, a) if a else q @ x


def _as_torch(x: torch.Tensor, step: Step) -> torch.Tensor:
    gram, (a, b, c) = x @ x.T, step
    return products.added(x, products.added(gram, gram, gram, b, c), x, a)


def _norm(x: torch.Tensor) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True)
    return norm
