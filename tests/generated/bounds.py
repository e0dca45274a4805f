"""`gw.ops` in eager fp64 torch, with a bound on how far a correct kernel may be from each value.

A fixed tolerance would be too tight beside a pole or a jump, and too loose everywhere else. Here
each op moves its operands to the ends of their ranges to see how far its result moves, and adds
its own rounding. Short binary fractions are not rounded, so ties, zeros and NaN are judged exactly.
"""

import functools
import itertools
import math
import operator
from typing import NamedTuple

import torch

# The rounding of one op, in machine epsilons: a library's error, or that of a reordered product.
ULPS = 4
# Beyond this, a reordered product could overflow.
LARGEST = 1e12


class Bounded(NamedTuple):
    value: torch.Tensor
    # Infinite where any result is right, NaN included.
    radius: torch.Tensor

    def expand(self, shape):
        return Bounded(self.value.expand(shape), self.radius.expand(shape))

    @property
    def may_be_zero(self):
        return (self.value.abs() <= 2 * self.radius) | self.radius.isinf()

    def admits(self, actual):
        return self.radius.isinf() | (_distance(actual.double(), self.value) <= self.radius)


def _distance(a, b):
    same = (a == b) | (a.isnan() & b.isnan())
    return torch.where(same, 0, (a - b).abs().nan_to_num(math.inf, math.inf))


def _unless(doubtful, x):
    return Bounded(x.value, torch.where(doubtful, math.inf, x.radius))


def _over_the_box(function, *args):
    """For a function whose extremes lie at the corners of its operands' ranges."""
    value = function(*(x.value for x in args)).double()
    radius = functools.reduce(
        torch.maximum, (x.radius.where(x.radius.isinf(), 0) for x in args), torch.zeros_like(value)
    )
    # A little further out, since the corners are themselves rounded.
    ends = [[x.value - 1.25 * x.radius, x.value + 1.25 * x.radius] for x in args]
    for corner in itertools.product(*ends):
        radius = radius.maximum(_distance(function(*corner).double(), value))
    return Bounded(value, radius)


