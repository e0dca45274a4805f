"""Rules that torch.optim lacks, and that need only elementwise ops and norms."""

import math
from typing import Annotated, Any

from gradweld import ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Number, Value
from gradweld.recipe.arguments import Betas, Mark, NonNegative, Positive, Range
from gradweld.recipe.stages import rule
from gradweld.recipe.state import State
from gradweld.transforms.rules import ADAM_MOMENTS, adam_direction


@rule(state=["exp_avg"], lr=1e-4)
def lion(g: Value, p: Value, s: StateView, betas: Betas = (0.9, 0.99)) -> Value:
    """Lion (Chen et al., 2023): steps by the sign of a blend of gradient and momentum.

        p <- p - lr * (sign(betas[0] * m + (1 - betas[0]) * g) + weight_decay * p)
        m <- betas[1] * m + (1 - betas[1]) * g

    Keeps m as `exp_avg`.
    """
    g = ops.bounded(g)
    direction = ops.sign(ops.lerp(g, s.exp_avg, betas[0]))
    s.exp_avg = ops.lerp(g, s.exp_avg, betas[1])
    return direction


@rule(state=["exp_avg", "exp_avg_sq"], lr=1e-3, continues=ADAM_MOMENTS)
def lamb(
    g: Value,
    p: Value,
    s: StateView,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0,
    *,
    trust_ratio: bool = True,
) -> Value:
    """LAMB (You et al., 2020): Adam's direction d, scaled to each tensor's norm.

        u = d + weight_decay * p
        p <- p - lr * u * |p| / |u|

    Keeps `exp_avg` and `exp_avg_sq`. `override(trust_ratio=False, on=...)` exempts tensors from the
    scaling.
    """
    update = adam_direction(g, s, betas, eps) + weight_decay * p
    return update * _trust(p, update, 1, 0) if trust_ratio else update


@rule(state=["momentum_buffer"])
def lars(
    g: Value,
    p: Value,
    s: StateView,
    lr: NonNegative,
    momentum: NonNegative = 0.9,
    weight_decay: NonNegative = 0,
    trust_coefficient: Positive = 1e-3,
    eps: NonNegative = 0,
    *,
    nesterov: bool = False,
    trust_ratio: bool = True,
) -> Value:
    """LARS (You et al., 2017): momentum on gradients that are scaled to each tensor's norm.

        u = g + weight_decay * p
        b <- momentum * b + lr * u * trust_coefficient * |p| / (|u| + eps)
        p <- p - b

    Keeps b as `momentum_buffer`, with the rate inside it as in the paper.
    `override(trust_ratio=False, on=...)` exempts tensors from the scaling.
    """
    update = g + weight_decay * p
    step = update * (lr * _trust(p, update, trust_coefficient, eps) if trust_ratio else lr)
    s.momentum_buffer = momentum * s.momentum_buffer + step
    return step + momentum * s.momentum_buffer if nesterov else s.momentum_buffer


def _trust(p: Value, update: Value, coefficient: Number, eps: Number) -> Value:
    size, length = ops.norm(p), ops.norm(update)
    return ops.where((size > 0) & (length > 0), coefficient * size / (length + eps), 1)


