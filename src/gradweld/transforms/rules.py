"""The rules that torch.optim also has, with its arguments, defaults, state names and results."""

from gradweld import ops
from gradweld.errors import RecipeError
from gradweld.ir.program import State
from gradweld.recipe.arguments import Betas, Fraction, NonNegative, Switch
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.stages import Rule, defines, rule
from gradweld.recipe.transform import Arguments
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
    weight_decay: NonNegative = 0,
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
    return adam_direction(g, s, betas, eps, amsgrad)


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


@rule(state=["square_avg", State("grad_avg", storage="cancels"), "momentum_buffer"], lr=1e-2)
def rmsprop(
    g: Value,
    p: Value,
    s: StateView,
    alpha: Fraction = 0.99,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    momentum: Switch = 0,
    centered: bool = False,
    *,
    maximize: bool = False,
) -> Value:
    """RMSprop (Tieleman and Hinton, 2012): p <- p - lr * g / (sqrt(v) + eps).

    Keeps `square_avg`, and `grad_avg` and `momentum_buffer` if it is centered or has momentum.
    """
    g = coupled(g, p, weight_decay, maximize)
    s.square_avg = variance = alpha * s.square_avg + (1 - alpha) * g * g
    if centered:
        s.grad_avg = ops.lerp(s.grad_avg, g, 1 - alpha)
        # Under a steady gradient, rounding can take the difference below 0.
        variance = ops.maximum(variance - s.grad_avg**2, 0)
    direction = g / (ops.sqrt(variance) + eps)
    if momentum is not None:
        s.momentum_buffer = direction = momentum * s.momentum_buffer + direction
    return direction


class _Adagrad(Rule):
    def initial(self, arguments: Arguments, parameter: Parameter, seed: int) -> Arguments:
        return {"sum": float(arguments["initial_accumulator_value"])}


@defines(_Adagrad, "sum", lr=1e-2)
def adagrad(
    g: Value,
    p: Value,
    s: StateView,
    lr_decay: NonNegative = 0,
    weight_decay: NonNegative = 0,
    initial_accumulator_value: NonNegative = 0,
    eps: NonNegative = 1e-10,
    *,
    maximize: bool = False,
) -> Value:
    """Adagrad (Duchi et al., 2011): p <- p - lr * g / (sqrt(sum of g^2) + eps). Keeps `sum`."""
    g = coupled(g, p, weight_decay, maximize)
    s.sum = s.sum + g * g
    return g / (ops.sqrt(s.sum) + eps) * (1 / (1 + (s.step - 1) * lr_decay))


@rule(state=["square_avg", "acc_delta"], lr=1.0)
def adadelta(
    g: Value,
    p: Value,
    s: StateView,
    rho: Fraction = 0.9,
    eps: NonNegative = 1e-6,
    weight_decay: NonNegative = 0,
    *,
    maximize: bool = False,
) -> Value:
    """Adadelta (Zeiler, 2012): d = g * sqrt((u + eps) / (v + eps)), where u averages d^2.

    Keeps v as `square_avg` and u as `acc_delta`.
    """
    g = coupled(g, p, weight_decay, maximize)
    s.square_avg = rho * s.square_avg + (1 - rho) * g * g
    delta = ops.sqrt((s.acc_delta + eps) / (s.square_avg + eps)) * g
    s.acc_delta = rho * s.acc_delta + (1 - rho) * delta * delta
    return delta


@rule(state=["exp_avg", "exp_inf"], lr=2e-3)
def adamax(
    g: Value,
    p: Value,
    s: StateView,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    *,
    maximize: bool = False,
) -> Value:
    """Adamax (Kingma and Ba, 2015): Adam with a decaying maximum of |g| for sqrt(v).

    Keeps `exp_avg` and `exp_inf`.
    """
    g = coupled(g, p, weight_decay, maximize)
    s.exp_avg = ops.lerp(s.exp_avg, g, 1 - betas[0])
    s.exp_inf = ops.maximum(betas[1] * s.exp_inf, abs(g) + eps)
    return s.exp_avg / s.exp_inf * (1 / (1 - betas[0] ** s.step))
