"""The rules that torch.optim also has, with its arguments, defaults, state names and results."""

import math
from typing import Annotated

from gradweld import ops
from gradweld.compiler.ir.node import SCALAR
from gradweld.compiler.ir.program import TracedState
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Number, Value
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import Betas, Finite, Fraction, NonNegative, Range, Switch
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.rules import Rule, RuleWithoutDecay
from gradweld.recipe.stages import defines, rule
from gradweld.recipe.transform import Arguments

_ANY = Range(-math.inf, math.inf, "[]")
_DECOUPLED = {"decoupled_weight_decay": True}
# These rules keep Adam's two moments, so each can go on from any other's.
ADAM_MOMENTS = dict.fromkeys(
    ("adam", "adamw", "nadam", "radam", "lamb", "ademamix"), ("exp_avg", "exp_avg_sq")
)
_WITH_MAXIMUM = ADAM_MOMENTS | dict.fromkeys(
    ("adam", "adamw"), ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
)


def coupled(g: Value, p: Value, weight_decay: Number | None, maximize: bool = False) -> Value:
    """The gradient of the objective with an L2 term, which is torch's usual `weight_decay`."""
    g = -g if maximize else g
    return g if weight_decay is None else g + weight_decay * p


def update_moments(g: Value, s: StateView, betas: tuple[Number, Number]) -> None:
    g = ops.bounded(g)
    s.exp_avg = ops.lerp(s.exp_avg, g, 1 - betas[0])
    s.exp_avg_sq = betas[1] * s.exp_avg_sq + (1 - betas[1]) * g * g


def adam_direction(
    g: Value, s: StateView, betas: tuple[Number, Number], eps: Number, amsgrad: bool = False
) -> Value:
    update_moments(g, s, betas)
    second = s.exp_avg_sq
    if amsgrad:
        s.max_exp_avg_sq = second = ops.maximum(s.max_exp_avg_sq, second)
    root = eps + ops.sqrt(second) * ops.rsqrt(1 - betas[1] ** s.step)
    return s.exp_avg / root * (1 / (1 - betas[0] ** s.step))


class _SGD(Rule):
    def conflict(self, arguments: Arguments) -> str | None:
        if arguments["nesterov"] and (arguments["momentum"] == 0 or arguments["dampening"] != 0):
            return "nesterov needs a momentum above 0 and no dampening"
        return None


@defines(_SGD, "momentum_buffer", lr=1e-3)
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
    """Stochastic gradient descent, as in torch.

        b <- momentum * b + (1 - dampening) * g
        p <- p - lr * b

    With `nesterov=True` it steps along g + momentum * b. Keeps b as `momentum_buffer`, unless the
    momentum is 0. Decay is added to the gradient.
    """
    g = coupled(g, p, weight_decay, maximize)
    if momentum is None:
        return g
    share = 1 if dampening is None else ops.where(s.step > 1, 1 - dampening, 1)
    s.momentum_buffer = momentum * s.momentum_buffer + share * g
    return g + momentum * s.momentum_buffer if nesterov else s.momentum_buffer


class _EitherDecay(Rule):
    """The function adds the decay to the gradient, unless `decoupled_weight_decay` is set."""

    def decays(self, arguments: Arguments) -> bool:
        return bool(arguments["decoupled_weight_decay"])


class _Adam(_EitherDecay):
    def switches_in_torch(self, saver: str) -> Arguments | None:
        # In torch, Adam and AdamW are one class with a switch in the group.
        return _DECOUPLED if saver == "adamw" else super().switches_in_torch(saver)


@defines(_Adam, "exp_avg", "exp_avg_sq", "max_exp_avg_sq", continues=_WITH_MAXIMUM, lr=1e-3)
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
    """Adam (Kingma and Ba, 2015), as in torch.

        m <- betas[0] * m + (1 - betas[0]) * g
        v <- betas[1] * v + (1 - betas[1]) * g^2
        d = m / (1 - betas[0]^t) / (sqrt(v / (1 - betas[1]^t)) + eps)
        p <- p - lr * d

    Keeps m as `exp_avg` and v as `exp_avg_sq`. Decay is added to the gradient, unless
    `decoupled_weight_decay=True` keeps it apart as `adamw` does.
    """
    g = coupled(g, p, None if decoupled_weight_decay else weight_decay, maximize)
    return adam_direction(g, s, betas, eps, amsgrad)


class _AdamW(Rule):
    def as_torch_reads(self, values: Arguments) -> Arguments:
        if values["weight_decay"] and not values.get("decoupled_weight_decay", True):
            raise RecipeError(
                "AdamW's decoupled_weight_decay cannot be turned off. Use gw.optim.Adam, whose "
                "groups can have it either way"
            )
        return values

    def saver_in_torch(self, group: Arguments) -> str:
        coupled = group.get("decoupled_weight_decay") is False and group.get("weight_decay")
        return "adam" if coupled else "adamw"

    def switches_in_torch(self, saver: str) -> Arguments | None:
        return _DECOUPLED if saver in ("adam", "adamw") else None


