"""The programs of an optimizer, traced once for each signature and kind of call."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from gradweld.ir.program import Program, State
from gradweld.plan import guard
from gradweld.plan.passes import Planner
from gradweld.plan.timeline import Timeline
from gradweld.recipe import chain
from gradweld.recipe.chain import Signature
from gradweld.recipe.resolve import Recipe
from gradweld.step.settings import Settings
from gradweld.trace.frame import Phase


class Programs:
    def __init__(
        self, recipe: Recipe, settings: Settings, signatures: Mapping[Signature, str], alone: bool
    ) -> None:
        """`signatures` gives, for each, a parameter's name to cite in errors."""
        self._recipe = recipe
        self._alone = alone
        self._settings = settings
        self._signatures = signatures
        self._calls: dict[Phase, tuple[dict[tuple[Signature, bool], Program], Planner]] = {}
        self.links = functools.cache(functools.partial(chain.links_of, recipe))
        # Tracing every kind of call now finds a recipe's mistakes now, and all of its state.
        periodic = frozenset(recipe.transforms)
        phases = [Phase(), Phase(due=periodic), *[Phase(hold=True)] * (recipe.holder is not None)]
        self.states: dict[Signature, tuple[State, ...]] = {
            signature: tuple(
                dict.fromkeys(s for phase in phases for s in self.program(signature, phase).states)
            )
            for signature in signatures
        }

    def holds(self, signature: Signature) -> bool:
        return any(position == self._recipe.holder for position, _ in signature.links)

    def program(self, signature: Signature, phase: Phase, fresh: bool = True) -> Program:
        """For a parameter in a call of kind `phase`. `fresh` says whether it has a gradient."""
        return self._call(phase)[0][signature, fresh]

    def planner(self, phase: Phase) -> Planner:
        return self._call(phase)[1]

    def view(self, signature: Signature) -> Program | None:
        return chain.trace_view(self._recipe, signature, self._signatures[signature])

    def _call(self, phase: Phase) -> tuple[dict[tuple[Signature, bool], Program], Planner]:
        if phase not in self._calls:
            # Which parameters have a gradient must not change the rounds that ranks keep to.
            traced = {
                (signature, fresh): chain.trace(
                    self._recipe, signature, phase._replace(fresh=fresh), name
                )
                for signature, name in self._signatures.items()
                for fresh in [True] * phase.fresh
                + [False] * (self.holds(signature) and not phase.hold)
            }
            guarded = self._settings.guarded
            if phase.fresh and (
                guarded or all(guard.is_free(p) for (_, fresh), p in traced.items() if fresh)
            ):
                traced = {key: guard.measured(p, key[1], guarded) for key, p in traced.items()}
            self._calls[phase] = (
                traced,
                Planner(
                    Timeline(traced.values(), late_scale=not self._alone),
                    self._settings.rounding == "stochastic",
                ),
            )
        return self._calls[phase]
