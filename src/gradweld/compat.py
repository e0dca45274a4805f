"""The numerics of TensorFlow, neon and the Graphcore examples, where torch's differ.

These are for reproducing a run of those systems; new work is better served by the main transforms.
Arguments have torch's names and the originals' defaults. The manual maps each of their idioms.

neon's rules hold their own clips, since no order of separate transforms gives their result.
`clip_value` clamps the gradient. `clip_norm` gives a factor c = min(1, clip_norm / norm), where the
norm spans the rule's parameters and is measured before that clamp. 0 turns either off.
"""

import math
from typing import Literal

from gradweld import ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Number, Value
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import Betas, Fraction, Limit, NonNegative, Switch
from gradweld.recipe.stages import gradient, rule
from gradweld.transforms.rules import adam_direction, coupled, sgd

__all__ = [
    "graphcore_adamw",
    "graphcore_sgd",
    "neon_adagrad",
    "neon_adam",
    "neon_rmsprop",
    "neon_rmsprop_nesterov",
    "neon_sgd",
    "neon_shift_adamax",
    "tf_adam",
    "tf_clip_norm",
]


@gradient
def tf_clip_norm(
    g: Value, p: Value, s: StateView, max_norm: Limit, per: Literal["global", "tensor"] = "global"
) -> Value:
    """g <- g * max_norm / max(norm, max_norm): `clip_norm` without torch's 1e-6 in the divisor."""
    return g * _shrinkage(g, max_norm, per)


@rule(state=["exp_avg", "exp_avg_sq"], lr=1e-3)
def tf_adam(
    g: Value, p: Value, s: StateView, betas: Betas = (0.9, 0.999), eps: NonNegative = 1e-8
) -> Value:
    """TensorFlow's Adam, which adds eps before it debiases v: eps / sqrt(1 - beta2^t) in torch's.

    Keeps `exp_avg` and `exp_avg_sq`. Decay is decoupled.
    """
    return _tf_direction(g, s, betas, eps)


@rule(state=["momentum_buffer"])
def graphcore_sgd(g: Value, p: Value, s: StateView, momentum: Switch = 0.9) -> Value:
    """`sgd` with decoupled decay: b <- momentum * b + g; p <- p - lr * (b + weight_decay * p).

    Keeps `momentum_buffer` unless momentum is 0.
    """
    direction: Value = sgd.function(g, p, s, momentum, dampening=None, weight_decay=None)
    return direction


@rule(state=["exp_avg", "exp_avg_sq"], weight_decay=1e-2)
def graphcore_adamw(
    g: Value, p: Value, s: StateView, betas: Betas = (0.9, 0.999), eps: NonNegative = 1e-6
) -> Value:
    """`adamw` without bias correction, so that early steps are 3 to 6.6 times `lr`.

    Keeps `exp_avg` and `exp_avg_sq`.
    """
    bias = (1 - betas[0] ** s.step) * ops.rsqrt(1 - betas[1] ** s.step)
    return _tf_direction(g, s, betas, eps) * bias


@rule(state=["velocity"])
def neon_sgd(
    g: Value,
    p: Value,
    s: StateView,
    lr: NonNegative,
    momentum: Switch = 0,
    weight_decay: NonNegative = 0,
    *,
    nesterov: bool = False,
    clip_norm: Switch = 0,
    clip_value: Switch = 0,
) -> Value:
    """Momentum with the rate inside: u <- momentum * u - lr * (c * g + weight_decay * p).

    Past gradients keep the rate that they came with. `nesterov=True` is neon's form and also the
    two-buffer form of its forks, which is the same algebra. Keeps `velocity` unless momentum is 0.

    c = min(1, clip_norm / the global gradient norm), and `clip_value` clamps g. 0 turns either off.
    """
    if nesterov and momentum is None:
        raise RecipeError("nesterov needs a momentum above 0")
    g, factor = _neon_clips(g, clip_norm, clip_value)
    return _with_velocity(lr * coupled(g * factor, p, weight_decay), s, momentum, nesterov)


@rule(state=["square_avg"], lr=2e-3)
def neon_rmsprop(
    g: Value,
    p: Value,
    s: StateView,
    alpha: Fraction = 0.95,
    eps: NonNegative = 1e-6,
    *,
    clip_norm: Switch = 0,
    clip_value: Switch = 0,
) -> Value:
    """RMSprop with eps on both sides of the root: p <- p - c * lr * g / (sqrt(v + eps) + eps).

    Keeps `square_avg`, which does not see c. Decay is decoupled.

    c = min(1, clip_norm / the global gradient norm), and `clip_value` clamps g. 0 turns either off.
    """
    g, factor = _neon_clips(g, clip_norm, clip_value)
    return ops.bounded(g) / (_running_root(g, s, alpha, eps) + eps) * factor


