"""The recipe entries that compute nothing and may stand anywhere."""

from dataclasses import dataclass
from typing import Any

from gradweld.errors import RecipeError
from gradweld.recipe.selectors import On, Selector, everything, select
from gradweld.recipe.transform import Arguments, show_call


@dataclass(frozen=True, eq=False, repr=False)
class Freeze:
    on: Selector
    stop_gradient: bool

    def __repr__(self) -> str:
        return f"freeze({self.on!r}{', stop_gradient=True' * self.stop_gradient})"


@dataclass(frozen=True, eq=False, repr=False)
class Override:
    on: Selector
    values: Arguments

    def __repr__(self) -> str:
        shown = self.values if self.on == everything else {**self.values, "on": self.on}
        return show_call("override", shown)


def freeze(on: On, *, stop_gradient: bool = False) -> Freeze:
    """Leaves parameters out of everything: updates, norms, state and averages.

    `requires_grad` stays as it is, because changing it under DDP splits the replicas.
    `stop_gradient=True` turns it off, to save the backward work, and is refused under DDP.

    Any name of a tied weight freezes it. It may stand anywhere in the recipe.
    """
    if not isinstance(stop_gradient, bool):
        raise RecipeError(f"freeze: stop_gradient must be True or False; got {stop_gradient!r}")
    return Freeze(select(on), stop_gradient)


def override(on: On | None = None, **values: Any) -> Override:
    """Gives the rule other values on some parameters, such as `lr_scale` or `weight_decay`.

    Where overrides overlap, the later one wins.

    A key that no selected rule has is an error. It may stand anywhere in the recipe.
    """
    if not values:
        raise RecipeError("override needs a value, as in override(weight_decay=0.0, on=gw.vectors)")
    return Override(everything if on is None else select(on), values)
