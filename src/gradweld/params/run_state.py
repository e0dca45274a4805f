"""The state of the recipe's skips, which belongs to the run and to no parameter.

It lies in further rows of the table of counters, so that steps carry it as they do those. Every
group shows it, since a distributed checkpoint saves only groups and parameters' state.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
import torch

from gradweld.errors import RecipeError
from gradweld.params.table import SKIPS, ParamTable
from gradweld.recipe.resolve import Recipe

# A skip's place in the recipe, and the name of one of its states.
Key = tuple[int, str]


def declared(recipe: Recipe) -> dict[Key, tuple[str, int, float]]:
    """Each state's label in a checkpoint, its length and its first value."""
    found, repeats = {}, Counter[str]()
    for position, transform in recipe.skips.items():
        repeats[name := transform.definition.__name__] += 1
        prefix = f"{name}{f'#{repeats[name]}' * (repeats[name] > 1)}/"
        for key, (length, start) in transform.definition.run_state(transform.arguments).items():
            found[position, key] = prefix + key, length or 1, start
    return found


def rows(recipe: Recipe, count: int) -> int:
    """How many rows it takes in a table with `count` parameters."""
    return -(-sum(length for _, length, _ in declared(recipe).values()) // count) if count else 0


def attach(table: ParamTable, counters: np.ndarray) -> dict[Key, int]:
    """Moves the state that the groups have to the end of `counters`, and gives its places."""
    held: Any = next((group[SKIPS] for group in table.param_groups if SKIPS in group), {})
    if table.recipe.skips and not table.params:
        raise RecipeError("a recipe with a skip needs a trained parameter on every pipeline stage")
    flat, views, places = counters.reshape(-1), dict[str, Any](), {}
    stop = len(flat)
    for key, (label, length, start) in declared(table.recipe).items():
        places[key] = stop = stop - length
        views[label] = torch.from_numpy(flat[stop : stop + length]).fill_(start)
        if fits(held.get(label), length):
            views[label].copy_(held[label])
    for group in table.param_groups:
        group.update({SKIPS: views}) if views else group.pop(SKIPS, None)
    return places


def fits(value: Any, length: int) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == (length,)
