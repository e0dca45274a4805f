"""Muon and NorMuon: the momentum, orthogonalised."""

from typing import Annotated, Any, Literal

import torch

from gradweld import ops
from gradweld.compiler.ir import node as ir
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Number, Value, real
from gradweld.errors import RecipeError
from gradweld.linalg.iteration import Coefficients, Precision, polar, table
from gradweld.recipe.arguments import Count, Fraction, Mark, NonNegative, Positive, Range
from gradweld.recipe.selectors import matrices
from gradweld.recipe.stages import rule
from gradweld.recipe.state import State
from gradweld.transforms.bounds import IN_MATRIX
from gradweld.transforms.matrix import whitening
from gradweld.transforms.matrix.whitening import Decay, Tensors

_ADDED = Mark.ADDED
Scaling = Literal["original", "match_rms_adamw", "spectral_unclamped", "unit_rms", "unscaled", None]


@rule(
    state={
        "momentum_buffer": State(),
        "slow_momentum_buffer": State(),
        "row_mean_square": State(lambda m, n: (m, 1)),
        **whitening.STATE,
    },
    on=matrices,
    lr=1e-3,
    weight_decay=0.1,
)
def muon(
    g: Value,
    p: Value,
    s: StateView,
    *,
    momentum: NonNegative = 0.95,
    nesterov: bool = True,
    ns_coefficients: Annotated[tuple[Number, ...], Range()] = (3.4445, -4.7750, 2.0315),
    eps: NonNegative = 1e-7,
    ns_steps: Annotated[int, Range(0, 100, "[)")] = 5,
    adjust_lr_fn: Scaling = None,
    stacked: Literal[True, False, None] = None,
    coefficients: Annotated[Coefficients | None, Mark.AS_GIVEN, _ADDED] = None,
    safety: Annotated[Number | None, Range(0), _ADDED] = None,
    summed: Annotated[bool, _ADDED] = False,
    normuon: Annotated[Number | None, Range(0, 1, "[)"), _ADDED] = None,
    normuon_eps: Annotated[NonNegative, _ADDED] = 1e-10,
    gram: Annotated[Literal[True, False, None], _ADDED] = None,
    precision: Annotated[Precision, _ADDED] = "auto",
    slow_momentum: Annotated[Number | None, Range(0, 1, "[)"), _ADDED] = None,
    slow_share: Annotated[Fraction, _ADDED] = 0.56,
    whiten: Annotated[Number | None, Range(0, 0.5, "[]"), _ADDED] = None,
    whiten_beta: Annotated[Decay, _ADDED] = 0.9,
    whiten_eps: Annotated[Positive, _ADDED] = 0.03,
    whiten_every: Annotated[Count, _ADDED] = 5,
    whiten_max_dim: Annotated[Count, _ADDED] = 4096,
) -> Value:
    """Muon (Jordan et al., 2024): steps along the orthogonalised momentum.

        M <- momentum * M + (1 - momentum) * G
        U = momentum * M + (1 - momentum) * G, or M without Nesterov's momentum
        W <- W - lr * (scale * polar(U) + weight_decay * W)

    polar(U) has U's singular vectors, and singular values near 1. The arguments up to
    `adjust_lr_fn` are torch's, and with no others this is torch's formula. For torch's very
    numbers, pass `precision="bfloat16", gram=False`, or use `gw.optim.Muon`. Keeps M as
    `momentum_buffer`.

    Args:
        adjust_lr_fn: The scale for an m x n matrix. It is sqrt(max(1, m / n)) by default or with
            "original", 0.2 * sqrt(max(m, n)) with "match_rms_adamw", sqrt(m / n) with
            "spectral_unclamped", sqrt(max(m, n)) with "unit_rms", and 1 with "unscaled".
        stacked: Whether a tensor of more than two dimensions is a stack of matrices, such as
            experts, or is flattened to (outputs, rest). By default three dimensions are a stack,
            unless a convolution owns them.
        coefficients: Replaces `ns_coefficients` and `ns_steps`. It is "polar_express", "jordan",
            "you", "deepseek", or a list with an (a, b, c) for each step of the iteration.
        safety: The iteration starts from U / (safety * |U| + eps). It is 1.02 for Polar Express,
            and otherwise 1.
        summed: M <- momentum * M + G, which differs from the average if `momentum` has a schedule.
        normuon: NorMuon (Li et al., 2025), with a decay such as 0.95. It divides each row by the
            root of its moving mean square, and restores the matrix's norm.
        gram: Iterates on the small Gram matrix, which takes fewer operations. By default it does so
            where the short side is at least 128, and the long side over 1.5 times that. The whole
            Gram form diverges in bf16, so a CPU then takes it two steps at a time, and only where
            the later steps do not magnify the error. It is off with `precision="bfloat16"`.
        precision: The type of the products. "auto" is fp64 for fp64 weights. Otherwise it is bf16
            where the hardware has that, and fp32 on other CPUs. It is fp16 on older GPUs, and for
            the Gram form on NVIDIA's.
        slow_momentum: The decay of a second average, such as 0.98. It has the share `slow_share` of
            the momentum.
        whiten: An exponent such as 0.25. The step is then polar(UP)P, at the norm of the polar
            factor, with P = (R + whiten_eps)^-whiten (arXiv 2603.09697). For n inputs it keeps
            2n^2 more numbers.
        whiten_every: How often R and P are renewed. R is a moving average of those updates' G'G,
            with the decay `whiten_beta`. Each term, and the whole, have a mean eigenvalue of 1.
        whiten_max_dim: A matrix of more inputs is not whitened.
    """
    if len(shape := ops.shape()) < 2:
        raise RecipeError("it needs matrices. Write on=gw.matrices, and add a rule for the rest")
    if gram and precision == "bfloat16":
        raise RecipeError(
            'the Gram form diverges in bf16. Write precision="float16", or leave it out'
        )
    g = ops.bounded(g, IN_MATRIX)
    if summed and slow_momentum is not None:
        raise RecipeError("slow_momentum mixes two averages, so it cannot go with summed=True")
    if summed:
        s.momentum_buffer = momentum * s.momentum_buffer + g
        update = g + momentum * s.momentum_buffer if nesterov else s.momentum_buffer
    else:
        s.momentum_buffer = update = _lerp(s.momentum_buffer, g, 1 - momentum)
        if slow_momentum is not None:
            s.slow_momentum_buffer = ops.lerp(g, s.slow_momentum_buffer, slow_momentum)
            update = ops.lerp(update, s.slow_momentum_buffer, slow_share)
        update = _lerp(g, update, momentum) if nesterov else update

    whitener: Any = ()
    if whiten is not None:
        whitener = whitening.whitener(g, s, whiten, whiten_beta, whiten_eps, whiten_every)

    steps: Any = (ns_coefficients,) * ns_steps
    if coefficients is not None:
        if ns_steps != 5:
            raise RecipeError("ns_steps has no effect beside coefficients, whose length decides")
        steps, usual = table(coefficients)
        safety = usual if safety is None else safety
    iteration = steps, safety, eps, gram, precision
    held = torch.bfloat16 if precision in ("auto", "bfloat16") else None
    if normuon is None:
        direction = ops.call(orthogonalised, update, whitener, iteration, batched=True, dtype=held)
    else:
        rows = s.row_mean_square, normuon, normuon_eps
        direction, s.row_mean_square = ops.call(
            _normuon, update, whitener, iteration, *rows, results=2, batched=True, dtype=held
        )
    return direction * _scale(adjust_lr_fn, *shape)  # type: ignore[no-any-return]


