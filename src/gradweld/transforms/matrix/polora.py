"""PoLoRA: a rule for the two factors of a LoRA, which sees their product."""

from typing import Annotated, Any

import torch

from gradweld import linalg, ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.linalg import decompositions
from gradweld.linalg.iteration import Coefficients
from gradweld.recipe.arguments import Fraction, Mark, Positive
from gradweld.recipe.stages import rule
from gradweld.recipe.state import State
from gradweld.transforms.bounds import IN_MATRIX

# A stack for A, and one for B.
Pair = tuple[torch.Tensor, torch.Tensor]

_LEAST = 1e-12


@rule(
    state={
        "momentum_buffer": State(),
        "input_square": State(lambda m, n: (1, n), start=_LEAST),
        "output_square": State(lambda m, n: (m, 1), start=_LEAST),
    },
    lr=0.01,
    tuples=lambda pair: [pair],
)
def polora(
    g: Value,
    p: Value,
    s: StateView,
    *,
    pair: tuple[str, str] = ("*lora_A*", "*lora_B*"),
    momentum: Fraction = 0.9,
    beta: Fraction = 0.99,
    damping: Positive = 1e-4,
    coefficients: Annotated[Coefficients, Mark.AS_GIVEN] = "polar_express",
) -> Value:
    """PoLoRA (arXiv 2607.17620): an orthogonalised step for the product BA of a LoRA.

    `pair` has the names of A and B, in which each `*` stands for the same text. Each factor's
    Nesterov momentum is whitened by the other factor, and by a moving mean of the squared gradient
    for each input or output, with the decay `beta`. A step then changes BA by a spectral norm of
    at most about `lr`. If the model scales the product, the change is scaled too.

    The default names are peft's. It keeps a momentum, and one number for each input and output. It
    takes two small decompositions in every step, for which a GPU waits.
    """
    g, key = ops.bounded(g, IN_MATRIX), "output_square" if ops.role() else "input_square"
    s.momentum_buffer = ops.lerp(g, s.momentum_buffer, momentum)
    given = p, g, ops.lerp(g, s.momentum_buffer, momentum), getattr(s, key)
    direction, squares = ops.together(_steps, *given, beta, damping, coefficients, results=2)
    setattr(s, key, squares)
    return direction  # type: ignore[no-any-return]


def _steps(
    weights: Pair,
    gradients: Pair,
    momenta: Pair,
    squares: Pair,
    beta: float,
    damping: float,
    coefficients: Any,
) -> tuple[Pair, Pair]:
    """The directions and the new mean squares."""
    if weights[0].ndim != 3 or weights[1].ndim != 3 or weights[0].shape[-2] != weights[1].shape[-1]:
        shapes = " and ".join(str(tuple(each.shape[1:])) for each in weights)
        raise RecipeError(
            f"polora needs an A of (rank, inputs) and a B of (outputs, rank); got {shapes}"
        )
    # With B transposed, each factor has the rank as its rows, and both follow one formula.
    w, g, u, h = ((a, b.mT) for a, b in (weights, gradients, momenta, squares))
    metric = [_unit(each) + damping for each in h]
    values, vectors = linalg.eigh(
        torch.stack([(x * m) @ x.mT for x, m in zip(w, metric, strict=True)])
    )
    values = values.clamp(min=0) + (damping * values[..., :1]).clamp(min=_LEAST)
    roots = (vectors * values[..., None, :].rsqrt()) @ vectors.mT

    directions, moved = [], []
    for own, other in (0, 1), (1, 0):
        # Only the shapes of the root and the momentum count, and their sizes could overflow.
        root, across = _unit(roots[other]), metric[own].rsqrt()
        whitened = root @ _unit(u[own]) * across
        directions.append(root @ linalg.polar(whitened, coefficients, eps=0) * across)
        new = (roots[other] @ g[own]).square().mean(-2, keepdim=True).clamp(max=2.0**120)
        moved.append(h[own].lerp(new, 1 - beta))
    grams = torch.stack([x @ x.mT for x in (*w, *directions)])
    (spectra,) = decompositions.decomposed(lambda x: [torch.linalg.eigvalsh(x)], grams)
    size_a, size_b, *sizes = spectra[..., -1:, None].clamp(min=0).sqrt()
    divisors = (size * (size_a + size_b) for size in sizes)
    a, b = (d * (1 / x).where(x > 0, 0) for d, x in zip(directions, divisors, strict=True))
    return (a, b.mT), (moved[0], moved[1].mT)


def _unit(x: torch.Tensor) -> torch.Tensor:
    """Each matrix divided by its largest magnitude."""
    return x / x.abs().amax((-2, -1), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
