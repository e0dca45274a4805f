"""The rules that torch.optim also has, with its arguments, defaults, state names and results."""

from gradweld import ops
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import Betas, NonNegative, Switch
from gradweld.recipe.stages import rule
from gradweld.trace.frame import StateView
from gradweld.trace.value import Number, Value


def coupled(g: Value, p: Value, weight_decay: Number | None, maximize: bool = False) -> Value:
    """The gradient of the objective with an L2 term, which is torch's usual `weight_decay`."""
    g = -g if maximize else g
    return g if weight_decay is None else g + weight_decay * p


def adam_direction(
    g: Value, s: StateView, betas: tuple[Number, Number], eps: Number, amsgrad: bool = False
) -> Value:
    s.exp_avg = ops.lerp(s.exp_avg, g, 1 - betas[0])
    s.exp_avg_sq = second = betas[1] * s.exp_avg_sq + (1 - betas[1]) * g * g
    if amsgrad:
        s.max_exp_avg_sq = second = ops.maximum(s.max_exp_avg_sq, second)
    root = eps + ops.sqrt(second) * ops.rsqrt(1 - betas[1] ** s.step)
    return s.exp_avg / root * (1 / (1 - betas[0] ** s.step))


@rule(state=["momentum_buffer"], lr=1e-3)
def sgd(
    g: Value,
    p: Value,
    s: StateView,
    momentum: Switch = 0,
    dampening: Switch = 0,
    weight_decay: Switch = 0,
    nesterov: bool = False,
    *,
    maximize: bool = False,
) -> Value:
    """Stochastic gradient descent: b <- momentum * b + (1 - dampening) * g; p <- p - lr * b.

    Keeps `momentum_buffer` unless momentum is 0. Decay is added to the gradient.
    """
    if nesterov and (momentum is None or dampening is not None):
        raise RecipeError("nesterov needs a momentum above 0 and no dampening")
    g = coupled(g, p, weight_decay, maximize)
    if momentum is None:
        return g
    share = 1 if dampening is None else ops.where(s.step > 1, 1 - dampening, 1)
    s.momentum_buffer = momentum * s.momentum_buffer + share * g
    return g + momentum * s.momentum_buffer if nesterov else s.momentum_buffer


@rule(state=["exp_avg", "exp_avg_sq", "max_exp_avg_sq"], lr=1e-3)
def adam(
    g: Value,
    p: Value,
    s: StateView,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    amsgrad: bool = False,
    *,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> Value:
    """Adam (Kingma and Ba, 2015): p <- p - lr * m / (sqrt(v) + eps), with m and v debiased.

    Keeps `exp_avg` and `exp_avg_sq`. Decay is added to the gradient; `adamw` keeps it apart.
    """
    g = coupled(g, p, None if decoupled_weight_decay else weight_decay, maximize)
    direction = adam_direction(g, s, betas, eps, amsgrad)
    return direction + weight_decay * p if decoupled_weight_decay else direction


@rule(state=["exp_avg", "exp_avg_sq", "max_exp_avg_sq"], lr=1e-3, weight_decay=1e-2)
def adamw(
    g: Value,
    p: Value,
    s: StateView,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    *,
    amsgrad: bool = False,
    maximize: bool = False,
) -> Value:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    p <- p - lr * (m / (sqrt(v) + eps) + weight_decay * p). Keeps `exp_avg` and `exp_avg_sq`.
    """
    return adam_direction(-g if maximize else g, s, betas, eps, amsgrad)
