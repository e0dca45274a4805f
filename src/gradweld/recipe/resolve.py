"""Resolving a recipe against a model: which transforms and values each parameter gets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, pairwise
from typing import Any, NamedTuple, TypeAlias

from gradweld.errors import RecipeError
from gradweld.recipe.arguments import nearest
from gradweld.recipe.directives import Freeze, Override
from gradweld.recipe.matching import Matcher
from gradweld.recipe.parameters import Parameter, Source
from gradweld.recipe.selectors import ByClass, ByClassName, ByName, everything
from gradweld.recipe.transform import Arguments, Definition, Stage, Transform, blamed

Entry = Transform | Freeze | Override
RecipeLike: TypeAlias = Entry | Sequence["RecipeLike"]


@dataclass(eq=False)
class Member:
    """A parameter that is trained, with the positions in the recipe of its transforms."""

    parameter: Parameter
    chain: tuple[int, ...]


@dataclass(eq=False)
class ResolvedGroup:
    """The members that share a rule and its values: one of torch's `param_groups`."""

    rule: int
    values: dict[str, Any]
    # Keys of a torch-style group that mean nothing to the rule. As in torch, they are kept.
    extras: dict[str, Any]
    members: list[Member] = field(default_factory=list)


@dataclass
class Coverage:
    """What the entries found. Pipeline stages merge theirs before the recipe is judged."""

    names: list[str] = field(default_factory=list)
    classes: set[str] = field(default_factory=set)
    # (position,) if it selected a parameter; (position, "acts") if it also acts on one;
    # (position, pattern) if that pattern matched; (position, "has", key) for its rules' keys.
    found: set[tuple[Any, ...]] = field(default_factory=set)

    def merge(self, other: Coverage) -> None:
        self.names += other.names
        self.classes |= other.classes
        self.found |= other.found


@dataclass
class Assignment:
    groups: list[ResolvedGroup]
    frozen: list[Parameter]
    # Frozen with `stop_gradient=True`.
    stopped: list[Parameter]
    # Without a rule, which is fine for as long as they need no gradient.
    idle: list[Parameter]
    coverage: Coverage


class _Place(NamedTuple):
    rule: int
    overrides: tuple[int, ...]
    chain: tuple[int, ...]


_Places = dict[tuple[int, ...], _Place]


