"""The symbolic number that a transform computes with."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.node import SCALAR, Node
from gradweld.errors import RecipeError

_ASSIGN = (
    "Use operators and gw.ops, and assign the result, as in s.m = beta * s.m + g, or gw.ops.call"
)


class Storage:
    """What several values would share if they were tensors, so that `+=` on one changes all."""

    def __init__(self, on_change: Callable[[Value], None] | None = None) -> None:
        self.version = 0
        self.on_change = on_change


def _in_place(op: Callable[[Value, Number], Value]) -> Callable[[Value, Number], Value]:
    def method(self: Value, other: Number) -> Value:
        result = op(self, other)
        # A single number is like a Python float, which `+=` replaces.
        if self.node.extent == SCALAR:
            return result
        self._storage = storage = self._storage or Storage()
        storage.version += 1
        result = Value(result.node, storage)
        if storage.on_change is not None:
            storage.on_change(result)
        return result

    return method


class Value:
    """A traced tensor or number. It takes Python's operators and the functions in `gw.ops`.

    Conditions combine with `&`, `|`, `^` and `~`.
    """

    __slots__ = ("_storage", "_version", "node")
    # Makes `numpy_scalar * value` reach `__rmul__`.
    __array_ufunc__ = None

    def __init__(self, node: Node, storage: Storage | None = None) -> None:
        self.node = node
        self._storage = storage
        self._version = 0 if storage is None else storage.version

    def __add__(self, other: Number) -> Value:
        """The elementwise sum self + other."""
        return arithmetic("add", self, other)

    def __radd__(self, other: Number) -> Value:
        """The elementwise sum other + self."""
        return arithmetic("add", other, self)

    def __sub__(self, other: Number) -> Value:
        """The elementwise difference self - other."""
        return arithmetic("sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        """The elementwise difference other - self."""
        return arithmetic("sub", other, self)

    def __mul__(self, other: Number) -> Value:
        """The elementwise product self * other."""
        return arithmetic("mul", self, other)

    def __rmul__(self, other: Number) -> Value:
        """The elementwise product other * self."""
        return arithmetic("mul", other, self)

    def __truediv__(self, other: Number) -> Value:
        """The elementwise quotient self / other."""
        return arithmetic("div", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        """The elementwise quotient other / self."""
        return arithmetic("div", other, self)

    def __floordiv__(self, other: Number) -> Value:
        """floor(self / other) for each element."""
        return arithmetic("floor", self / other)

    def __rfloordiv__(self, other: Number) -> Value:
        """floor(other / self) for each element."""
        return arithmetic("floor", other / self)

    def __mod__(self, other: Number) -> Value:
        """The remainder self - floor(self / other) * other for each element."""
        return self - (self // other) * other

    def __rmod__(self, other: Number) -> Value:
        """The remainder other - floor(other / self) * self for each element."""
        return other - (other // self) * self

    def __pow__(self, exponent: Number) -> Value:
        """Each element to the power `exponent`, as `torch.pow`."""
        # A general power is a library call for each element; the usual ones need none.
        if not isinstance(exponent, Value):
            if exponent in (-0.5, -1, -2, -3, -4):
                return 1 / self**-exponent
            if exponent == 0.5:
                return arithmetic("sqrt", self)
            if exponent in (1, 2, 3, 4):
                return +self if exponent == 1 else self ** (exponent - 1) * self
        return arithmetic("pow", self, exponent)

    def __rpow__(self, base: Number) -> Value:
        """`base` to the power of each element, as `torch.pow`."""
        return arithmetic("pow", base, self)

    def __neg__(self) -> Value:
        """Each element with its sign reversed."""
        return arithmetic("neg", self)

    def __pos__(self) -> Value:
        return Value(real(self))

    def __abs__(self) -> Value:
        """The absolute value of each element."""
        return arithmetic("abs", self)

    def __lt__(self, other: Number) -> Value:
        """The elementwise condition self < other, for use in `gw.ops.where`."""
        return arithmetic("lt", self, other)

    def __le__(self, other: Number) -> Value:
        """The elementwise condition self <= other, for use in `gw.ops.where`."""
        return arithmetic("le", self, other)

    def __gt__(self, other: Number) -> Value:
        """The elementwise condition self > other, for use in `gw.ops.where`."""
        return arithmetic("lt", other, self)

    def __ge__(self, other: Number) -> Value:
        """The elementwise condition self >= other, for use in `gw.ops.where`."""
        return arithmetic("le", other, self)

    def __eq__(self, other: Number) -> Value:  # type: ignore[override]
        return arithmetic("eq", self, other)

    def __ne__(self, other: Number) -> Value:  # type: ignore[override]
        return arithmetic("ne", self, other)

    def __and__(self, other: Number) -> Value:
        """True where both sides are true or nonzero, as `torch.logical_and`."""
        return Value(ir.apply("and", truth(self), truth(other)))

    def __or__(self, other: Number) -> Value:
        """True where either side is true or nonzero, as `torch.logical_or`."""
        return Value(ir.apply("or", truth(self), truth(other)))

    def __xor__(self, other: Number) -> Value:
        """True where exactly one side is true or nonzero, as `torch.logical_xor`."""
        return Value(ir.apply("xor", truth(self), truth(other)))

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    __iadd__ = _in_place(operator.add)
    __isub__ = _in_place(operator.sub)
    __imul__ = _in_place(operator.mul)
    __itruediv__ = _in_place(operator.truediv)
    __ifloordiv__ = _in_place(operator.floordiv)
    __imod__ = _in_place(operator.mod)
    __ipow__ = _in_place(operator.pow)
    __iand__ = _in_place(operator.and_)
    __ior__ = _in_place(operator.or_)
    __ixor__ = _in_place(operator.xor)

    def __invert__(self) -> Value:
        """True where this value is false or 0, as `torch.logical_not`."""
        return Value(ir.apply("not", truth(self)))

    def __bool__(self) -> NoReturn:
        raise RecipeError(
            "a traced value has no truth value, so it cannot decide an `if`, `and`, `or`, `min` "
            "or `max`. Write gw.ops.where(condition, a, b), `&`, `|` or gw.ops.minimum. To "
            "branch on the count of updates, write `if s.when(condition)`"
        )

    def __float__(self) -> NoReturn:
        raise RecipeError("a traced value is not a Python number. Use the functions in gw.ops")

    def __copy__(self, *_: object) -> Value:
        return Value(node_of(self))

    __deepcopy__ = __copy__

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a traced value is no tensor, and has no .{name}. {_ASSIGN}")

        def __matmul__(self, other: object) -> NoReturn:
            raise RecipeError("a matrix product goes in a torch function, run by gw.ops.call")

        __rmatmul__ = __matmul__

        def __iter__(self) -> NoReturn:
            """Raises, and says how a call gives several results."""
            raise RecipeError(
                "a traced value cannot be unpacked. If a call's function returns several, say how "
                "many, as in gw.ops.call(function, x, results=2)"
            )

        def __setitem__(self, index: object, value: object) -> NoReturn:
            raise RecipeError(f"a traced value cannot be indexed. {_ASSIGN}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise RecipeError(
            f"torch's {function.__name__} cannot be traced. Use the functions in gw.ops, "
            "and pass numbers as arguments of the transform"
        )


Number = Value | float


def node_of(x: Value) -> Node:
    # In torch it would hold the new value, but code that was written for numbers means the old.
    if x._storage is not None and x._version != x._storage.version:
        raise RecipeError(
            "it reads a value that was changed in place under another name. Write x = x + y in "
            "place of x += y to keep the old value, or use the changed name for the new one"
        )
    return x.node


def real(x: Number) -> Node:
    """The node of `x` as a number; a condition counts as 0 or 1."""
    if isinstance(x, Value):
        return node_of(x) if x.node.kind == "real" else ir.apply("to_real", node_of(x))
    if isinstance(x, numbers.Real | np.bool_):
        return ir.const(float(x))
    raise RecipeError(f"expected a traced value or a number, got {type(x).__name__}")


def truth(x: Number) -> Node:
    """The node of `x` as a condition; a number is true unless it is 0."""
    if isinstance(x, Value) and x.node.kind == "bool":
        return node_of(x)
    return ir.apply("ne", real(x), ir.const(0.0))


def lies_in(x: Number, storage: Storage) -> bool:
    return isinstance(x, Value) and x._storage is storage


def arithmetic(op: str, *args: Number) -> Value:
    return Value(ir.apply(op, *map(real, args)))
