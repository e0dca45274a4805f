"""A program: the whole update of one parameter, as expressions of what it reads."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.call import Shaped
from gradweld.compiler.ir.node import ELEMENT, SCALAR, Extent, Node

# Streams that are not state. The space keeps them apart from any name that a user declares.
WEIGHT = "the weight"
GRADIENT = "the gradient"
# Stands for the weight after the whole update, until the trace has reached that.
NEW_WEIGHT = ir.load("the new weight")

# What turns `.grad` into the true gradient: replicas / (window weight * loss scale).
SCALE = ir.given("scale")
# The weight of this call over all replicas, or 1 if none was declared.
CALL_WEIGHT = ir.given("weight")
# The weight of the calls that `accumulate` holds.
HELD_WEIGHT = ir.given("held weight")
# 1 if the parameter has a gradient in this call, 0 if it has none, and -1 if it must be left alone.
HAS_GRADIENT = ir.given("has gradient")
# How many parameters take part in this call on all stages, without an accumulator and with one.
DIRECT, ACCUMULATING = ir.given("count", "direct"), ir.given("count", "accumulating")
# Above 0 if one of the recipe's skips leaves this step out.
SKIPPED = ir.given("skipped")
# The updates applied so far.
UPDATES = ir.given("updates")
# The machine epsilon of the arithmetic.
EPSILON = ir.given("epsilon")
# That of the weight's own type. The planner puts the number in its place.
WEIGHT_EPSILON = ir.given("weight's epsilon")
# Whether a sparse gradient lists an element. `tensors.sparse.marked` gives a listed 0 as -0.0.
LISTED = ir.apply(
    "or",
    ir.apply("ne", ir.load(GRADIENT), ir.const(0.0)),
    ir.apply("ne", ir.apply("as_bits", ir.load(GRADIENT)), ir.const(0, "bits")),
)


class Total(NamedTuple):
    """Names a reduction over all the tensors of one transform, in every program and stage."""

    key: Hashable
    op: Literal["sum", "max"]
    # The terms still lack the factor SCALE ** 2, which ranks learn in the same exchange.
    unscaled: bool = False


# The extent of state whose shape is not its parameter's. Each rank holds all of it.
OWN_SHAPE = (-1,)


class TracedState(NamedTuple):
    """Something that a transform keeps for each parameter."""

    key: str
    extent: Extent = ELEMENT
    # Moments follow `state_dtype`; what is "full" is as wide as the arithmetic.
    # One that "cancels" is subtracted from another, which rounding would leave as mere noise: all
    # the moments of its parameter are then full.
    storage: Literal["moment", "cancels", "full", "mask"] = "full"
    # A number or, for a shape of its own, a function of that shape.
    start: Any = 0.0
    # One number that all the transform's parameters have alike.
    shared: bool = False
    shaped: Shaped | None = None
    # The dimension along which it has one entry. Its extent follows from the parameter's rank.
    reduced: int | None = None
    # The rule's own estimate of its rate, which reports show.
    is_rate: bool = False
    # It starts as the weight that its transform's first update finds.
    from_weights: bool = False

    @property
    def node(self) -> Node:
        if self.shaped is not None:
            return ir.make("stored", (), self, "real", ELEMENT)
        if self.extent is None:
            return ir.load(self.key, "bool" if self.storage == "mask" else "real")
        return ir.given("state", self.key, extent=self.extent)


TRUE = ir.const(True, "bool")

Named = tuple[tuple[Any, Node], ...]


class Skip(NamedTuple):
    """One skip's verdict and new state. They are the same for all parameters."""

    position: int
    fires: Node
    # By the state's key and the index within it.
    stores: Named

    @property
    def roots(self) -> list[Node]:
        return [self.fires, *(node for _, node in self.stores)]


@dataclass(frozen=True)
class Program:
    """Every read sees the values from before the step.

    Stores happen only if `active`, `finite`, `allowed` and `gate` all hold.
    """

    states: tuple[TracedState, ...]
    stores: Named
    small_stores: Named
    outputs: Named
    # The parameter takes part in this call. It follows from the inputs alone.
    active: Node
    # The call has any weight.
    gate: Node
    # The guard's verdict on all gradients.
    finite: Node = TRUE
    # No skip has fired.
    allowed: Node = TRUE
    skips: tuple[Skip, ...] = ()
    # Its calls with the other members of its tuple, who may need them even if it does not.
    together: tuple[Node, ...] = ()
    # Its updates come from an accumulator, and so not on every call.
    accumulates: bool = False
    # It only moves the averages of a parameter that is not updated.
    idle: bool = False
    # For state with a shape of its own, by `TracedState`, the `result` node to write to it.
    shaped_stores: Named = ()
    # Shared state is written for parameters that take no part too. Each node keeps the old value
    # unless some parameter does.
    shared_stores: Named = ()
    # How many global reductions each transform has made, by its position and their op.
    totals: tuple[tuple[tuple[int, str], int], ...] = ()

    @property
    def write_inputs(self) -> list[Node]:
        """All that must be known before anything is stored."""
        stores = self.stores + self.small_stores + self.shaped_stores + self.shared_stores
        conditions = self.active, self.finite, self.allowed, self.gate
        skips = (node for skip in self.skips for node in skip.roots)
        return [*conditions, *(node for _, node in stores), *skips, *self.together]

    @property
    def roots(self) -> list[Node]:
        return [*self.write_inputs, *(node for _, node in self.outputs)]

    def rewritten(self, change: Callable[[Node], Node]) -> Program:
        new = ir.rewrite(self.roots, change)

        def each(named: Named) -> Named:
            return tuple((name, new[node]) for name, node in named)

        return replace(
            self,
            stores=each(self.stores),
            small_stores=each(self.small_stores),
            shaped_stores=each(self.shaped_stores),
            shared_stores=each(self.shared_stores),
            outputs=each(self.outputs),
            active=new[self.active],
            gate=new[self.gate],
            finite=new[self.finite],
            skips=tuple(Skip(at, new[fires], each(stores)) for at, fires, stores in self.skips),
            together=tuple(new[node] for node in self.together),
        )


def sum_of_squares(x: Node, kept: tuple[int, ...]) -> Node:
    """A scalar factor moves outside the sum, so the guard and a clip share one reduction."""
    core, factor = ir.split_factor(x)
    squares = ir.reduce("sumsq", core, kept)
    return squares if factor is None else ir.apply("mul", squares, ir.apply("mul", factor, factor))


def total(key: Hashable, op: Literal["sum", "max"], term: Node) -> Node:
    return ir.make("total", (term,), Total(key, op), "real", SCALAR)


def total_of_squares(key: Hashable, x: Node) -> Node:
    """The sum of squares over all tensors, arranged so that its pass need not know SCALE."""
    core, factor = ir.split_factor(x)
    rest = None if factor is None else _without_scale(factor)
    if rest is None:
        return total(key, "sum", sum_of_squares(x, SCALAR))
    term = sum_of_squares(core if rest is _ONE else ir.apply("mul", core, rest), SCALAR)
    return ir.make("total", (term,), Total(key, "sum", unscaled=True), "real", SCALAR)


_ONE = ir.const(1.0)


def _without_scale(factor: Node) -> Node | None:
    if factor is SCALE:
        return _ONE
    # Factors gather on the right, and SCALE is the first that a gradient meets.
    if factor.op == "mul" and (rest := _without_scale(factor.args[0])) is not None:
        return ir.apply("mul", rest, factor.args[1])
    return None
