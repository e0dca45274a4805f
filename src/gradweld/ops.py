"""The functions that a transform may use on traced values, beside Python's operators.

Each means what torch's function of the same name does. A reduction is over one of:

- `"unit"`: each index along `dim` on its own. A vector is one unit.
- `"axis"`: along `dim` alone, as torch's own `dim=` does.
- `"tensor"`: each parameter on its own.
- `"global"`: all the parameters that the transform selects, on all ranks.

Its result broadcasts back against the tensor, as with `keepdim=True`. Reducing such a result again
counts each of its entries once. Values by unit along two different dimensions combine to a whole
tensor. The mean of an empty tensor is 0.

In a transform that uses `call` or `shape`, all but "global" are those of each matrix.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir import noise
from gradweld.compiler.ir.program import (
    EPSILON,
    NEW_WEIGHT,
    sum_of_squares,
    total,
    total_of_squares,
)
from gradweld.compiler.trace import calls
from gradweld.compiler.trace.frame import current
from gradweld.compiler.trace.value import Number, Value, arithmetic, real, truth
from gradweld.errors import RecipeError

__all__ = [
    "abs",
    "amax",
    "amin",
    "bounded",
    "call",
    "clamp",
    "epsilon",
    "exp",
    "floor",
    "isfinite",
    "lerp",
    "listed",
    "log",
    "maximum",
    "mean",
    "minimum",
    "ndim",
    "new_weight",
    "norm",
    "rand",
    "randn",
    "role",
    "rsqrt",
    "seed",
    "shape",
    "sign",
    "sqrt",
    "square",
    "sum",
    "tanh",
    "together",
    "where",
]

Over = Literal["unit", "axis", "tensor", "global"]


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


def bounded(x: Number, limit: float = 2.0**60) -> Value:
    """Each element limited to ±limit, by default so that fp32 holds its square.

    Use it on a gradient that goes into a second moment: one that has overflowed never decays, and
    its weight never moves again. It changes nothing for fp64 weights, or with `nonfinite="ignore"`.
    """
    if isinstance(limit, Value):
        raise RecipeError("bounded's limit is a plain number. For an argument, use gw.ops.clamp")
    return arithmetic("bounded", x, limit)


def lerp(start: Number, end: Number, weight: Number) -> Value:
    """start + weight * (end - start), as `torch.lerp`. It is exact at weights of 0 and 1."""
    weight = Value(real(weight))
    # Measured from the nearer end, so that both ends are exact.
    near = weight < 0.5
    return where(near, start, end) + where(near, weight, weight - 1) * (end - start)


def sum(x: Number, over: Over = "tensor", dim: int = 0) -> Value:
    """The sum of the elements, as `torch.sum`.

    `over="unit"` reduces each index along `dim` on its own, `"axis"` that dimension alone,
    `"tensor"` each parameter, and `"global"` all the parameters that the transform selects. The
    result broadcasts against x.
    """
    if (reduced := _in_each_matrix(torch.sum, x, over, dim)) is not None:
        return reduced
    node, kept = real(x), _kept(over, dim)
    if node.op == "mul" and node.args[0] is node.args[1]:
        return _squares(node.args[0], over, kept)
    node = ir.reduce("sum", node, kept)
    return Value(total(current().total_key("sum"), "sum", node) if over == "global" else node)


def mean(x: Number, over: Over = "tensor", dim: int = 0) -> Value:
    """The mean of the elements, as `torch.mean`, except that an empty tensor gives 0.

    `over="unit"` reduces each index along `dim` on its own, `"axis"` that dimension alone,
    `"tensor"` each parameter, and `"global"` all the parameters that the transform selects. The
    result broadcasts against x.
    """
    if (reduced := _in_each_matrix(torch.mean, x, over, dim)) is not None:
        return reduced
    frame, extent, kept = current(), real(x).extent, _kept(over, dim)
    varying = range(frame.ndim) if extent is None else extent
    count = frame.size(*(d for d in varying if d not in kept))
    return sum(x, over, dim) / maximum(sum(count, over, dim), 1)


def norm(x: Number, over: Over = "tensor", dim: int = 0) -> Value:
    """The L2 norm sqrt(sum(x * x)), as `torch.linalg.vector_norm`. Squares are summed in fp64.

    `over="unit"` reduces each index along `dim` on its own, `"axis"` that dimension alone,
    `"tensor"` each parameter, and `"global"` all the parameters that the transform selects. The
    result broadcasts against x.
    """
    if (reduced := _in_each_matrix(torch.linalg.vector_norm, x, over, dim)) is not None:
        return reduced
    return sqrt(_squares(real(x), over, _kept(over, dim)))


def amax(x: Number, over: Over = "tensor", dim: int = 0) -> Value:
    """The largest element, as `torch.amax`.

    `over="unit"` reduces each index along `dim` on its own, `"axis"` that dimension alone,
    `"tensor"` each parameter, and `"global"` all the parameters that the transform selects. The
    result broadcasts against x.
    """
    if (reduced := _in_each_matrix(torch.amax, x, over, dim)) is not None:
        return reduced
    node = ir.reduce("max", real(x), _kept(over, dim))
    return Value(total(current().total_key("max"), "max", node) if over == "global" else node)


def amin(x: Number, over: Over = "tensor", dim: int = 0) -> Value:
    """The smallest element, as `torch.amin`.

    `over="unit"` reduces each index along `dim` on its own, `"axis"` that dimension alone,
    `"tensor"` each parameter, and `"global"` all the parameters that the transform selects. The
    result broadcasts against x.
    """
    return -amax(-x, over, dim)


def call(
    function: Callable[..., Any],
    *arguments: Any,
    results: int = 1,
    otherwise: Value | Sequence[Value] = (),
    batched: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    """Runs a plain torch function on each whole matrix of the parameter, between the fused passes.

    Traced tensors and state arrive as tensors, traced numbers as floats, and anything else as it
    is. The function returns a tensor, or a tuple of `results` of them. A result may have any shape
    if it goes to another call or to state of that shape. Elsewhere it must broadcast to the matrix.

    `otherwise` is for decompositions. If the function raises `LinAlgError` or returns inf or NaN,
    it runs again in fp64, and then the call warns and gives these values, one for each result.
    `batched=True` says that the function takes a stack of matrices. A `dtype` of 16 bits saves
    memory while a result waits for the write, and is ignored for fp64 weights.

    - Tensors arrive in fp32, or in fp64 for fp64 weights. They are copies, and may be changed in
      place. A reduction or a size may arrive as a tensor of one element, so take those inside the
      function.
    - Matrices of one shape run as one batch, through `torch.vmap`, if the numbers among their
      arguments are equal. A function that `vmap` cannot run, such as one with an `if` on a value,
      is called for each matrix in turn. It must have no side effects.
    - A tensor of more than two dimensions arrives as (outputs, rest), unless it is a stack or the
      rule has `flatten=False`. An argument named `stacked` sets the default for stacks.
    - In a transform that uses `call` or `shape`, reductions other than "global" are those of each
      matrix. To keep one as state, declare `gw.State((1, 1))`. A reduction of a result, or of state
      with a shape of its own, counts each entry once.
    - `seed()` is the same for all matrices of one tensor, and `randn()` is not.
    """
    kept = [otherwise] if isinstance(otherwise, Value) else list(otherwise)
    if not callable(function) or results < 1 or len(kept) not in (0, results):
        raise RecipeError("call takes a function, and one value in otherwise= for each of results=")
    if dtype not in (None, torch.bfloat16, torch.float16):
        raise RecipeError(f"call's dtype is None, torch.bfloat16 or torch.float16; got {dtype}")
    view = current().matrices()
    found = calls.call(
        function, arguments, view, results, batched=batched, otherwise=kept, dtype=dtype
    )
    return found[0] if results == 1 else tuple(found)


def role() -> int | None:
    """The parameter's place in its rule's tuple, or None if it is in none. `if` works on it."""
    return current().role


def together(function: Callable[..., Any], *arguments: Any, results: int = 1) -> Any:
    """Runs a plain torch function on all members of the parameter's tuple, and gives its result.

    Each member makes this call with its own values. A traced tensor or state arrives as a tuple
    with a stack of whole matrices for each member, and anything else as the first member has it.
    The function returns such a tuple, or `results` of them. Tuples of equal shapes share a stack.

    A member without a gradient gives its weight for `p`, its state with a shape, and else zeros.
    """
    found = _together(function, arguments, results)
    return found[0] if results == 1 else tuple(found)


def new_weight(member: int) -> Value:
    """The weight of the tuple's member at this place, after its whole update and constraints.

    Every member must ask for it, and the others may use it. They must have its shape.
    """
    own = Value(NEW_WEIGHT) if role() == member else None
    return _together(_weight_of, (own, member), 1, weights={0})[0]


def listed() -> Value:
    """In a rule with `sparse=True`: whether the sparse gradient lists the element, even as 0."""
    if "listed" not in (notes := current().notes):
        raise RecipeError("gw.ops.listed() needs a rule that is declared with sparse=True")
    return Value(notes["listed"].node)


def _together(
    function: Callable[..., Any], arguments: Sequence[Any], results: int, weights: Any = ()
) -> list[Value]:
    frame = current()
    if frame.role is None:
        raise RecipeError("it is in none of the rule's tuples. Give it another rule")
    view, before = frame.matrices(), frame.before.node
    nodes = [calls.operand(real(x), view) if isinstance(x, Value) else None for x in arguments]
    found = calls.call(
        function,
        arguments,
        view,
        results,
        batched=True,
        together=(frame.position, len(frame.together)),
        weights=frozenset([*weights, *(i for i, node in enumerate(nodes) if node is before)]),
        states=frozenset(i for i, node in enumerate(nodes) if node and node.op == "stored"),
    )
    frame.together.append(found[0].node.args[0])
    return found


def _weight_of(weights: Sequence[torch.Tensor], member: int) -> list[torch.Tensor]:
    return [weights[member]] * len(weights)


def shape() -> tuple[Value, ...]:
    """The sizes of the matrix, as a function in `call` sees them. Its length is a plain number."""
    frame = current()
    view, ndim = frame.matrices(), frame.ndim
    if ndim < 2 or not (view.stacked or view.flatten or view.cuts):
        return tuple(map(frame.size, range(ndim)))
    if isinstance(view.rows, tuple) or isinstance(view.columns, tuple):
        return tuple(call(_sizes, Value(ir.spread(ir.const(0))), results=2, batched=True))
    first = ndim - 2 if view.stacked else 0
    sizes = [frame.size(first), frame.size(*range(first + 1, ndim))]
    rows, columns = reversed(sizes) if view.transposed else sizes
    return (rows / view.rows, columns / view.columns) if view.cuts else (rows, columns)


def ndim() -> int:
    """The stored parameter's number of dimensions, as `torch.Tensor.ndim`. `if` works on it."""
    return current().ndim