@rule(state=["square_avg", "velocity"], lr=1e-4)
def neon_rmsprop_nesterov(
    g: Value,
    p: Value,
    s: StateView,
    lr: NonNegative,
    alpha: Fraction = 0.9,
    eps: NonNegative = 1e-6,
    momentum: Switch = 0.5,
    *,
    clip_norm: Switch = 0,
    clip_value: Switch = 0,
) -> Value:
    """RMSprop as in neon's forks: Nesterov momentum over the steps c * lr * g / sqrt(v + eps).

    Keeps `square_avg`, which does not see c, and `velocity`. Decay is decoupled.

    c = min(1, clip_norm / the global gradient norm), and `clip_value` clamps g. 0 turns either off.
    """
    g, factor = _neon_clips(g, clip_norm, clip_value)
    step = ops.bounded(g) / _running_root(g, s, alpha, eps) * (lr * factor)
    return _with_velocity(step, s, momentum, nesterov=True)


@rule(state=["sum"], lr=1e-2)
def neon_adagrad(
    g: Value,
    p: Value,
    s: StateView,
    eps: NonNegative = 1e-6,
    *,
    clip_norm: Switch = 0,
    clip_value: Switch = 0,
) -> Value:
    """Adagrad with eps inside the root: p <- p - c * lr * g / sqrt(sum of g^2 + eps).

    Keeps `sum`, which does not see c. Decay is decoupled.

    c = min(1, clip_norm / the global gradient norm), and `clip_value` clamps g. 0 turns either off.
    """
    g, factor = _neon_clips(g, clip_norm, clip_value)
    s.sum = s.sum + ops.bounded(g) ** 2
    return ops.bounded(g) / ops.sqrt(s.sum + eps) * factor


@rule(state=["exp_avg", "exp_avg_sq"], lr=1e-3)
def neon_adam(
    g: Value,
    p: Value,
    s: StateView,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    *,
    clip_norm: Switch = 0,
    clip_value: Switch = 0,
) -> Value:
    """`tf_adam` with its step multiplied by c.

    Keeps `exp_avg` and `exp_avg_sq`, which do not see c. Decay is decoupled.

    c = min(1, clip_norm / the global gradient norm), and `clip_value` clamps g. 0 turns either off.
    """
    g, factor = _neon_clips(g, clip_norm, clip_value)
    return _tf_direction(g, s, betas, eps) * factor


@rule(state=["exp_avg", "peak"], lr=2e-3)
def neon_shift_adamax(
    g: Value,
    p: Value,
    s: StateView,
    lr: NonNegative,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    *,
    epoch: NonNegative,
) -> Value:
    """Adamax for binary networks, with 1 / (v + eps) and the rate rounded to powers of two.

    It debiases by the 0-based epoch, so give `epoch=lambda n: n // updates_per_epoch`. neon always
    follows it with `clamp(1.0)`. Keeps `exp_avg` and `peak`, the decaying maximum of |g|.
    """
    g = ops.bounded(g)
    s.exp_avg = ops.lerp(s.exp_avg, g, 1 - betas[0])
    s.peak = ops.maximum(betas[1] * s.peak, abs(g))
    rate = lr / (1 - betas[0] ** (epoch + 1))
    return s.exp_avg / _power_of_two(s.peak + eps) * _power_of_two(rate)


def _shrinkage(g: Value, limit: Number, over: ops.Over) -> Value:
    norm = ops.norm(g, over)
    return ops.where(norm > limit, limit / norm, 1)


def _neon_clips(
    g: Value, clip_norm: Number | None, clip_value: Number | None
) -> tuple[Value, Number]:
    """The clamped gradient and the factor c."""
    factor = 1 if clip_norm is None else _shrinkage(g, _unless_zero(clip_norm), "global")
    if clip_value is not None:
        bound = _unless_zero(clip_value)
        g = ops.clamp(g, -bound, bound)
    return g, factor


def _unless_zero(limit: Number) -> Value:
    # A plain 0 arrives as None, but a schedule's 0 must turn the limit off too.
    return ops.where(limit > 0, limit, math.inf)


def _tf_direction(g: Value, s: StateView, betas: tuple[Number, Number], eps: Number) -> Value:
    return adam_direction(g, s, betas, eps * ops.rsqrt(1 - betas[1] ** s.step))


def _running_root(g: Value, s: StateView, alpha: Number, eps: Number) -> Value:
    s.square_avg = ops.lerp(s.square_avg, ops.bounded(g) ** 2, 1 - alpha)
    return ops.sqrt(s.square_avg + eps)


def _with_velocity(step: Value, s: StateView, momentum: Number | None, nesterov: bool) -> Value:
    if momentum is None:
        return step
    s.velocity = momentum * s.velocity - step
    return step - momentum * s.velocity if nesterov else -s.velocity


def _power_of_two(x: Value) -> Value:
    """The power of two that is nearest to x on a log scale."""
    return 2 ** ops.floor(ops.log(x) * (1 / math.log(2)) + 0.5)
