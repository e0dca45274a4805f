"""Which parameter a skipped step is blamed on.

The backward pass carries an inf or a NaN to all earlier layers, so it began at the last one that
has it. Nothing here runs in a healthy step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradweld.engine.text.tables import counted
from gradweld.interop.distributed.collectives import Vector
from gradweld.params.state import StateStore
from gradweld.runtime.consensus import Damage, worst
from gradweld.runtime.execute.executor import Executor


class Culprit(NamedTuple):
    name: str
    damage: Damage | None
    # The name of the recipe's skip that has fired, if the gradients were finite.
    skip: str | None = None

    @classmethod
    def of_skip(cls, store: StateStore, squares: Vector, fired: float) -> Culprit:
        """The parameter with the largest gradient, among those of this stage."""
        skip = store.table.recipe.transforms[int(fired) - 1].definition.__name__
        return cls(store.table.params[int(squares.argmax())].name, None, skip)

    @classmethod
    def of(cls, store: StateStore, squares: Vector) -> Culprit:
        """`squares` has each gradient's sum of squares."""
        damage = worst(squares, depths(store))
        return cls(store.table.params[damage.number].name, damage)

    def problem(self, store: StateStore) -> str:
        """For a warning or an error, since it may read the weights."""
        if self.damage is None:
            return f"{self.skip} has fired, and the largest gradient is that of {self.name}"
        text, others = f"the gradient of {self.name} is not finite", self.damage.spoiled - 1
        if others < 1:
            return text
        if self.damage.sound:
            earlier = counted(others, "earlier parameter")
            return f"{text}, and the backward pass has carried that to {earlier}"
        weights = (param for param in store.table.params if param.format is not None)
        for param in (param for param in weights if not param.local.isfinite().all()):
            return f"{text}, and nor is any other, since {param.name} itself holds inf or NaN"
        return (
            f"{text}, and nor is any other. Look at the batch, the forward pass and the loss, or "
            "at a clip outside the recipe, which spreads one NaN to all"
        )


def squares_of(executors: Sequence[Executor], count: int) -> Vector:
    """Those of all `count` parameters, which a backward pass updates in several runs."""
    squares = np.zeros(count)
    for executor in (executor for executor in executors if executor.params):
        first = executor.params[0].number
        with np.errstate(all="ignore"):
            squares[first : first + len(executor.params)] += executor.squares
    return squares


def depths(store: StateStore) -> Vector:
    """For each parameter, its stage plus a fraction that grows in the model's order."""
    table, team = store.table, store.team
    given = [parameter.tensor for parameter in table.parameters]
    listed = [] if table.model is None else list(table.model.parameters())
    order = {tensor: i for i, tensor in enumerate(dict.fromkeys([*listed, *given]))}
    stages = {p: index for index, module in team.pipeline.modules for p in module.parameters()}
    found = np.zeros(len(table.params))
    for param in table.params:
        stage = stages.get(param.tensor, team.topology.stages.rank)
        # A later copy of a tied weight is given the first copy's gradient too.
        found[param.number] = stage + order[param.tensor] / len(order) if param.counted else -1
    return found
