"""Constraints on the weights, which come after the rule. They leave the rule's state as it is."""

from gradweld import ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Value
from gradweld.recipe.arguments import Limit
from gradweld.recipe.selectors import matrices
from gradweld.recipe.stages import constraint


@constraint
def clamp(p: Value, s: StateView, bound: Limit) -> Value:
    """Clamps each weight to [-bound, bound]."""
    return ops.clamp(p, -bound, bound)


@constraint(on=matrices)
def max_norm(p: Value, s: StateView, limit: Limit, dim: int = 0) -> Value:
    """Scales each unit whose norm is above `limit` down to it. The others are untouched.

    A unit is one index along `dim`; a vector is one unit.
    """
    norm = ops.norm(p, "unit", dim)
    return p * ops.where(norm > limit, limit / norm, 1)


@constraint(on=matrices)
def standardize(p: Value, s: StateView, dim: int = 0) -> Value:
    """Gives each unit mean 0 and norm 1. A unit whose weights are all equal becomes 0.

    A unit is one index along `dim`, such as a row of a linear layer's weight.
    """
    centered = p - ops.mean(p, "unit", dim)
    norm = ops.norm(centered, "unit", dim)
    return centered * ops.where(norm > 0, 1 / norm, 0)