def _lerp(start: Value, end: Value, weight: Number) -> Value:
    """torch's lerp to the last bit, which the rounding to bf16 and the iteration would magnify.

    torch rounds the weight to the tensors' type before it subtracts 1, so the kernel must too.
    """
    return ops.lerp(start, end, Value(ir.spread(real(weight))))


def _scale(kind: Scaling, rows: Value, columns: Value) -> Number:
    if kind in ("original", None):
        return ops.sqrt(ops.maximum(1, rows / columns))
    if kind == "spectral_unclamped":
        return ops.sqrt(rows / columns)
    if kind == "unscaled":
        return 1.0
    return (0.2 if kind == "match_rms_adamw" else 1) * ops.sqrt(ops.maximum(rows, columns))


def orthogonalised(update: torch.Tensor, whitener: Tensors, iteration: Any) -> torch.Tensor:
    return whitening.times_at_norm(polar(whitening.times(update, whitener), *iteration), whitener)


def _normuon(
    update: torch.Tensor,
    whitener: Tensors,
    iteration: Any,
    mean_square: torch.Tensor,
    beta: float,
    eps: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row divided by its usual size, and the whole brought back to its norm."""
    direction = orthogonalised(update, whitener, iteration)
    rows = torch.linalg.vector_norm(direction.to(update.dtype), dim=-1, keepdim=True)
    mean_square = mean_square.lerp(rows.square() / update.shape[-1], 1 - beta)
    tiny = torch.finfo(update.dtype).tiny
    factor = 1 / (mean_square.sqrt() + eps).clamp(min=tiny)
    before, after = (
        torch.linalg.vector_norm(x, dim=-2, keepdim=True) for x in (rows, rows * factor)
    )
    return direction * (factor * (before / after.clamp(min=max(eps, tiny)))), mean_square
