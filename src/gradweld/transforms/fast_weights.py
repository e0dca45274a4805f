"""Pairs of a slow parameter and a fast, decaying one."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from gradweld import ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import Fraction, Mark, NonNegative, Switch
from gradweld.recipe.stages import rule


def _families(pairs: Mapping[str, str]) -> list[Sequence[str]]:
    """Each slow parameter, followed by its fast ones."""
    names = [*pairs, *pairs.values()] if isinstance(pairs, Mapping) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise RecipeError("pairs must map each fast parameter's name to its slow one's")
    for name in pairs.keys() & pairs.values():
        raise RecipeError(f"{name} cannot be both a fast and a slow parameter")
    families = {slow: [slow] for slow in pairs.values()}
    for fast, slow in pairs.items():
        families[slow].append(fast)
    return list(families.values())


@rule(state=["velocity"], tuples=_families, alike=True)
def fast_weights(
    g: Value,
    p: Value,
    s: StateView,
    lr: NonNegative,
    *,
    pairs: Annotated[Mapping[str, str], Mark.OBJECT],
    momentum: NonNegative = 0,
    weight_decay: Switch = 0,
    decay: Fraction = 0.95,
) -> Value:
    """Fast weights (Tieleman and Hinton, 2009), for `pairs={fast name: slow name}`.

    Both take u <- momentum * u - lr * (g + weight_decay * slow). Then slow <- slow + u, and
    fast <- decay * fast + u, where the fast one's u sees the slow weight after its update.
    Keeps `velocity`. `on=` adds parameters that have no fast companion.
    """
    is_fast = bool(ops.role())
    # Also without a decay, since another member may have one.
    slow = p if ops.role() is None else ops.new_weight(0)
    if weight_decay is not None:
        g = g + weight_decay * (slow if is_fast else p)
    s.velocity = momentum * s.velocity - lr * g
    return (1 - decay) * p - s.velocity if is_fast else -s.velocity
