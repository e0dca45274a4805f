"""SOAP: Adam in the eigenbasis of the gradients' Gram matrices."""

from typing import Annotated, Any

import torch

from gradweld import linalg, ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Number, Value
from gradweld.linalg import decompositions
from gradweld.recipe.arguments import Betas, Count, Mark, NonNegative, Range
from gradweld.recipe.selectors import matrices
from gradweld.recipe.stages import rule
from gradweld.recipe.state import State
from gradweld.transforms.bounds import IN_MATRIX
from gradweld.transforms.matrix import factors
from gradweld.transforms.rules import update_moments

Tensors = list[torch.Tensor]


def _squares(*shape: int, max_dim: int) -> list[tuple[int, int]]:
    return [(size, size) for size in shape if size <= max_dim]


@rule(
    state={
        "exp_avg": State(),
        "exp_avg_sq": State(),
        "rotated_avg": State(lambda *shape: shape),
        "rotated_sq": State(lambda *shape: shape),
        "factors": State(_squares),
        "bases": State(_squares, start=torch.eye),
    },
    on=matrices,
    lr=3e-3,
    flatten=False,
    decoupled=True,
)
def soap(
    g: Value,
    p: Value,
    s: StateView,
    lr: NonNegative,
    betas: Betas = (0.95, 0.95),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.01,
    *,
    factor_beta: Annotated[Number | None, Range(0, 1, "[)")] = None,
    every: Count = 10,
    start: Count = 5,
    max_dim: Count = 10_000,
    original: bool = False,
    kl: Annotated[bool, Mark.ADDED] = False,
) -> Number:
    """SOAP (Vyas et al., 2024): AdamW in a basis that follows the gradients, along each axis.

        W <- W - lr * (L adam(L' G R) R' + weight_decay * W), for the bases L and R

    An axis has a factor, the average of the gradient's Gram matrices with the decay `factor_beta`
    (by default betas[1]), and that factor's eigenvectors as its basis. Axes longer than `max_dim`
    and vectors are not rotated. The first basis is found after update `start`, until when the rule
    is AdamW, and is refined after every `every`-th update from then on.

    `kl=True` is KL-SOAP (Lin et al., 2025): a gradient is whitened along its other axes before it
    enters a factor.

    `original=True` is the authors' code, in which rounding decides the first basis of a matrix that
    is not nearly square. It spends the first update on that basis. With `kl` it is NVIDIA's
    Emerging Optimizers 0.3, in which each gradient shapes the basis before it is rotated.

    The first Gram matrices have low rank, so their eigenvectors are not unique, and two runs of the
    authors' code can end 30% apart. By default a small diagonal of distinct values is therefore
    added before each decomposition. The first basis is found in fp64, since fp32 errs by more than
    the gaps between small eigenvalues. With `kl`, the gradient is whitened by eigenvalues of mean
    1, so that the first one does not outweigh the rest.

    Without `kl`, `original=True` also adds `eps` before Adam's bias correction, and decays the
    weight after the step. With `kl`, add `every=1` for Emerging Optimizers' numbers. For an m x n
    matrix, the state is 2mn + 2m^2 + 2n^2 numbers.
    """
    g = ops.bounded(g, IN_MATRIX)
    is_vector = len(ops.shape()) < 2
    beta = betas[1] if factor_beta is None else factor_beta
    factors_first = kl and original
    if factors_first and not is_vector:
        decay = 1 - (1 - beta) / (1 - beta**s.step)
        how: Any = decay, max_dim, s.bases, eps
        s.factors = ops.call(_with_gradient, s.factors, g, *how, batched=True)
        if s.when(s.step == 1):
            s.bases = ops.call(_eigenvectors, s.factors, otherwise=s.bases, batched=True)
        elif s.due(every):
            _renew(s, max_dim, False, True)
    original = original and not kl
    if original and s.when(s.step == 1):
        if not is_vector:
            s.factors = ops.call(_with_gradient, s.factors, g, beta, max_dim, batched=True)
            s.bases = ops.call(_eigenvectors, s.factors, otherwise=s.bases, batched=True)
        return 0.0

    count = s.step - 1 if original else s.step
    on_root, on_direction = factors.corrections(betas, count, original)
    if is_vector:
        update_moments(g, s, betas)
        direction = s.exp_avg / (ops.sqrt(s.exp_avg_sq) * on_root + eps)
    else:
        moments, adam = (s.rotated_avg, s.rotated_sq, s.bases), (betas, on_root, eps)
        direction, s.rotated_avg, s.rotated_sq = ops.call(
            _rotated_adam, g, *moments, *adam, max_dim, results=3, batched=True
        )
        if not factors_first:
            # Only now, since a gradient that has shaped its own basis is rotated to rounding noise.
            how = beta, max_dim, s.bases if kl else None
            s.factors = ops.call(_with_gradient, s.factors, g, *how, batched=True)
            is_first = not original and s.when(s.step == start)
            if is_first or s.due(every, start=every + (1 if original else start)):
                _renew(s, max_dim, is_first, original)
    return factors.with_decay(direction * (lr * on_direction), p, lr * weight_decay, original)