class Recipe:
    """A flat list of entries in a valid order."""

    def __init__(self, recipe: RecipeLike) -> None:
        self.entries = _with_late_monitor_first(list(_flatten(recipe)))
        self.transforms = {i: e for i, e in enumerate(self.entries) if isinstance(e, Transform)}
        self.rules = {i: t for i, t in self.transforms.items() if t.definition.stage is Stage.RULE}
        holders = [i for i, t in self.transforms.items() if t.definition.holds]
        # The position of `accumulate`, and its number of calls of `step()` for each update.
        self.holder = holders[0] if holders else None
        self.calls_per_update: int = self.transforms[holders[0]].arguments["k"] if holders else 1
        self.needs_sparse = {i for i, t in self.transforms.items() if t.definition.needs_sparse}
        self.periodic = self._overriding("due")
        pairs = self.transforms.items()
        self.averages = {i: t for i, t in pairs if t.definition.stage is Stage.AVERAGE}
        into = (transform.arguments["into"] for transform in self.averages.values())
        self.teachers = [module for module in into if module is not None]
        # What `averaged()` can show, in the recipe's order.
        shown = (t.definition.average_name(t.arguments) for _, t in pairs if t.definition.view)
        self.average_names = list(dict.fromkeys(shown))
        self.with_initial = {i: t for i, t in pairs if t.definition.has_initial(t.arguments)}
        self.with_begin = self._overriding("begin")
        # A rule changes such state itself, before the step writes.
        self.has_opaque_state = any(t.definition.opaque_state for t in self.rules.values())
        self.with_tuples = {i: t for i, t in self.rules.items() if t.definition.tuples}
        self.skips = {i: t for i, t in pairs if t.definition.skips}
        self.presets = {i: t.preset for i, t in self.rules.items() if t.preset is not None}
        self._choosy = self._overriding("accept")
        self._freezes = {i: e for i, e in enumerate(self.entries) if isinstance(e, Freeze)}
        self._overrides = {i: e for i, e in enumerate(self.entries) if isinstance(e, Override)}
        self._matcher = Matcher([entry.on for entry in self.entries])
        if len(holders) > 1:
            raise RecipeError("a recipe takes one accumulate. For nested ones, multiply their k")
        if sum(transform.definition.records for transform in self.transforms.values()) > 1:
            raise RecipeError("a recipe takes one monitor. Its to= may be a list")
        if not self.rules:
            raise RecipeError("the recipe has no rule. Add one, such as gw.adamw(lr=1e-3)")
        self._check_order()
        for position in (i for i in self.skips if holders and i > holders[0]):
            raise RecipeError(
                f"{self.skips[position]!r} must come before accumulate, whose buffer would keep "
                "the gradients that it skips"
            )

    def due(self, updates: int) -> frozenset[int]:
        """The positions of the periodic transforms that act in the update after `updates`."""
        periodic = self.periodic.items()
        return frozenset(i for i, t in periodic if t.definition.due(t.arguments, updates))

    def assign(self, sources: Sequence[Source]) -> Assignment:
        result = Assignment([], [], [], [], Coverage())
        groups: dict[tuple[Any, ...], ResolvedGroup] = {}
        known: _Places = {}
        for number, source in enumerate(sources):
            if not source.parameters and len(sources) > 1 and len(self.rules) == 1:
                # torch keeps an empty group, and schedulers and checkpoints count on its place.
                (rule,) = self.rules
                groups[rule, number, ()] = self._group(rule, source, ())
            for parameter in source.parameters:
                placed = self._place(parameter, result, known)
                if placed is not None:
                    rule, overrides, chain = placed
                    if (key := (rule, number, overrides)) not in groups:
                        groups[key] = self._group(rule, source, overrides)
                    groups[key].members.append(Member(parameter, chain))
        result.groups = [groups[key] for key in sorted(groups)]
        return result

    def judge(self, coverage: Coverage) -> None:
        """Refuses an entry, or a part of one, that would silently do nothing."""
        for position, entry in enumerate(self.entries):
            problem = _problem(position, entry, coverage)
            if problem:
                raise RecipeError(f"{entry!r}: {problem}")

    def _overriding(self, hook: str) -> dict[int, Transform]:
        """The transforms that have a hook of their own, so that others need not be asked."""
        default, pairs = getattr(Definition, hook), self.transforms.items()
        return {i: t for i, t in pairs if getattr(type(t.definition), hook) is not default}

    def _check_order(self) -> None:
        entries = self.transforms.values()
        given = [t for t in entries if not (t.definition.gives_view or t.definition.comes_last)]
        right = sorted(given, key=lambda transform: transform.definition.stage)
        for early, late in pairwise(given):
            if late.definition.stage < early.definition.stage:
                raise RecipeError(
                    f"{late.definition.__name__} must come before {early.definition.__name__}: "
                    "the stages are gradient, rule, update, constraint, average. The right order "
                    f"is [{', '.join(transform.definition.__name__ for transform in right)}]"
                )

    def _place(self, parameter: Parameter, result: Assignment, known: _Places) -> _Place | None:
        """The parameter's rule, overrides and chain, or None if it is not trained.

        `known` remembers them by the entries that select a parameter, which are all they depend on.
        """
        found = result.coverage.found
        result.coverage.names += parameter.names
        result.coverage.classes.update(owner.__name__ for owner in parameter.owners)
        chosen = self._matcher.matching(parameter, found)
        if self._freezes and (freezes := [i for i in chosen if i in self._freezes]):
            found.update((position,) for position in chosen)
            # A later freeze may empty a rule, with its views and overrides, so that any part of a
            # preset can be frozen.
            earlier = [i for i in chosen if i < freezes[-1]]
            rule = [i for i in earlier if i in self.rules][:1]
            shaping = [i for i in earlier if rule and _shapes_a_rule(self.entries[i])]
            found.update((position, "acts") for position in freezes + rule + shaping)
            keys = [key for i in rule for key in self.rules[i].arguments]
            found.update((position, "has", key) for position in shaping for key in keys)
            result.frozen.append(parameter)
            if any(self._freezes[position].stop_gradient for position in freezes):
                result.stopped.append(parameter)
            return None
        has_rule = not self.rules.keys().isdisjoint(chosen)
        if parameter.is_constant or not (has_rule or parameter.tensor.requires_grad):
            found.update((position,) for position in chosen)
            result.idle.append(parameter)
            return None
        if not has_rule:
            raise uncovered(parameter)
        if chosen not in known:
            known[chosen] = self._first_place(parameter, chosen, found)
        for transform in (self._choosy[i] for i in known[chosen].chain if i in self._choosy):
            with blamed(f"{transform.definition.__name__}, on {parameter.name}"):
                transform.definition.accept(transform.arguments, parameter)
        return known[chosen]

    def _first_place(
        self, parameter: Parameter, chosen: tuple[int, ...], found: set[tuple[Any, ...]]
    ) -> _Place:
        rule = next(position for position in chosen if position in self.rules)
        arguments, overrides, chain = self.rules[rule].arguments, [], []
        for position in chosen:
            found.add((position,))
            if position != rule and position in self.rules:
                continue
            found.add((position, "acts"))
            if not isinstance(entry := self.entries[position], Override):
                chain.append(position)
                continue
            found.update((position, "has", key) for key in arguments)
            if entry.values.keys() & arguments.keys():
                overrides.append(position)
        if rule not in self.presets or any("lr" in self._overrides[i].values for i in overrides):
            # A preset's updates belong to its own rates, and would falsify a user's.
            chain = [i for i in chain if i == rule or self.transforms[i].preset is None]
        self._check_chain(parameter, chain)
        return _Place(rule, tuple(overrides), tuple(chain))

    def _check_chain(self, parameter: Parameter, chain: list[int]) -> None:
        taken: dict[object, Transform] = {}
        for transform in (self.transforms[position] for position in chain):
            definition = transform.definition
            name = definition.average_name(transform.arguments)
            claims = [type(definition)] * definition.exclusive + ["view"] * bool(definition.view)
            for first in (taken.setdefault((claim, name), transform) for claim in claims):
                if first is not transform:
                    raise RecipeError(
                        f"{first!r} and {transform!r} both select {parameter.name}, which can "
                        "have only one of them. Give them separate parameters with on="
                        + ", or different names with name="
                        * (definition.stage is Stage.AVERAGE)
                    )
        averages = [self.averages[position] for position in chain if position in self.averages]
        teachers = [t.arguments["into"] for t in averages if t.arguments["into"] is not None]
        if len(set(teachers)) < len(teachers):
            raise RecipeError(f"two averages of {parameter.name} have the same teacher in into=")

    def _group(self, rule: int, source: Source, overrides: tuple[int, ...]) -> ResolvedGroup:
        transform = self.rules[rule]
        definition, known = transform.definition, transform.definition.arguments

        def checked(layer: Arguments, owner: str) -> dict[str, Any]:
            return {k: known[k].checked(v, owner) for k, v in layer.items() if k in known}

        values = {**transform.arguments, **checked(source.options, "a parameter group")}
        overridden: dict[str, Any] = {}
        for entry in (self.entries[position] for position in overrides):
            assert isinstance(entry, Override)
            overridden |= checked(entry.values, repr(entry))
        values |= overridden
        # As in torch, a group may hold values that the constructor would not take.
        problem = definition.conflict(values)
        if problem and definition.conflict({**transform.arguments, **overridden}):
            raise RecipeError(f"{definition.__name__}: {problem}")
        return ResolvedGroup(
            rule, values, {k: v for k, v in source.options.items() if k not in known}
        )


