"""Pairs of a slow parameter and a fast, decaying one."""

from collections.abc import Mapping
from typing import Annotated

from gradweld.compiler.trace.frame import StateView, current
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import Fraction, Mark, NonNegative
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.selectors import Selector, named
from gradweld.recipe.stages import Rule, defines
from gradweld.recipe.transform import Arguments


class _Paired(Rule):
    def check(self, arguments: Arguments) -> None:
        pairs = arguments["pairs"]
        names = [*pairs, *pairs.values()] if isinstance(pairs, Mapping) else []
        if not names or not all(isinstance(name, str) for name in names):
            raise RecipeError("pairs must map each fast parameter's name to its slow one's")
        for name in pairs.keys() & pairs.values():
            raise RecipeError(f"{name} cannot be both a fast and a slow parameter")

    def selector(self, arguments: Arguments, on: Selector | None) -> Selector:
        paired = named([*arguments["pairs"], *arguments["pairs"].values()])
        return paired if on is None else paired | on

    def partners(self, arguments: Arguments, known: Mapping[str, Parameter]) -> dict[str, str]:
        pairs = {fast: slow for fast, slow in arguments["pairs"].items() if fast in known}
        for fast, slow in pairs.items():
            shapes = [tuple(known[name].tensor.shape) for name in (fast, slow) if name in known]
            if shapes != [shapes[0]] * 2 or known[fast] is known[slow]:
                raise RecipeError(
                    f"fast_weights: {fast} needs another parameter of its shape as its slow "
                    f"weight, and there is no such {slow}"
                )
        return pairs


@defines(_Paired, "velocity")
def fast_weights(
    g: Value,
    p: Value,
    s: StateView,
    lr: NonNegative,
    *,
    pairs: Annotated[Mapping[str, str], Mark.OBJECT],
    momentum: NonNegative = 0,
    weight_decay: NonNegative = 0,
    decay: Fraction = 0.95,
) -> Value:
    """Fast weights (Tieleman and Hinton, 2009), for `pairs={fast name: slow name}`.

    Both take u <- momentum * u - lr * (g + weight_decay * slow). Then slow <- slow + u, and
    fast <- decay * fast + u, where the fast one's u sees the slow weight after its update.
    Keeps `velocity`. `on=` adds parameters that have no fast companion.
    """
    slow = current().partner
    s.velocity = momentum * s.velocity - lr * (g + weight_decay * (p if slow is None else slow))
    return -s.velocity if slow is None else (1 - decay) * p - s.velocity
