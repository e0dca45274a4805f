"""Shampoo, in blocks and with the step length of Adam."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradweld import linalg, ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Value
from gradweld.recipe.arguments import Betas, Count, Fraction, NonNegative
from gradweld.recipe.selectors import matrices
from gradweld.recipe.stages import rule
from gradweld.recipe.state import State
from gradweld.transforms.bounds import IN_MATRIX
from gradweld.transforms.matrix import factors
from gradweld.transforms.rules import update_moments

Tensors = list[torch.Tensor]


def _squares(*shape: int, block: int) -> list[tuple[int, int]]:
    """One for each axis of each block."""
    sizes = ([min(block, size - at) for at in range(0, size, block)] for size in shape)
    return [(size, size) for sides in itertools.product(*sizes) for size in sides]


@rule(
    state={
        "exp_avg": State(),
        "exp_avg_sq": State(),
        "factors": State(_squares),
        "roots": State(_squares, start=torch.eye),
    },
    on=matrices,
    lr=1e-3,
    flatten=False,
)
def shampoo(
    g: Value,
    p: Value,
    s: StateView,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    *,
    factor_beta: Fraction = 0.999,
    root_eps: NonNegative = 1e-12,
    relative_eps: NonNegative = 1e-6,
    every: Count = 10,
    start: Count = 5,
    block: Count = 1024,
) -> Value:
    """Shampoo (Gupta et al., 2018; Shi et al., 2023), with each block's step as long as Adam's.

        D = L^(-1/4) M R^(-1/4), for a matrix with the factors L and R and the momentum M
        W <- W - lr * (D * |Adam's direction| / |D| + weight_decay * W)

    A tensor of k axes is cut into blocks of at most `block` along each. Each axis of a block has
    a factor F, the average of the gradient's Gram matrices with the decay `factor_beta`, or their
    sum if that is 1. The momentum is multiplied along it by (F + e)^(-1/2k), where e is `root_eps`
    plus `relative_eps` times F's largest eigenvalue. These roots are found on update `start`, until
    when the rule is AdamW, and on every later one that `every` divides.

    `betas` and `eps` are Adam's. `relative_eps=0` is the authors' code, in which a factor of low
    rank magnifies rounding noise.

    Axes are never merged. Each block keeps as much state as `soap` does.
    """
    g = ops.bounded(g, IN_MATRIX)
    update_moments(g, s, betas)
    on_root, debiased = factors.corrections(betas, s.step, original=False)
    momentum = s.exp_avg * debiased
    adam = momentum / (ops.sqrt(s.exp_avg_sq) * on_root + eps)
    if not (axes := len(ops.shape())):
        return adam
    s.factors = ops.call(_with_gradient, s.factors, g, factor_beta, block, batched=True)
    if s.when(s.step < start):
        return adam
    if s.when((s.step == start) | (s.step % every == 0)):
        mass = ops.where(factor_beta < 1, 1 - factor_beta**s.step, 1)
        power = s.factors, mass, root_eps, relative_eps, -1 / (2 * axes)
        s.roots = ops.call(_inverse_roots, *power, otherwise=s.roots, batched=True)
    return ops.call(_preconditioned, momentum, adam, s.roots, block, batched=True)  # type: ignore[no-any-return]


def _blocks(shape: Sequence[int], block: int) -> Iterator[tuple[Any, ...]]:
    """An index for each block of a stack, in the order of the factors."""
    cuts = ([slice(at, at + block) for at in range(0, size, block)] for size in shape[1:])
    return itertools.product([slice(None)], *cuts)


def _with_gradient(old: Tensors, g: torch.Tensor, beta: float, block: int) -> Tensors:
    grams = (
        factors.gram(g[at], axis) for at in _blocks(g.shape, block) for axis in range(1, g.ndim)
    )
    return [factors.averaged(factor, new, beta) for factor, new in zip(old, grams, strict=True)]


def _inverse_roots(
    given: Tensors, mass: float, eps: float, relative_eps: float, power: float
) -> Tensors:
    return [linalg.power(each / mass, power, eps=eps, relative_eps=relative_eps) for each in given]


def _preconditioned(
    momentum: torch.Tensor, adam: torch.Tensor, roots: Tensors, block: int
) -> torch.Tensor:
    axes, remaining = tuple(range(1, momentum.ndim)), iter(roots)
    for at in _blocks(momentum.shape, block):
        x = momentum[at]
        for axis in axes:
            x = factors.multiplied(x, axis, next(remaining))
        wanted, own = (torch.linalg.vector_norm(y, dim=axes, keepdim=True) for y in (adam[at], x))
        # A block that has overflowed keeps Adam's step.
        finite, x = own.isfinite(), x * (wanted / (own + 1e-16))
        adam[at] = x if finite.is_cpu and finite.all() else x.where(finite, adam[at])
    return adam