def uncovered(parameter: Parameter) -> RecipeError:
    return RecipeError(
        f"{parameter.name} has no rule. Add a rule without on= for all that remain, "
        f"or gw.freeze({parameter.name!r})"
    )


def _shapes_a_rule(entry: Entry) -> bool:
    return (
        entry.definition.gives_view if isinstance(entry, Transform) else isinstance(entry, Override)
    )


def _flatten(recipe: RecipeLike) -> Iterator[Entry]:
    if isinstance(recipe, Entry):
        yield recipe
    elif isinstance(recipe, list | tuple):
        for item in recipe:
            yield from _flatten(item)
    elif isinstance(recipe, Definition):
        raise RecipeError(f"{recipe.__name__} is not called. Write {recipe.__name__}(...)")
    else:
        raise RecipeError(
            "a recipe is a list of transforms, such as [gw.clip_norm(1.0), gw.adamw()]; "
            f"it holds {recipe!r}"
        )


def _with_late_monitor_first(entries: list[Entry]) -> list[Entry]:
    """After a rule there is no gradient to see, so a monitor there sees it as it arrives."""
    transforms = [entry for entry in entries if isinstance(entry, Transform)]
    late = dropwhile(lambda transform: transform.definition.stage is not Stage.RULE, transforms)
    first = [transform for transform in late if transform.definition.records]
    return sorted(entries, key=lambda entry: entry not in first)


def _problem(position: int, entry: Entry, coverage: Coverage) -> str | None:
    found, leaves = coverage.found, list(entry.on.leaves())
    for leaf in leaves:
        if isinstance(leaf, ByName) and (position, leaf.pattern) not in found:
            if isinstance(leaf, ByClassName):
                if not coverage.classes:
                    return "selecting by class needs the modules. Pass the model itself"
                hint = nearest(leaf.text, sorted(coverage.classes))
                return f"no {leaf!r} owns a parameter. The nearest classes that do are {hint}"
            if not coverage.names:
                return "the parameters have no names. Pass the model, or model.named_parameters()"
            hint = nearest(leaf.text, dict.fromkeys(coverage.names))
            return f"{leaf!r} matches no parameter. The nearest names are {hint}"
    if (position,) not in found:
        if entry.on == everything:
            return "there are no parameters"
        if not any(isinstance(leaf, ByClass) for leaf in leaves):
            hint = nearest(repr(entry.on), dict.fromkeys(coverage.names))
            return f"{entry.on!r} selects no parameter" + (hint and f". There are {hint}, ...")
        if not coverage.classes:
            return "selecting by class needs the modules. Pass the model itself"
        classes = ", ".join(sorted(coverage.classes))
        return f"{entry.on!r} selects no parameter. The classes that own some are {classes}"
    # The user has not written a preset's entries, and may well take all the parameters of one.
    if (position, "acts") not in found and not getattr(entry, "preset", None):
        return (
            "it is left with no parameter: each one that it selects is frozen or has another rule"
        )
    if isinstance(entry, Override):
        for key in (key for key in entry.values if (position, "has", key) not in found):
            known = sorted(fact[2] for fact in found if fact[:2] == (position, "has"))
            return f"no selected rule has {key!r}. The nearest are {nearest(key, known)}"
    return None