@defines(
    _AdamW,
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    continues=_WITH_MAXIMUM,
    lr=1e-3,
    weight_decay=1e-2,
)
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

        m <- betas[0] * m + (1 - betas[0]) * g
        v <- betas[1] * v + (1 - betas[1]) * g^2
        d = m / (1 - betas[0]^t) / (sqrt(v / (1 - betas[1]^t)) + eps)
        p <- p - lr * (d + weight_decay * p)

    Keeps m as `exp_avg` and v as `exp_avg_sq`. `amsgrad=True` uses the largest v so far.
    """
    return adam_direction(-g if maximize else g, s, betas, eps, amsgrad)


class _RMSprop(Rule):
    def as_torch_reads(self, values: Arguments) -> Arguments:
        momentum = values["momentum"]
        return {**values, "momentum": max(momentum, 0.0)} if isinstance(momentum, float) else values


@defines(
    _RMSprop, "square_avg", TracedState("grad_avg", storage="cancels"), "momentum_buffer", lr=1e-2
)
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
    """RMSprop (Tieleman and Hinton, 2012), as in torch.

        v <- alpha * v + (1 - alpha) * g^2
        p <- p - lr * g / (sqrt(v) + eps)

    Keeps v as `square_avg`, and `grad_avg` and `momentum_buffer` if it is centered or has momentum.
    Decay is added to the gradient.
    """
    g = ops.bounded(coupled(g, p, weight_decay, maximize))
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
    torch_allocates_at_once = True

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
    """Adagrad (Duchi et al., 2011), as in torch.

        v <- v + g^2
        p <- p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(v) + eps)

    Keeps v as `sum`. Decay is added to the gradient.
    """
    g = ops.bounded(coupled(g, p, weight_decay, maximize))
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
    """Adadelta (Zeiler, 2012), as in torch.

        v <- rho * v + (1 - rho) * g^2
        d = g * sqrt((u + eps) / (v + eps))
        u <- rho * u + (1 - rho) * d^2
        p <- p - lr * d

    Keeps v as `square_avg` and u as `acc_delta`. Decay is added to the gradient.
    """
    g = ops.bounded(coupled(g, p, weight_decay, maximize))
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
    """Adamax (Kingma and Ba, 2015), as in torch.

        m <- betas[0] * m + (1 - betas[0]) * g
        u <- max(betas[1] * u, |g| + eps)
        p <- p - lr * m / (1 - betas[0]^t) / u

    Keeps m as `exp_avg` and u as `exp_inf`. Decay is added to the gradient.
    """
    g = ops.bounded(coupled(g, p, weight_decay, maximize))
    s.exp_avg = ops.lerp(s.exp_avg, g, 1 - betas[0])
    s.exp_inf = ops.maximum(betas[1] * s.exp_inf, abs(g) + eps)
    return s.exp_avg / s.exp_inf * (1 / (1 - betas[0] ** s.step))


@defines(
    _EitherDecay, TracedState("mu_product", SCALAR, start=1.0), "exp_avg", "exp_avg_sq", lr=2e-3
)
def nadam(
    g: Value,
    p: Value,
    s: StateView,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    momentum_decay: NonNegative = 4e-3,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
) -> Value:
    """NAdam (Dozat, 2016): Adam with Nesterov's momentum, as in torch.

        mu(t) = betas[0] * (1 - 0.96^(t * momentum_decay) / 2)
        n = g * (1 - mu(t)) / (1 - M(t)) + m * mu(t + 1) / (1 - M(t + 1))
        p <- p - lr * n / (sqrt(v / (1 - betas[1]^t)) + eps)

    m and v are Adam's, and M(t) is the product of mu(1) to mu(t). Keeps them as `exp_avg`,
    `exp_avg_sq` and `mu_product`. Decay is added to the gradient, unless
    `decoupled_weight_decay=True`.
    """
    g = coupled(g, p, None if decoupled_weight_decay else weight_decay, maximize)
    update_moments(g, s, betas)
    now, coming = (betas[0] * (1 - 0.96 ** (t * momentum_decay) / 2) for t in (s.step, s.step + 1))
    s.mu_product *= now
    blend = ops.bounded(g) * ((1 - now) / (1 - s.mu_product))
    blend += s.exp_avg * (coming / (1 - s.mu_product * coming))
    return blend / (eps + ops.sqrt(s.exp_avg_sq) * ops.rsqrt(1 - betas[1] ** s.step))


@defines(_EitherDecay, "exp_avg", "exp_avg_sq", continues=ADAM_MOMENTS, lr=1e-3)
def radam(
    g: Value,
    p: Value,
    s: StateView,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0,
    decoupled_weight_decay: bool = False,
    *,
    maximize: bool = False,
) -> Value:
    """RAdam (Liu et al., 2020): Adam with a step that is shorter while v rests on few samples.

        N = 2 / (1 - betas[1]) - 1
        n = N - 2 * t * betas[1]^t / (1 - betas[1]^t), the samples that v is worth
        r = sqrt((n - 4) * (n - 2) * N / ((N - 4) * (N - 2) * n))
        p <- p - lr * r * m / (1 - betas[0]^t) * sqrt(1 - betas[1]^t) / (sqrt(v) + eps)

    Until v is worth more than 5 samples, it steps along the debiased m alone. Keeps `exp_avg`
    and `exp_avg_sq`.

    Decay is added to the gradient, unless `decoupled_weight_decay=True`.
    """
    g = coupled(g, p, None if decoupled_weight_decay else weight_decay, maximize)
    update_moments(g, s, betas)
    faded = betas[1] ** s.step
    most = 2 / (1 - betas[1]) - 1
    samples = most - 2 * s.step * faded / (1 - faded)
    adaptive = samples > 5
    ratio = (samples - 4) * (samples - 2) * most / ((most - 4) * (most - 2) * samples)
    gain = ops.sqrt(ops.where(adaptive, ratio * (1 - faded), 1))
    root = ops.where(adaptive, ops.sqrt(s.exp_avg_sq) + eps, 1)
    return s.exp_avg / root * (gain / (1 - betas[0] ** s.step))


def _declared_rate(arguments: Arguments) -> float:
    """A start for state that torch fills with the rate, in case it loads an early checkpoint.

    The formulas take the rate of update 1 instead, since a scheduler may change it until then.
    """
    return float(arguments["lr"]) * float(arguments["lr_scale"])


class _ASGD(Rule):
    def initial(self, arguments: Arguments, parameter: Parameter, seed: int) -> Arguments:
        return {"eta": _declared_rate(arguments), "mu": 1.0}


@defines(_ASGD, TracedState("eta", SCALAR), TracedState("mu", SCALAR), TracedState("ax"), lr=1e-2)
def asgd(
    g: Value,
    p: Value,
    s: StateView,
    lr: NonNegative,
    lambd: Finite = 1e-4,
    alpha: Finite = 0.75,
    t0: Annotated[Number, _ANY] = 1e6,
    weight_decay: NonNegative = 0,
    *,
    maximize: bool = False,
) -> Value:
    """Averaged SGD (Polyak and Juditsky, 1992): p <- p - eta * (g + lambd * p).

    Keeps `ax`, the mean of the weights from about update `t0` on. For the next update, it keeps
    the rate `eta` = lr / (1 + lambd * lr * t)^alpha and the share `mu` in the mean. A new `lr`
    therefore acts one update late, as in torch.

    Decay is added to the gradient.
    """
    step = (coupled(g, p, weight_decay, maximize) + lambd * p) * ops.where(s.step == 1, lr, s.eta)
    s.ax = ops.lerp(s.ax, p - step, s.mu)
    s.eta = lr / (1 + lambd * lr * s.step) ** alpha
    s.mu = 1 / ops.maximum(s.step - t0, 1)
    return step


class _Rprop(RuleWithoutDecay):
    def check(self, arguments: Arguments) -> None:
        shrink, grow = etas = arguments["etas"]
        if not ((callable(shrink) or shrink < 1) and (callable(grow) or grow > 1)):
            raise RecipeError(f"etas must be a factor below 1 and one above 1; got {etas}")

    def initial(self, arguments: Arguments, parameter: Parameter, seed: int) -> Arguments:
        return {"step_size": _declared_rate(arguments)}


@defines(_Rprop, "prev", TracedState("step_size"), lr=1e-2)
def rprop(
    g: Value,
    p: Value,
    s: StateView,
    lr: NonNegative,
    etas: Annotated[tuple[Number, Number], Range(0)] = (0.5, 1.2),
    step_sizes: Annotated[tuple[Number, Number], _ANY] = (1e-6, 50),
    *,
    maximize: bool = False,
) -> Value:
    """Rprop (Riedmiller and Braun, 1993): p <- p - sign(g) * a step size for each element.

    The size starts at `lr` and stays within `step_sizes`. It grows by etas[1] while g keeps its
    sign. Where the sign flips, it shrinks by etas[0] and the element rests for this update.
    Keeps `step_size`, and the last gradient as `prev`. It has no weight decay.

    The sizes start at the `lr` of a parameter's first update. After that `lr` has no effect.
    """
    g = -g if maximize else g
    agreement = g * s.prev
    factor = ops.where(agreement > 0, etas[1], ops.where(agreement < 0, etas[0], 1))
    s.step_size = ops.clamp(ops.where(s.step == 1, lr, s.step_size) * factor, *step_sizes)
    s.prev = ops.where(agreement < 0, 0, g)
    return ops.sign(s.prev) * s.step_size