@rule(
    state={
        "z": State(narrow=False),
        "exp_avg_sq": State(),
        "weight_sum": State(()),
        "lr_max": State(()),
    },
    lr=2.5e-3,
)
def schedule_free_adamw(
    g: Value,
    p: Value,
    s: StateView,
    lr: NonNegative,
    betas: Annotated[tuple[Number, Number], Range(0, 1)] = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    weight_lr_power: NonNegative = 2.0,
) -> Value:
    """Schedule-free AdamW (Defazio et al., 2024). Evaluate and export through `averaged()`.

        z <- z - lr * (g / (sqrt(v / (1 - betas[1]^t)) + eps) + weight_decay * p)
        x <- the mean of z so far
        p <- betas[0] * x + (1 - betas[0]) * z

    The gradient is taken at p, and `averaged()` shows x. Keeps `z`, and v as `exp_avg_sq`. It needs
    no decay of the rate, but does want a warm-up.

    Each update counts in the mean by the largest rate so far, to the power `weight_lr_power`. At a
    constant rate that gives Optax's result. Under a schedule they differ, since Optax reads the
    rate one update later.

    The mean has no batch-norm statistics of its own. Before you evaluate, run some batches in
    training mode inside `averaged()`.
    """
    g = ops.bounded(g)
    s.exp_avg_sq = betas[1] * s.exp_avg_sq + (1 - betas[1]) * g * g
    root = eps + ops.sqrt(s.exp_avg_sq) * ops.rsqrt(1 - betas[1] ** s.step)
    direction = g / root + weight_decay * p
    z = ops.where(s.weight_sum > 0, s.z, p)
    s.z = z - lr * direction
    s.lr_max = ops.maximum(s.lr_max, lr)
    s.weight_sum += s.lr_max**weight_lr_power
    share = ops.where(s.weight_sum > 0, s.lr_max**weight_lr_power / s.weight_sum, 0)
    return share * (p - z) + lr * (1 - betas[0] * (1 - share)) * direction


@schedule_free_adamw.evaluated_as
def _(p: Value, s: StateView, betas: tuple[Value, Value], **_: Any) -> Value:
    return ops.where(s.weight_sum > 0, ops.lerp(p, s.z, 1 - 1 / betas[0]), p)


@rule(
    state={"exp_avg": State(), "exp_avg_slow": State(narrow=False), "exp_avg_sq": State()},
    lr=1e-3,
    continues=ADAM_MOMENTS,
)
def ademamix(
    g: Value,
    p: Value,
    s: StateView,
    betas: Annotated[tuple[Number, ...], Range(0, 1, "[)"), Mark.ZERO_IS_OFF] = (
        0.9,
        0.999,
        0.9999,
    ),
    alpha: NonNegative = 2.0,
    eps: NonNegative = 1e-8,
    *,
    beta3_warmup: Annotated[int, Range(0, ends="[)")] = 0,
    alpha_warmup: Annotated[int, Range(0, ends="[)")] = 0,
) -> Value:
    """AdEMAMix (Pagliardini et al., 2024): AdamW, with `alpha` times a slow momentum added.

        s <- betas[2] * s + (1 - betas[2]) * g
        d = (m / (1 - betas[0]^t) + alpha * s) / (sqrt(v / (1 - betas[1]^t)) + eps)
        p <- p - lr * (d + weight_decay * p)

    `betas` are the decays of the fast momentum, the second moment and the slow momentum. Over their
    warm-ups, in updates, `alpha` rises from 0 and the slow decay from the fast one. Keeps `exp_avg`
    unless betas[0] is 0, `exp_avg_slow` and `exp_avg_sq`.
    """
    fast, second, slow = (0.0 if beta is None else beta for beta in betas)
    if alpha_warmup:
        alpha = alpha * ops.minimum(s.step / alpha_warmup, 1)
    if beta3_warmup:
        # It is the half-life that rises evenly.
        lives = (math.log(0.5) / ops.log(beta + 1e-8) for beta in (fast, slow))
        life = ops.lerp(*lives, s.step / beta3_warmup)  # type: ignore[call-arg]
        slow = ops.where(s.step < beta3_warmup, 0.5 ** (1 / life), slow)
    momentum = g = ops.bounded(g)
    if betas[0] is not None:
        s.exp_avg = ops.lerp(s.exp_avg, g, 1 - fast)
        momentum = s.exp_avg * (1 / (1 - fast**s.step))
    s.exp_avg_slow = ops.lerp(s.exp_avg_slow, g, 1 - slow)
    s.exp_avg_sq = second * s.exp_avg_sq + (1 - second) * g * g
    root = eps + ops.sqrt(s.exp_avg_sq) * ops.rsqrt(1 - second**s.step)
    return (momentum + alpha * s.exp_avg_slow) / root
