"""Random formulas, which run both as a user's transform and in `bounds.Arithmetic`."""

import math
import operator
from typing import NamedTuple

import torch
from hypothesis import strategies as st

import gradweld as gw
from tests.generated.bounds import Bounded

UNARY_OPERATORS = {"neg": operator.neg, "pos": operator.pos, "abs": abs, "~": operator.invert}
BINARY_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
ARITIES = {
    **dict.fromkeys(BINARY_OPERATORS, 2),
    **dict.fromkeys(UNARY_OPERATORS, 1),
    **dict.fromkeys(["sqrt", "rsqrt", "square", "exp", "log", "tanh", "floor"], 1),
    **dict.fromkeys(["sign", "isfinite"], 1),
    **dict.fromkeys(["minimum", "maximum"], 2),
    **dict.fromkeys(["clamp", "where", "lerp"], 3),
}
REDUCTIONS = ["sum", "mean", "norm", "amax", "amin"]
STATES = ["a", "b"]
NUMBERS = [1, 0, 2, -1, 0.5, -0.5, 3, 4, -2, -3, 5, 0.25, 0.1, -1.7, math.inf]

# A formula is a number, the name of an input, a Reduction, or a tuple of an op and its operands.


class Reduction(NamedTuple):
    op: str
    of: object
    over: str
    dim: int


class Body(NamedTuple):
    """A transform: it assigns to its state in this order, and then returns."""

    assignments: list[tuple[str, object]]
    result: object


# Sums and products come up more often, as they do in real rules and in what the planner rewrites.
_OPS = st.sampled_from([*"*+-*+*", *ARITIES, *REDUCTIONS * 2])


@st.composite
def formulas(draw, names, depth):
    if depth == 0 or draw(st.integers(0, 7)) == 0:
        return draw(st.sampled_from(names))
    op, operands = draw(_OPS), formulas(names, depth - 1)
    if op in REDUCTIONS:
        over = draw(st.sampled_from(["tensor", "unit", "unit", "global"]))
        return Reduction(op, draw(operands), over, draw(st.sampled_from([0, 1, -1, -2])))
    # One operand is traced, or Python would do the arithmetic itself.
    traced = draw(st.integers(0, ARITIES[op] - 1))
    either = st.one_of(operands, operands, st.sampled_from(NUMBERS))
    return op, *(draw(operands if i == traced else either) for i in range(ARITIES[op]))


def bodies(tensors):
    some = formulas((*tensors, *tensors, *STATES, "x", "y", "step"), depth=3)
    assignments = st.lists(st.tuples(st.sampled_from(STATES), some), max_size=2)
    return st.builds(Body, assignments, some)


def traced(body, s, **inputs):
    """Runs `body` inside a transform."""

    def value(formula):
        if isinstance(formula, str):
            return inputs[formula] if formula in inputs else getattr(s, formula)
        if isinstance(formula, Reduction):
            return getattr(gw.ops, formula.op)(value(formula.of), formula.over, formula.dim)
        if not isinstance(formula, tuple):
            return formula
        op, *operands = formula
        function = (UNARY_OPERATORS | BINARY_OPERATORS).get(op) or getattr(gw.ops, op)
        return function(*map(value, operands))

    for key, formula in body.assignments:
        setattr(s, key, value(formula))
    return value(body.result)


class Eager:
    """Runs bodies for all parameters at once. Each has a scope, which maps names to values."""

    def __init__(self, arithmetic, shapes):
        self.arithmetic, self.shapes = arithmetic, shapes

    def run(self, body, scopes):
        """Assigns the state in `scopes`, and gives each parameter's result."""
        for key, formula in body.assignments:
            for scope, value in zip(scopes, self._whole(formula, scopes), strict=True):
                scope[key] = value
        return self._whole(body.result, scopes)

    def _whole(self, formula, scopes):
        return list(map(Bounded.expand, self._values(formula, scopes), self.shapes))

    def _values(self, formula, scopes):
        if isinstance(formula, str):
            return [scope[formula] for scope in scopes]
        if isinstance(formula, Reduction):
            return self._reduced(formula, self._values(formula.of, scopes))
        if not isinstance(formula, tuple):
            return [self.arithmetic.number(formula)] * len(scopes)
        operands = zip(*(self._values(each, scopes) for each in formula[1:]), strict=True)
        results = [self.arithmetic.apply(formula[0], *args) for args in operands]
        return [
            x.expand(shape) if len(_extent(formula, len(shape))) == len(shape) else x
            for x, shape in zip(results, self.shapes, strict=True)
        ]

    def _reduced(self, reduction, values):
        op, _, over, dim = reduction
        if over == "global":
            parts = zip(*(torch.broadcast_tensors(*x) for x in values), strict=True)
            joined = Bounded(*(torch.cat([t.flatten() for t in part]) for part in parts))
            total = Bounded(*(t[0] for t in self.arithmetic.reduce(op, joined, [0])))
            return [total] * len(values)
        results = []
        for x, shape in zip(values, self.shapes, strict=True):
            unit = dim % len(shape) if over == "unit" and len(shape) > 1 else None
            dims = [d for d in range(x.value.ndim) if d != unit]
            results.append(self.arithmetic.reduce(op, x, dims))
        return results


def _extent(formula, ndim):
    """The dimensions that a formula varies along. Units of two directions make a whole tensor."""
    if isinstance(formula, Reduction):
        by_unit = formula.over == "unit" and ndim > 1
        return _extent(formula.of, ndim) & {formula.dim % ndim} if by_unit else set()
    if isinstance(formula, tuple):
        dims = set().union(*(_extent(operand, ndim) for operand in formula[1:]))
        return dims if len(dims) < 2 else set(range(ndim))
    return set(range(ndim)) if formula in ("g", "p", *STATES) else set()
