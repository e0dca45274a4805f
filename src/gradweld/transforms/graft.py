"""Grafting: one rule's direction at another's length."""

from collections.abc import Callable

from gradweld import ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Value
from gradweld.recipe.stages import rule

Direction = Callable[[Value], Value]


@rule
def graft(g: Value, p: Value, s: StateView, direction: Direction, size: Direction) -> Value:
    """The first rule's step at the norm of the second's, for each tensor (Agarwal et al., 2020).

    Write `gw.graft(gw.muon(), gw.adamw(lr=1e-3))`. The rate and the decay are those of `size`,
    whose arguments and state keep their names. Those of `direction` start with "direction_".
    """
    step = direction(g)
    length, wanted = ops.norm(step), ops.norm(size(g))
    return step * ops.where(length > 0, wanted / length, 0)
