"""Rules that use other rules, as `gw.graft(gw.muon(), gw.adamw())` does.

The result is one rule. The last inner rule is the main one, whose arguments and state keep their
names, and whose rate and decay are those of the whole. The others' get a prefix.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gradweld import ops
from gradweld.compiler.ir.program import TracedState
from gradweld.compiler.trace.frame import Frame, StateView, Step
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.rules import Rule
from gradweld.recipe.selectors import On, all_of, everything, select
from gradweld.recipe.transform import Arguments, Transform, returned

# The main rule has these for the whole.
_OF_THE_WHOLE = ("lr_scale", "cautious_decay")


def nest(outer: Rule, args: Sequence[Any], on: On | None, kwargs: Arguments) -> Transform:
    name, own = outer.__name__, [key for key in outer._own if key != "lr"]
    if len(args) > len(own):
        raise RecipeError(f"{name} takes {', '.join(own)}; got {len(args)} arguments")
    given = dict(zip(own, args, strict=False)) | dict(kwargs)
    rules = {key: given.pop(key) for key in own if isinstance(given.get(key), Transform | Rule)}
    for key, rule in rules.items():
        _check(name, key, rule)
    if not rules:
        raise RecipeError(f"{name} takes no rule as an argument")
    definition = _nested(outer, tuple((key, rule.definition) for key, rule in rules.items()))
    inherited = {
        flat: rule.arguments[key]
        for slot, rule in rules.items()
        for key, flat in definition.names[slot].items()
    }
    narrower = [each.on for each in rules.values() if each.on != everything]
    chosen = outer.on if on is None else select(on)
    return definition(**inherited | given, on=all_of([*narrower, chosen]) if on is None else chosen)


def _check(name: str, key: str, rule: Any) -> None:
    if isinstance(rule, Rule):
        raise RecipeError(f"{name}: {rule.__name__} is not called. Write {rule.__name__}(...)")
    inner = rule.definition
    if not isinstance(inner, Rule):
        raise RecipeError(f"{name}: {key} must be a rule, such as gw.adamw(); got {rule!r}")
    if inner.needs_sparse or inner.opaque_state or inner.view or inner.tuples:
        raise RecipeError(f"{name}: {inner.__name__} is more than a direction, so it must be alone")


class _Nested(Rule):
    def __init__(self, outer: Rule, inner: Mapping[str, Rule]) -> None:
        self.outer, self.inner, self._main = outer, inner, list(inner)[-1]
        self.__name__ = f"{outer.__name__}({', '.join(rule.__name__ for rule in inner.values())})"
        self.__qualname__, self.function, self.view = outer.__qualname__, outer.function, None
        self.on, self.flatten = outer.on, all(rule.flatten for rule in (outer, *inner.values()))
        self._own = [key for key in outer._own if key not in inner and key != "lr"]
        # For each inner rule, the names that its arguments have in the whole.
        self.names = {slot: self._names(slot, rule) for slot, rule in inner.items()}
        specs = [(key, outer.arguments[key]) for key in self._own] + [
            (flat, inner[slot].arguments[key])
            for slot in reversed(list(inner))
            for key, flat in self.names[slot].items()
        ]
        self.arguments = {key: replace(spec, name=key) for key, spec in specs}
        if len(self.arguments) < len(specs):
            raise RecipeError(f"{self.__name__} has an argument twice. Rename {outer.__name__}'s")
        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        self.__signature__ = inspect.Signature(
            [keyword(key, default=spec.default) for key, spec in self.arguments.items()]
        )
        self._keys = {
            slot: {state.key: self._prefix(slot) + state.key for state in rule.state}
            for slot, rule in inner.items()
        }
        self.state = (*outer.state, *self._renamed(lambda rule: rule.state))
        if len({state.key for state in self.state}) < len(self.state):
            raise RecipeError(f"{self.__name__} has a state twice. Rename {outer.__name__}'s")
        self.continues = self.inner[self._main].continues | {
            self.inner[self._main].__name__: [*self._keys[self._main]]
        }

    def __deepcopy__(self, memo: Any) -> "_Nested":
        return self

    @property
    def public(self) -> Rule:
        return self.outer

    def _prefix(self, slot: str) -> str:
        return "" if slot == self._main else f"{slot}_"

    def _names(self, slot: str, rule: Rule) -> dict[str, str]:
        if slot == self._main:
            return {key: key for key in rule.arguments}
        # A view goes by `stacked`, whichever rule has it.
        shared = {"stacked"} - self.inner[self._main].arguments.keys()
        keys = (key for key in rule.arguments if key not in _OF_THE_WHOLE)
        return {key: key if key in shared else f"{slot}_{key}" for key in keys}

    def _renamed(self, states: Callable[[Rule], Sequence[TracedState]]) -> list[TracedState]:
        return [
            state._replace(key=self._keys[slot][state.key])
            for slot, rule in self.inner.items()
            for state in states(rule)
        ]

    def _of(self, slot: str, arguments: Arguments) -> dict[str, Any]:
        fixed = {k: s.default for k, s in self.inner[slot].arguments.items() if k in _OF_THE_WHOLE}
        return fixed | {key: arguments[flat] for key, flat in self.names[slot].items()}

    def states(self, ndim: int) -> Sequence[TracedState]:
        return [*self.outer.states(ndim), *self._renamed(lambda rule: rule.states(ndim))]

    def arguments_of_state(self, key: str, arguments: Arguments) -> Arguments:
        for slot, keys in self._keys.items():
            for own in (own for own, flat in keys.items() if flat == key):
                return self.inner[slot].arguments_of_state(own, self._of(slot, arguments))
        return arguments

    def as_given(self, arguments: Arguments) -> Arguments:
        rules = {
            slot: Transform(rule, self._of(slot, arguments), rule.on)
            for slot, rule in self.inner.items()
        }
        return rules | {key: arguments[key] for key in self._own}

    def conflict(self, arguments: Arguments) -> str | None:
        found = (rule.conflict(self._of(slot, arguments)) for slot, rule in self.inner.items())
        return next(filter(None, found), None)

    def accept(self, arguments: Arguments, parameter: Parameter) -> None:
        for slot, rule in self.inner.items():
            rule.accept(self._of(slot, arguments), parameter)

    def has_initial(self, arguments: Arguments) -> bool:
        return any(rule.has_initial(self._of(slot, arguments)) for slot, rule in self.inner.items())

    def initial(self, arguments: Arguments, parameter: Parameter, seed: int) -> Arguments:
        return {
            self._keys[slot][key]: value
            for slot, rule in self.inner.items()
            for key, value in rule.initial(self._of(slot, arguments), parameter, seed).items()
        }

    def step(self, frame: Frame, s: StateView, arguments: Arguments, apart: bool) -> Step:
        lr, taken = arguments["lr"] * arguments["lr_scale"], dict[str, Step]()

        def direction(slot: str, g: Value) -> Value:
            if slot in taken:
                raise RecipeError(f"{slot} is called twice, which would move its state twice")
            outer_g, frame.g = frame.g, returned(g, "a gradient")
            with s._renamed(self._keys[slot]) as own:
                taken[slot] = found = self.inner[slot].step(
                    frame, own, self._of(slot, arguments), apart=True
                )
            frame.g = outer_g
            if found.direction is not None:
                return +found.direction
            return found.step * ops.where(found.lr > 0, 1 / found.lr, 0)

        given = {slot: functools.partial(direction, slot) for slot in self.inner}
        given |= {key: arguments[key] for key in self._own}
        has_rate = "lr" in self.outer._own
        result = self.outer._direction(frame, s, given | ({"lr": lr} if has_rate else {}))
        main = taken.get(self._main, Step(result, None, frame.p, lr, frame.g))
        return main._replace(
            step=result if has_rate else lr * result, direction=None if has_rate else result
        )


@functools.cache
def _nested(outer: Rule, inner: tuple[tuple[str, Any], ...]) -> _Nested:
    return _Nested(outer, dict(inner))
