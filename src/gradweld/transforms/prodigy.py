"""Prodigy, which estimates its own rate from all parameters together."""

import math
from typing import Annotated

from gradweld import ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Number, Value
from gradweld.recipe.arguments import Betas, NonNegative, Positive, Range
from gradweld.recipe.stages import rule
from gradweld.recipe.state import State
from gradweld.transforms.bounds import IN_MATRIX

_SHARED = State((), shared=True)


@rule(
    state={
        "exp_avg": State(),
        "exp_avg_sq": State(),
        "gradient_sum": State(narrow=False),
        "first_weight": State(narrow=False),
        "d": State((), shared=True, is_rate=True),
        "d_max": _SHARED,
        "d_numerator": _SHARED,
    },
    lr=1.0,
    decoupled=True,
)
def prodigy(
    g: Value,
    p: Value,
    s: StateView,
    lr: NonNegative,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    *,
    beta3: Annotated[Number | None, Range(0, 1, "[)")] = None,
    d0: Positive = 1e-6,
    d_coef: Positive = 1.0,
    growth_rate: Annotated[Number, Range(1, ends="[]")] = math.inf,
    bias_correction: bool = False,
    safeguard_warmup: bool = False,
) -> Value:
    """Prodigy (Mishchenko and Defazio, 2024): AdamW at the rate lr * d, where d grows from `d0`.

        m, v <- Adam's moving averages, of d * g and of its square
        p <- p - lr * d * (m / (sqrt(v) + d * eps) + weight_decay * p)

    d estimates the distance from the first weights to a solution, from sums over all the rule's
    parameters with the decay `beta3`, by default sqrt(betas[1]). Leave `lr` at 1, or schedule it
    from there, with `safeguard_warmup=True` under a warm-up. `opt.report.estimated_lr` is d.

    Decay is decoupled.
    """
    # The lower bound, which leaves room for the factor d.
    g = ops.bounded(g, IN_MATRIX)
    beta3 = ops.sqrt(betas[1]) if beta3 is None else beta3
    d, largest = (ops.where(each > 0, each, d0) for each in (s.d, s.d_max))
    rate = d * lr
    if bias_correction:
        rate = rate * ops.sqrt(1 - betas[1] ** s.step) / (1 - betas[0] ** s.step)

    s.first_weight = ops.where(s.step == 1, p, s.first_weight)
    s.gradient_sum = beta3 * s.gradient_sum + g * (d / d0 * (d if safeguard_warmup else rate))
    s.exp_avg = ops.lerp(s.exp_avg, d * g, 1 - betas[0])
    s.exp_avg_sq = betas[1] * s.exp_avg_sq + (1 - betas[1]) * (d * g) ** 2
    progress = ops.sum(g * (s.first_weight - p) * (d / d0 * rate), "global")
    length = ops.sum(abs(s.gradient_sum), "global")

    moves, numerator = length > 0, beta3 * s.d_numerator + progress
    estimate = ops.where(moves, d_coef * numerator / length, 0)
    s.d_numerator = ops.where(moves, numerator, s.d_numerator)
    s.d_max = ops.maximum(largest, estimate)
    s.d = ops.minimum(s.d_max, ops.where(d == d0, ops.maximum(d, estimate), d) * growth_rate)
    return (s.exp_avg / (ops.sqrt(s.exp_avg_sq) + s.d * eps) + weight_decay * p) * (rate * moves)
