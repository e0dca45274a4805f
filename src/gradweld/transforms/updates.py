"""Updates, which change the step of whichever rule a parameter has."""

from typing import Annotated

from gradweld import ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Number, Value
from gradweld.recipe.arguments import Count, Fraction, Mark, Range
from gradweld.recipe.selectors import matrices
from gradweld.recipe.stages import update
from gradweld.recipe.state import State


@update
def cautious(u: Value, g: Value, p: Value, s: StateView) -> Value:
    """Keeps only the elements of the step that go against the gradient (Liang et al., 2024).

    They are divided by their share of the tensor, or by 0.001 if that is larger.
    """
    # By signs, since the product of a small step and a small gradient may round to 0.
    keep = ops.where(ops.sign(u) * g < 0, 1.0, 0.0)
    return u * keep / ops.maximum(ops.mean(keep), 1e-3)


@update(state={"radius": State((), start=-1)}, on=matrices)
def hyperball(u: Value, g: Value, p: Value, s: StateView, lr: Value, decayed: Value) -> Value:
    """Keeps each tensor at the norm R that it had at the start, in place of a weight decay.

    W <- W + lr * R * u / |u|, and then W <- R * W / |W|. The rule's `lr` is thus the angle of a
    step, and about 0.02 suits Muon. A tensor that starts at 0 is left to its rule.
    """
    s.radius = radius = ops.where(s.radius < 0, ops.norm(p), s.radius)
    length = ops.norm(u)
    factor = ops.where(length > 0, lr * radius / length, 0)
    # The square is expanded, so that all sums share one pass.
    squared = ops.sum(decayed**2) + 2 * factor * ops.sum(decayed * u) + (factor * length) ** 2
    back = ops.where(squared > 0, radius * ops.rsqrt(squared), 1)
    return u * ops.where(radius > 0, back * factor, 1) + decayed * ops.where(
        radius > 0, back - 1, 0
    )


@update(state={"slow": State(start="weights"), "velocity": State()})
def lookahead(
    u: Value,
    g: Value,
    p: Value,
    s: StateView,
    decayed: Value,
    every: Count = 5,
    alpha: Fraction = 0.5,
    momentum: Annotated[Number | None, Range(0, 1, "[)"), Mark.ZERO_IS_OFF] = 0.0,
) -> Value:
    """Lookahead (Zhang et al., 2019): on every `every`-th update, restarts from slow weights.

    These first take the share `alpha` of the change since the last restart, through Nesterov's
    `momentum` if that is given. Keeps `slow`, and `velocity` with a momentum. The other updates
    touch neither.
    """
    if not s.due(every, start=every):
        return u
    change = decayed - s.slow + u
    if momentum is not None:
        s.velocity = momentum * s.velocity + change
        change = change + momentum * s.velocity
    s.slow = s.slow + alpha * change
    return s.slow - decayed
