"""Tracing the chain of transforms of one parameter into a program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from torch.nn.modules.conv import _ConvNd

from gradweld.errors import RecipeError
from gradweld.ir import node as ir
from gradweld.ir.program import TRUE, Program, State
from gradweld.recipe.arguments import Mark
from gradweld.recipe.resolve import Recipe
from gradweld.recipe.transform import Arguments, Definition, blamed, returned
from gradweld.trace.frame import STEP, Frame, StateView, Trait, Variant
from gradweld.trace.value import Value

Form = tuple[tuple[str, Any], ...]


class Signature(NamedTuple):
    """All that tracing may know of a parameter. Equal signatures share one program."""

    links: tuple[tuple[int, Form], ...]
    ndim: int
    traits: frozenset[Trait]


class Link(NamedTuple):
    position: int
    definition: Definition
    states: dict[str, State]
    arguments: Arguments


def form_of(definition: Definition, values: Arguments) -> Form:
    return tuple((name, spec.form(values[name])) for name, spec in definition.arguments.items())


def traits_of(owners: Iterable[type], partnered: bool) -> frozenset[Trait]:
    convolution = any(issubclass(owner, _ConvNd) for owner in owners)
    found = {Trait.PARTNERED: partnered, Trait.CONVOLUTION: convolution}
    return frozenset(trait for trait, holds in found.items() if holds)


def links_of(recipe: Recipe, signature: Signature) -> list[Link]:
    links, repeats = [], Counter[str]()
    for position, form in signature.links:
        definition = recipe.transforms[position].definition
        name = definition.__name__
        repeats[name] += not definition.exclusive
        # Keys carry the transform's name and not its position, so they outlive an edited recipe.
        prefix = (
            "" if definition.exclusive else f"{name}{f'#{repeats[name]}' * (repeats[name] > 1)}/"
        )
        states = {s.key: s._replace(key=prefix + s.key) for s in definition.states(signature.ndim)}
        arguments = {key: _traced(position, key, part) for key, part in form}
        links.append(Link(position, definition, states, arguments))
    keys = Counter(state.key for link in links for state in link.states.values())
    for key in (key for key, count in keys.items() if count > 1):
        raise RecipeError(f"two transforms both keep a state named {key!r}. Rename the rule's")
    return links


def trace(recipe: Recipe, signature: Signature, variant: Variant, name: str) -> Program:
    """The program for one kind of call. `name` is a parameter to cite in errors."""
    frame = Frame(signature.ndim, variant, signature.traits)
    links = links_of(recipe, signature)

    def run(hook: str, part: list[Link]) -> None:
        for link in part:
            with _tracing(frame, link, name) as s:
                getattr(link.definition, hook)(frame, s, link.arguments)

    cut = next((i + 1 for i, link in enumerate(links) if link.definition.holds), 0)
    if cut and variant.fresh:
        # Transforms before the accumulator see the gradient as the later ones will.
        run("prepare", links[cut:])
        run("apply", links[: cut - 1])
        run("suspend", links[cut:])
    run("apply", links[cut - 1 : cut] if cut else [])
    if not (cut and variant.hold):
        run("prepare", links[cut:])
        run("apply", links[cut:])
        run("finish", links)
        frame.write(STEP, frame.step)
    return replace(frame.program(), accumulates=cut > 0)


def trace_view(recipe: Recipe, signature: Signature, name: str) -> Program | None:
    """A program whose one output is the weight to evaluate with, if any transform has one."""
    frame = Frame(signature.ndim, Variant(), signature.traits)
    for link in reversed(links_of(recipe, signature)):
        if link.definition.view is not None:
            with _tracing(frame, link, name) as s:
                weight = returned(link.definition.view(frame.p, s, **link.arguments), "a weight")
            outputs = (("view", weight.node),)
            # Looking at the weights must change no state, whatever the function does in place.
            program = replace(frame.program(), stores=(), small_stores=())
            return replace(program, outputs=outputs, active=TRUE, gate=TRUE)
    return None


@contextmanager
def _tracing(frame: Frame, link: Link, name: str) -> Iterator[StateView]:
    culprit = f"{link.definition.__name__}, on {name}"
    s = StateView(frame, link.states)
    with blamed(culprit, AttributeError, TypeError), frame.tracing(link.position), s:
        yield s


def _traced(position: int, key: str, form: Any, index: int = 0) -> Any:
    if isinstance(form, tuple):
        return tuple(_traced(position, key, part, i) for i, part in enumerate(form))
    return Value(ir.given("argument", position, key, index)) if form is Mark.TRACED else form