def _renew(s: StateView, max_dim: int, is_first: bool, original: bool) -> None:
    old, how = (s.bases, s.rotated_avg, s.rotated_sq), (max_dim, is_first, original)
    s.bases, s.rotated_avg, s.rotated_sq = ops.call(
        _renewed, s.factors, *old, *how, results=3, otherwise=old, batched=True
    )


def _axes(x: torch.Tensor, max_dim: int) -> list[int]:
    return [axis for axis in range(1, x.ndim) if x.shape[axis] <= max_dim]


def _with_gradient(
    old: Tensors,
    g: torch.Tensor,
    beta: float,
    max_dim: int,
    bases: Tensors | None = None,
    floor: float | None = None,
) -> Tensors:
    """With `bases`, g is first whitened along the other axes."""
    axes, new = _axes(g, max_dim), []
    roots = [_inverse_root(*pair, floor) for pair in zip(old, bases or (), strict=False)]
    for factor, axis in zip(old, axes, strict=True):
        x = g
        for root, other in zip(roots, axes, strict=False):
            x = x if other == axis else factors.multiplied(x, other, root)
        gram = factors.gram(x, axis)
        new.append(
            factors.averaged(
                factor, gram.div_(g[0].numel() / g.shape[axis]) if bases else gram, beta
            )
        )
    return new


def _inverse_root(factor: torch.Tensor, basis: torch.Tensor, floor: float | None) -> torch.Tensor:
    """An R with RR' near the factor's inverse, from the eigenvalues that the basis suggests.

    Without a `floor` on those, their size does not count. With one, the first factor is the
    gradient's square over the floor, and outweighs the next hundreds of gradients.
    """
    factor = factors.without_ties(factor) if floor is None else factor
    values = (basis * (factor @ basis)).sum(-2, keepdim=True)
    values = values / values.mean(-1, keepdim=True) if floor is None else values.clamp(min=floor)
    return basis * values.rsqrt()


def _rotated(x: torch.Tensor, bases: Tensors, max_dim: int, back: bool = False) -> torch.Tensor:
    for axis, basis in zip(_axes(x, max_dim), bases, strict=True):
        x = factors.multiplied(x, axis, basis.mT if back else basis)
    return x


def _rotated_adam(
    g: torch.Tensor,
    momentum: torch.Tensor,
    squares: torch.Tensor,
    bases: Tensors,
    betas: tuple[float, float],
    on_root: float,
    eps: float,
    max_dim: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The direction and the new moments."""
    turned = factors.without_overflow(_rotated(g, bases, max_dim))
    momentum.lerp_(turned, 1 - betas[0])
    squares.mul_(betas[1]).addcmul_(turned, turned, value=1 - betas[1])
    direction = _rotated(momentum / squares.sqrt().mul_(on_root).add_(eps), bases, max_dim, True)
    return direction, momentum, squares


def _renewed(
    given: Tensors,
    old: Tensors,
    momentum: torch.Tensor,
    squares: torch.Tensor,
    max_dim: int,
    is_first: bool,
    original: bool,
) -> tuple[Tensors, torch.Tensor, torch.Tensor]:
    """New bases, and the moments in them."""
    axes = _axes(squares, max_dim)
    if is_first:
        new, squares = _first_bases(given, squares, axes)
    else:
        given = given if original else list(map(factors.without_ties, given))
        new, squares = _refined(given, old, squares, axes)
    return new, _rotated(_rotated(momentum, old, max_dim, back=True), new, max_dim), squares


def _eigenvectors(given: Tensors) -> Tensors:
    return [linalg.eigh(factor)[1] for factor in given]


def _first_bases(
    given: Tensors, squares: torch.Tensor, axes: list[int]
) -> tuple[Tensors, torch.Tensor]:
    """The second moment keeps its sum along each axis, and divides it as the eigenvalues do."""
    bases = []
    for factor, axis in zip(given, axes, strict=True):
        # In fp32 it errs by a share of the largest eigenvalue, which is more than the gaps between
        # the small ones. Rounding would then pick their vectors, in spite of `without_ties`.
        found = linalg.eigh(factors.without_ties(decompositions.in_fp64(factor)))
        values, vectors = (decompositions.like(each, factor) for each in found)
        shares = _along(values.abs() / values.abs().sum(-1, keepdim=True), axis, squares)
        squares = squares.sum(axis, keepdim=True) * shares
        bases.append(vectors)
    return bases, squares


def _refined(
    given: Tensors, bases: Tensors, squares: torch.Tensor, axes: list[int]
) -> tuple[Tensors, torch.Tensor]:
    """One step of the power iteration, with the vectors sorted by their estimated eigenvalues."""
    refined = []
    for factor, basis, axis in zip(given, bases, axes, strict=True):
        product = factor @ basis
        order = (basis * product).sum(-2).argsort(dim=-1, descending=True, stable=True)
        squares = squares.take_along_dim(_along(order, axis, squares), axis)
        in_order = product.take_along_dim(order[:, None], -1)
        refined.append(decompositions.decomposed(torch.linalg.qr, in_order)[0])
    return refined, squares


def _along(vectors: torch.Tensor, axis: int, x: torch.Tensor) -> torch.Tensor:
    """A vector for each matrix, shaped to broadcast along this axis of x."""
    return vectors.view([size if dim in (0, axis) else 1 for dim, size in enumerate(x.shape)])
