"""The functions that a transform may use on traced values, beside Python's operators.

Each has the meaning of torch's function of the same name. A reduction is over one of:

- `"unit"`: each index along `dim` on its own. A vector is one unit.
- `"tensor"`: each parameter on its own.
- `"global"`: all the parameters that the transform selects, on all ranks.

Its result broadcasts back against the tensor, as with `keepdim=True`. Reducing such a result again
counts each of its entries once. Values by unit along two different dimensions combine to a whole
tensor. The mean of an empty tensor is 0.
"""

import math
from typing import Literal

from gradweld.errors import RecipeError
from gradweld.ir import node as ir
from gradweld.ir.program import sum_of_squares, total, total_of_squares
from gradweld.trace.frame import current
from gradweld.trace.value import Number, Value, arithmetic, real, truth

__all__ = [
    "abs",
    "amax",
    "amin",
    "clamp",
    "exp",
    "floor",
    "isfinite",
    "lerp",
    "log",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "rsqrt",
    "sign",
    "sqrt",
    "square",
    "sum",
    "tanh",
    "where",
]

Over = Literal["unit", "tensor", "global"]


def sqrt(x: Number) -> Value:
    """The square root of each element, as `torch.sqrt`."""
    return arithmetic("sqrt", x)


def rsqrt(x: Number) -> Value:
    """1 / sqrt(x) for each element, as `torch.rsqrt`."""
    return 1 / sqrt(x)


def square(x: Number) -> Value:
    """x * x for each element, as `torch.square`."""
    return arithmetic("mul", x, x)


def abs(x: Number) -> Value:
    """The absolute value of each element, as `torch.abs`."""
    return arithmetic("abs", x)


def exp(x: Number) -> Value:
    """e to the power of each element, as `torch.exp`."""
    return arithmetic("exp", x)


def log(x: Number) -> Value:
    """The natural logarithm of each element, as `torch.log`."""
    return arithmetic("log", x)


def tanh(x: Number) -> Value:
    """The hyperbolic tangent of each element, as `torch.tanh`."""
    return arithmetic("tanh", x)


def floor(x: Number) -> Value:
    """Each element rounded down to a whole number, as `torch.floor`."""
    return arithmetic("floor", x)


def minimum(a: Number, b: Number) -> Value:
    """The smaller of a and b for each element, as `torch.minimum`."""
    return arithmetic("minimum", a, b)


def maximum(a: Number, b: Number) -> Value:
    """The larger of a and b for each element, as `torch.maximum`."""
    return arithmetic("maximum", a, b)


def where(condition: Number, a: Number, b: Number) -> Value:
    """`a` where `condition` holds and `b` elsewhere, as `torch.where`. Use it in place of `if`."""
    return Value(ir.apply("where", truth(condition), real(a), real(b)))


def isfinite(x: Number) -> Value:
    """True for each element that is neither infinite nor NaN, as `torch.isfinite`."""
    return abs(x) < math.inf


def sign(x: Number) -> Value:
    """1 where x is positive, -1 where it is negative and 0 elsewhere, as `torch.sign`."""
    x = Value(real(x))
    return where(x > 0, 1, where(x < 0, -1, 0))


def clamp(x: Number, min: Number | None = None, max: Number | None = None) -> Value:
    """Each element limited to [min, max], as `torch.clamp`. A bound of None does not apply."""
    x = Value(real(x)) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def lerp(start: Number, end: Number, weight: Number) -> Value:
    """start + weight * (end - start), as `torch.lerp`. It is exact at weights of 0 and 1."""
    weight = Value(real(weight))
    # Measured from the nearer end, so that both ends are exact.
    near = weight < 0.5
    return where(near, start, end) + where(near, weight, weight - 1) * (end - start)


def sum(x: Number, over: Over = "tensor", dim: int = 0) -> Value:
    """The sum of the elements, as `torch.sum`.

    `over="unit"` reduces each index along `dim` on its own, `"tensor"` each parameter, and
    `"global"` all the parameters that the transform selects. The result broadcasts against x.
    """
    node, kept = real(x), _kept(over, dim)
    if node.op == "mul" and node.args[0] is node.args[1]:
        return _squares(node.args[0], over, kept)
    node = ir.reduce("sum", node, kept)
    return Value(total(current().total_key("sum"), "sum", node) if over == "global" else node)


def mean(x: Number, over: Over = "tensor", dim: int = 0) -> Value:
    """The mean of the elements, as `torch.mean`, except that an empty tensor gives 0.

    `over="unit"` reduces each index along `dim` on its own, `"tensor"` each parameter, and
    `"global"` all the parameters that the transform selects. The result broadcasts against x.
    """
    frame, extent, kept = current(), real(x).extent, _kept(over, dim)
    varying = range(frame.ndim) if extent is None else extent
    count = frame.size(*(d for d in varying if d not in kept))
    return sum(x, over, dim) / maximum(sum(count, over, dim), 1)


def norm(x: Number, over: Over = "tensor", dim: int = 0) -> Value:
    """The L2 norm sqrt(sum(x * x)), as `torch.linalg.vector_norm`. Squares are summed in fp64.

    `over="unit"` reduces each index along `dim` on its own, `"tensor"` each parameter, and
    `"global"` all the parameters that the transform selects. The result broadcasts against x.
    """
    return sqrt(_squares(real(x), over, _kept(over, dim)))


def amax(x: Number, over: Over = "tensor", dim: int = 0) -> Value:
    """The largest element, as `torch.amax`.

    `over="unit"` reduces each index along `dim` on its own, `"tensor"` each parameter, and
    `"global"` all the parameters that the transform selects. The result broadcasts against x.
    """
    node = ir.reduce("max", real(x), _kept(over, dim))
    return Value(total(current().total_key("max"), "max", node) if over == "global" else node)


def amin(x: Number, over: Over = "tensor", dim: int = 0) -> Value:
    """The smallest element, as `torch.amin`.

    `over="unit"` reduces each index along `dim` on its own, `"tensor"` each parameter, and
    `"global"` all the parameters that the transform selects. The result broadcasts against x.
    """
    return -amax(-x, over, dim)


def _squares(x: ir.Node, over: Over, kept: tuple[int, ...]) -> Value:
    if over == "global":
        return Value(total_of_squares(current().total_key("sum"), x))
    return Value(sum_of_squares(x, kept))


def _kept(over: Over, dim: int) -> tuple[int, ...]:
    ndim = current().ndim
    if over not in ("unit", "tensor", "global"):
        raise RecipeError(f'over={over!r} is not one of "unit", "tensor" and "global"')
    if not isinstance(dim, int):
        raise RecipeError("dim must be a plain int. Name the argument `dim`, or annotate it as int")
    if over != "unit" or ndim < 2:
        return ()
    if not -ndim <= dim < ndim:
        raise RecipeError(f"dim={dim} does not exist in a tensor of {ndim} dimensions")
    return (dim % ndim,)
