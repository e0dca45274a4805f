"""GaLore: Adam on a projection of the gradient, whose moments take less memory."""

import torch

from gradweld import linalg, ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Value
from gradweld.linalg import decompositions
from gradweld.recipe.arguments import Betas, Count, NonNegative
from gradweld.recipe.selectors import matrices
from gradweld.recipe.stages import rule
from gradweld.recipe.state import State
from gradweld.transforms.bounds import IN_MATRIX
from gradweld.transforms.matrix import factors
from gradweld.transforms.rules import update_moments

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_PROJECTED = State(lambda m, n, *, rank: (min(rank, m, n), max(m, n)))


@rule(
    state={
        "exp_avg": State(),
        "exp_avg_sq": State(),
        "basis": State(lambda m, n, *, rank: (min(m, n), min(rank, m, n))),
        "projected_avg": _PROJECTED,
        "projected_sq": _PROJECTED,
    },
    on=matrices,
    lr=1e-3,
    decoupled=True,
)
def galore(
    g: Value,
    p: Value,
    s: StateView,
    lr: NonNegative,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0,
    *,
    rank: Count = 128,
    every: Count = 200,
    scale: NonNegative = 0.25,
    original: bool = False,
) -> Value:
    """GaLore (Zhao et al., 2024): AdamW within the gradient's top `rank` singular directions.

        W <- W - lr * (scale * P adam(P' G) + weight_decay * W), for the directions P

    The directions lie on a matrix's short side. They are found on the first update and on every
    `every`-th after it, and the moments are carried over to them. The step is multiplied by
    `scale`. A vector takes AdamW's step, with no projection and no `scale`.

    `original=True` is the authors' code, which leaves the moments as they are under new directions.

    It also adds `eps` before Adam's bias correction, and decays the weight after the step. The
    largest entry of each singular vector is made positive. By default, ties between directions are
    broken as in `soap`. For an m x n matrix with m <= n, the state is rank * (m + 2n) numbers.
    """
    g = ops.bounded(g, IN_MATRIX)
    on_root, on_direction = factors.corrections(betas, s.step, original)
    if len(ops.shape()) < 2:
        update_moments(g, s, betas)
        direction = s.exp_avg / (ops.sqrt(s.exp_avg_sq) * on_root + eps)
    else:
        state = s.basis, s.projected_avg, s.projected_sq
        if s.due(every):
            state = ops.call(
                _renewed, g, *state, original, results=3, otherwise=state, batched=True
            )
            s.basis = state[0]
        direction, s.projected_avg, s.projected_sq = ops.call(
            _projected_adam, g, *state, betas, on_root, eps, results=3, batched=True
        )
        on_direction = on_direction * scale
    return factors.with_decay(direction * (lr * on_direction), p, lr * weight_decay, original)


def _wide(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Transposes x if the rows of `like` are not its short side."""
    return x.mT if like.shape[-2] >= like.shape[-1] else x


def _renewed(
    g: torch.Tensor, old: torch.Tensor, first: torch.Tensor, second: torch.Tensor, original: bool
) -> Tensors:
    g, rank = _wide(g, g), old.shape[-1]
    if original:
        basis = decompositions.decomposed(torch.linalg.svd, g, full_matrices=False)[0][..., :rank]
        # The moments are not carried over, so the result depends on signs that the SVD leaves open.
        largest = basis.take_along_dim(basis.abs().argmax(-2, keepdim=True), -2)
        return basis * largest.sign(), first, second
    basis = linalg.eigh(factors.without_ties(g @ g.mT))[1][..., :rank]
    overlap = basis.mT @ old
    # A mean, so that a direction that is new starts from the usual size and takes no large step.
    shares = overlap.square() + torch.finfo(g.dtype).eps
    return basis, overlap @ first, shares / shares.sum(-1, keepdim=True) @ second


def _projected_adam(
    g: torch.Tensor,
    basis: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor,
    betas: tuple[float, float],
    on_root: float,
    eps: float,
) -> Tensors:
    projected = factors.without_overflow(basis.mT @ _wide(g, g))
    first.lerp_(projected, 1 - betas[0])
    second.mul_(betas[1]).addcmul_(projected, projected, value=1 - betas[1])
    return _wide(basis @ (first / (second.sqrt() * on_root + eps)), g), first, second