def epsilon() -> Value:
    """The `eps` of `torch.finfo` for the arithmetic: fp32's, or fp64's for fp64 weights."""
    return Value(EPSILON)


def rand() -> Value:
    """Uniform noise in (0, 1) for each element, as `torch.rand`, with 23 random bits.

    It follows from the optimizer's seed, the parameter's name and the count of updates. It is thus
    the same on every replica, in every sharding and after a resume.
    """
    bits = ir.apply("shr", noise.bits(current().new_lane()), ir.const(9, "bits"))
    return (Value(ir.apply("to_real", bits)) + 0.5) * 2.0**-23


def randn() -> Value:
    """Standard normal noise for each element, as `torch.randn`. It is reproducible as `rand` is."""
    radius, angle = sqrt(-2 * log(rand())), math.pi * (rand() - 0.5)
    # Box and Muller's method. Kernels have no sine, and its series is exact to 1e-11 on this range.
    sine: Number = 1.0
    for n in range(14, 0, -2):
        sine = 1 - angle * angle * sine * (1 / (n * (n + 1)))
    return radius * angle * sine


def seed() -> Value:
    """A whole number for a `torch.Generator` inside a call, reproducible as `rand` is."""
    return Value(ir.given("noise", current().new_lane(), 0)) + 2.0**31