_ROUNDED = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "square": torch.square,
    "sqrt": torch.sqrt,
}
_UNROUNDED = {
    "neg": operator.neg,
    "pos": operator.pos,
    "abs": torch.abs,
    "floor": torch.floor,
    "sign": torch.sign,
    "isfinite": torch.isfinite,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "clamp": torch.clamp,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_LIBRARY = {"exp": torch.exp, "log": torch.log, "tanh": torch.tanh}
_LOGICAL = {"&": operator.and_, "|": operator.or_, "^": operator.xor, "~": operator.invert}


class Arithmetic:
    """The ops, for kernels that compute in `dtype`."""

    def __init__(self, dtype):
        self.format = torch.finfo(dtype)

    def number(self, value):
        value = torch.as_tensor(value, dtype=torch.float64).detach().to("cpu", copy=True)
        return self._rounded(Bounded(value, torch.zeros_like(value)))

    def apply(self, op, *args):
        if op in _ROUNDED:
            return self._rounded(_over_the_box(_ROUNDED[op], *args))
        if op in _UNROUNDED:
            return _over_the_box(_UNROUNDED[op], *args)
        if op in _LIBRARY:
            return self._rounded(_over_the_box(_LIBRARY[op], *args), exact=False)
        if op in _LOGICAL:
            truths = [self._truth(x) for x in args]
            value = _LOGICAL[op](*(x.value != 0 for x in truths)).double()
            return Bounded(value, sum(x.radius for x in truths))
        special = {
            "/": self._divide,
            "//": self._floor_divide,
            "%": self._remainder,
            "**": self._power,
            "==": self._equal,
            "!=": lambda a, b: self.apply("~", self._equal(a, b)),
            "rsqrt": lambda x: self._divide(self.number(1), self.apply("sqrt", x)),
            "where": self._where,
            "lerp": self._lerp,
        }
        return special[op](*args)

    def reduce(self, op, x, dims):
        """Along `dims`, which are kept with size 1."""
        value, radius = torch.broadcast_tensors(*x)
        count = math.prod(value.shape[dim] for dim in dims)

        def along(function, y, empty=0.0):
            if not count:
                return y.new_full([1 if d in dims else n for d, n in enumerate(y.shape)], empty)
            return function(y, dims, keepdim=True) if dims else y

        if op == "amax":
            return Bounded(along(torch.amax, value, -math.inf), along(torch.amax, radius))
        if op == "amin":
            return Bounded(along(torch.amin, value, math.inf), along(torch.amax, radius))
        if op == "norm":
            # A factor may be taken out of the sum, which changes what 0 times inf comes to.
            squares = self.apply("square", _unless(value.isinf(), x))
            return self.apply("sqrt", self.reduce("sum", squares, dims))
        if op == "mean":
            return self._divide(self.reduce("sum", x, dims), self.number(max(count, 1)))
        # Sums are in fp64 and in any order, which is exact for terms that are short.
        sizes = along(torch.sum, value.abs().nan_to_num(0, 0) * ~_is_short(value))
        order = count * 2.0**-52 * along(torch.sum, value.abs().nan_to_num(0, 0)) * (sizes > 0)
        return self._rounded(Bounded(along(torch.sum, value), along(torch.sum, radius) + order))

    def _rounded(self, x, exact=True):
        size = x.value.abs().nan_to_num(0, 0)
        kept = (x.radius == 0) & ((size == 0) | (_is_short(x.value) & exact))
        # State is kept a little above the subnormal numbers.
        error = ULPS * self.format.eps * (size + x.radius) + 2**7 * self.format.tiny
        radius = torch.where(kept, 0, x.radius + error)
        loose = ~x.value.isfinite() & (x.radius > 0)
        return _unless(loose | (size + radius > LARGEST), Bounded(x.value, radius))

    def _truth(self, x):
        value = (x.value != 0).double()
        return _unless(x.may_be_zero & (x.radius > 0), Bounded(value, torch.zeros_like(value)))

    def _equal(self, a, b):
        value, radius = (a.value == b.value).double(), a.radius + b.radius
        near = (radius > 0) & (_distance(a.value, b.value) <= 2 * radius)
        return _unless(near, Bounded(value, torch.zeros_like(value)))

    def _where(self, condition, a, b):
        chosen = self._truth(condition)
        value, radius = (torch.where(chosen.value != 0, *pair) for pair in zip(a, b, strict=True))
        return Bounded(value, radius + chosen.radius)

    def _divide(self, a, b):
        # The sign of a zero is left open, and with it that of x / 0.
        undefined = (a.value == 0) & (a.radius == 0) & (b.radius == 0)
        return _unless(b.may_be_zero & ~undefined, self._rounded(_over_the_box(torch.div, a, b)))

    def _floor_divide(self, a, b):
        floor = self.apply("floor", self._divide(a, b))
        value = torch.floor_divide(a.value, b.value)
        return _unless(a.value.isinf() | b.value.isinf(), Bounded(value, 2 * floor.radius))

    def _remainder(self, a, b):
        rest = self.apply("-", a, self.apply("*", self._floor_divide(a, b), b))
        return Bounded(torch.remainder(a.value, b.value), 2 * rest.radius)

    def _power(self, a, b):
        pole = a.may_be_zero & ((a.radius > 0) | (b.value - b.radius <= 0))
        # A negative base has powers only at whole exponents.
        gaps = (a.value < 0) & (b.radius > 0)
        result = self._rounded(_over_the_box(torch.pow, a, b), exact=False)
        return _unless(pole | gaps | a.value.isinf() | b.value.isinf(), result)

    def _lerp(self, a, b, weight):
        gap = self.apply("-", b, a)
        radius = sum(
            self.apply("+", end, self.apply("*", share, gap)).radius
            for end, share in ((a, weight), (b, self.apply("-", weight, self.number(1))))
        )
        value = torch.lerp(*torch.broadcast_tensors(a.value, b.value, weight.value))
        return _unless(gap.value.isinf() | weight.value.isinf(), Bounded(value, radius))


def _is_short(x):
    """Whether `x` is one of the fixed-point numbers that fp32 holds exactly."""
    return (x.abs() < 2**11) & (x * 2**12 == (x * 2**12).round())
