"""The recipe's programs, traced once for each signature and kind of call."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.program import SKIPPED, Program, TracedState
from gradweld.compiler.plan import guard
from gradweld.compiler.plan.passes import Planner
from gradweld.compiler.plan.timeline import Timeline
from gradweld.compiler.trace.frame import Variant
from gradweld.errors import RecipeError
from gradweld.params.settings import Settings
from gradweld.recipe import chain
from gradweld.recipe.chain import Signature
from gradweld.recipe.resolve import Recipe

# A signature, whether a gradient has arrived, and the number of a branch.
Key = tuple[Signature, bool, int]


class Traced(NamedTuple):
    """The programs of one kind of call."""

    # For each signature: the programs for a parameter that has a gradient, the usual one first,
    # then any for a parameter without one. At most one program updates a parameter in a call.
    # The last may be an idle program, which moves the averages when no other program runs.
    programs: dict[Signature, list[Program]]
    planner: Planner


class Traces:
    def __init__(
        self, recipe: Recipe, settings: Settings, signatures: Mapping[Signature, str], alone: bool
    ) -> None:
        """`signatures` maps each signature to a parameter's name, to cite in errors."""
        self._recipe = recipe
        self._alone = alone
        self._settings = settings
        self._signatures = signatures
        self._variants: dict[tuple[Variant, bool], Traced] = {}
        self.links = functools.cache(functools.partial(chain.links_of, recipe))
        holders = {self._accumulates(signature) for signature in signatures}
        # Only some parameters accumulate, so a call may update some and hold back the rest.
        self.is_staggered = len(holders) > 1
        # Every kind of call is traced here, to find all state and to raise errors at construction.
        self._kinds = [Variant(), Variant(due=frozenset(recipe.periodic))]
        self._kinds += [Variant(hold=True)] * (recipe.holder is not None)
        self.states: dict[Signature, tuple[TracedState, ...]] = {}
        for signature in signatures:
            programs = self.programs_of(signature)
            self.states[signature] = tuple(dict.fromkeys(s for p in programs for s in p.states))
        # The state that does not simply start at zero.
        self.special_starts = {
            signature: special
            for signature, states in self.states.items()
            if (special := [state for state in states if state.start or state.shared])
        }

    def of(self, variant: Variant, guards_each: bool = False) -> Traced:
        """With `guards_each`, a gradient that is not finite stops only its own parameter."""
        if (variant, guards_each) not in self._variants:
            self._variants[variant, guards_each] = self._trace(variant, guards_each)
        return self._variants[variant, guards_each]

    def programs_of(self, signature: Signature) -> list[Program]:
        """The signature's programs for every kind of call."""
        return [p for variant in self._kinds for p in self.of(variant).programs[signature]]

    def draws_noise(self) -> bool:
        """Whether a transform does. Rounding is added to the programs only later."""
        roots = (root for s in self._signatures for p in self.programs_of(s) for root in p.roots)
        return any(node.op == "input" and node.attr[0] == "noise" for node in ir.walk(roots))

    def check_complex(self, signature: Signature, name: str) -> None:
        """Refuses what would take the pairs of a complex tensor for one more dimension."""
        nodes = ir.walk(root for p in self.of(Variant()).programs[signature] for root in p.roots)
        masked = any(state.storage == "mask" for state in self.states[signature])
        if masked or any(node.extent or node.op == "call" for node in nodes):
            raise RecipeError(
                f"{name} is complex, but one of its transforms works on units, masks or whole "
                "matrices. Leave it out of that transform with on="
            )

    def views(self, average: str | None) -> Traced:
        """The programs that give the weights to evaluate with, for the average of this name."""
        pairs = self._signatures.items()
        traced = {s: chain.trace_view(self._recipe, s, name, average) for s, name in pairs}
        programs = {signature: [view] if view else [] for signature, view in traced.items()}
        return Traced(programs, Planner(Timeline(filter(None, traced.values()), late_scale=False)))

    def shared_arguments(self) -> set[tuple[int, str, int]]:
        """The arguments that shared state is computed from, outside any reduction."""
        programs = (p for each in self.of(Variant()).programs.values() for p in each)
        stored = [node for program in programs for _, node in program.shared_stores]
        inputs = (n.attr for n in ir.walk(stored, lambda n: n.op != "total") if n.op == "input")
        return {key[1:] for key in inputs if key[0] == "argument"}

    def _check_totals(self, programs: Iterable[Program]) -> None:
        """A transform's global reductions are matched between parameters by their order."""
        counts: dict[tuple[int, str], int] = {}
        for key, count in (item for program in programs for item in program.totals):
            if counts.setdefault(key, count) != count:
                raise RecipeError(
                    f'{self._recipe.transforms[key[0]]!r} makes more reductions with over="global" '
                    "for some parameters than for others. Make the same ones for all"
                )

    def _accumulates(self, signature: Signature) -> bool:
        return any(position == self._recipe.holder for position, _ in signature.links)

    def _idle(self, variant: Variant, signature: Signature, own: list[Program]) -> list[Program]:
        updating = [] if variant.hold and self._accumulates(signature) else own
        idle = chain.trace_idle(
            self._recipe, signature, variant, self._signatures[signature], updating
        )
        if idle is not None and variant.fresh and self._settings.guarded:
            idle = guard.obeyed(idle)
        return [] if idle is None else [idle]

    def _trace(self, variant: Variant, guards_each: bool) -> Traced:
        traced: dict[Key, Program] = {}
        for signature, name in self._signatures.items():
            accumulates = self._accumulates(signature)
            for fresh in [True] * variant.fresh + [False] * (accumulates and not variant.hold):
                own = variant._replace(fresh=fresh)
                for branch, program in enumerate(chain.trace(self._recipe, signature, own, name)):
                    traced[signature, fresh, branch] = program
        traced = _without_unused_calls(traced)
        self._check_totals(traced.values())
        guarded = self._settings.guarded
        if variant.fresh and (
            guarded or all(guard.is_free(p) for (_, fresh, _), p in traced.items() if fresh)
        ):
            traced = {k: guard.measured(p, k[1], guarded, guards_each) for k, p in traced.items()}
        programs: dict[Signature, list[Program]] = {signature: [] for signature in self._signatures}
        for (signature, _, _), program in traced.items():
            programs[signature].append(program)
        if variant.idle:
            for signature, each in programs.items():
                each += self._idle(variant, signature, each)
        if any(program.skips for program in traced.values()):
            allowed = ir.apply("eq", SKIPPED, ir.const(0.0))
            for each in programs.values():
                each[:] = [replace(program, allowed=allowed) for program in each]
        everyone = [program for each in programs.values() for program in each]
        timeline = Timeline(everyone, late_scale=not self._alone)
        return Traced(programs, Planner(timeline, self._settings.rounding == "stochastic"))


def _without_unused_calls(traced: dict[Key, Program]) -> dict[Key, Program]:
    """A member of a tuple takes part in a call only if some member reads its result."""
    calling = {key: program for key, program in traced.items() if program.together}
    roots = [node for program in calling.values() for node in replace(program, together=()).roots]
    used = {node.attr.together for node in ir.walk(roots) if node.op == "call"}
    return traced | {
        key: replace(
            program, together=tuple(n for n in program.together if n.attr.together in used)
        )
        for key, program in calling.items()
    }