def _sizes(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(x.new_full((len(x),), size) for size in x.shape[1:])


def _in_each_matrix(op: Callable[..., Any], x: Number, over: Over, dim: int) -> Value | None:
    """The reduction as a call, where x need not have the shape of the stored tensor."""
    frame, node = current(), real(x)
    if over == "global" or node.extent == ir.SCALAR:
        return None
    if not (frame.per_matrix or calls.is_made_of_results(node, frame.view)):
        return None
    over = over if _kept(over, dim) else "tensor"
    return calls.call(_reduced, (Value(node), op, over, dim), frame.view, batched=True)[0]


def _reduced(x: torch.Tensor, op: Callable[..., torch.Tensor], over: Over, dim: int) -> Any:
    """For a stack. A vector is one unit."""
    x = x[:, None] if x.ndim < 2 else x
    dims = list(range(1, x.ndim))
    if over != "tensor" and len(dims) > 1:
        if not -len(dims) <= dim < len(dims):
            raise RecipeError(f"dim={dim} does not exist in a matrix of {tuple(x.shape[1:])}")
        dims = [each for each in dims if (each == dims[dim]) == (over == "axis")]
    return op(x, dim=dims, keepdim=True)


def _squares(x: ir.Node, over: Over, kept: tuple[int, ...]) -> Value:
    if over == "global":
        return Value(total_of_squares(current().total_key("sum"), x))
    return Value(sum_of_squares(x, kept))


def _kept(over: Over, dim: int) -> tuple[int, ...]:
    ndim = current().ndim
    if over not in ("unit", "axis", "tensor", "global"):
        raise RecipeError(f'over={over!r} is not one of "unit", "axis", "tensor" and "global"')
    if not isinstance(dim, int):
        raise RecipeError("dim must be a plain int. Name the argument `dim`, or annotate it as int")
    if over in ("tensor", "global") or (over == "unit" and ndim < 2):
        return ()
    if not -ndim <= dim < ndim:
        raise RecipeError(f"dim={dim} does not exist in a tensor of {ndim} dimensions")
    return tuple(d for d in range(ndim) if (d == dim % ndim) == (over == "unit"))
