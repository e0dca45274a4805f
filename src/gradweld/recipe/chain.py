"""Tracing the chain of transforms of one parameter into a program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from gradweld import ops
from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.call import View
from gradweld.compiler.ir.program import (
    ACCUMULATING,
    CALL_WEIGHT,
    DIRECT,
    HAS_GRADIENT,
    HELD_WEIGHT,
    TRUE,
    Program,
    TracedState,
)
from gradweld.compiler.trace.frame import BEGUN, STEP, Frame, StateView, Trait, Variant
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import Mark
from gradweld.recipe.parameters import is_convolution, is_stack
from gradweld.recipe.resolve import Recipe
from gradweld.recipe.state import bound
from gradweld.recipe.transform import Arguments, Definition, Stage, blamed, returned

Form = tuple[tuple[str, Any], ...]

_MOST_BRANCHES = 16


class Signature(NamedTuple):
    """All that tracing may know of a parameter. Equal signatures share one program."""

    links: tuple[tuple[int, Form], ...]
    ndim: int
    traits: frozenset[Trait]
    # Its place in its tuple, if its rule takes several parameters.
    role: int | None = None


class Link(NamedTuple):
    position: int
    definition: Definition
    states: dict[str, TracedState]
    arguments: Arguments
    # The matrices that its calls work on.
    view: View


def form_of(definition: Definition, values: Arguments) -> Form:
    return tuple((name, spec.form(values[name])) for name, spec in definition.arguments.items())


def traits_of(owners: Iterable[type]) -> frozenset[Trait]:
    return frozenset([Trait.CONVOLUTION] * any(map(is_convolution, owners)))


def links_of(recipe: Recipe, signature: Signature) -> list[Link]:
    links, repeats = [], Counter[str]()
    views = [form for i, form in signature.links if recipe.transforms[i].definition.gives_view]
    given = dict(views[-1]) if views and signature.ndim > 1 else {}
    for position, form in signature.links:
        definition = recipe.transforms[position].definition
        name = definition.__name__
        repeats[name] += not definition.exclusive
        # Keys carry the transform's name and not its position, so they outlive an edited recipe.
        prefix = f"{name}{f'#{repeats[name]}' * (repeats[name] > 1)}/"
        arguments = {key: _traced(position, key, part) for key, part in form}
        prefix = definition.prefix(arguments) if definition.exclusive else prefix
        view = _view(signature, definition, arguments, given)
        with blamed(name):
            states = {
                s.key: bound(s, view, definition.arguments_of_state(s.key, arguments))._replace(
                    key=prefix + s.key
                )
                for s in definition.states(signature.ndim)
            }
        links.append(Link(position, definition, states, arguments, view))
    for link in [link for link in links if link.definition.comes_last]:
        links.remove(link)
        later = (
            i for i, other in enumerate(links) if other.definition.stage > link.definition.stage
        )
        links.insert(next(later, len(links)), link)
    keys = Counter(state.key for link in links for state in link.states.values())
    for key in (key for key, count in keys.items() if count > 1):
        raise RecipeError(f"two transforms both keep a state named {key!r}. Rename the rule's")
    return links


def trace(recipe: Recipe, signature: Signature, variant: Variant, name: str) -> list[Program]:
    """The programs for one kind of call: one for each way through `s.when` and `s.due`.

    The first is the one in which no condition holds. `name` is a parameter to cite in errors.
    """
    links = links_of(recipe, signature)
    frames = _branches(links, signature, variant, name, per_matrix=set())
    # Only now is it known which transforms work on matrices, and so must reduce over each.
    on_matrices = {position for frame in frames for position in frame.on_matrices}
    regrouped = {link.position for link in links if link.view.regroups(signature.ndim)}
    if on_matrices & regrouped:
        frames = _branches(links, signature, variant, name, on_matrices & regrouped)
    if any(frame.totals != frames[0].totals for frame in frames):
        raise RecipeError(
            f'on {name}, a reduction with over="global" is inside a branch of s.when or s.due, '
            "which parameters may take at different times. Move it before the branch"
        )
    accumulates = any(link.definition.holds for link in links)
    programs = [replace(frame.program(), accumulates=accumulates) for frame in frames]
    for program in programs:
        keys = [node.attr.key for node in ir.walk(program.roots) if node.op == "total"]
        if len(set(keys)) < len(keys):
            raise RecipeError(
                f"on {name}, cautious_decay needs the rule's direction without decay, but a "
                'reduction with over="global" depends on the decay'
            )
    return programs


def _branches(
    links: list[Link], signature: Signature, variant: Variant, name: str, per_matrix: set[int]
) -> list[Frame]:
    frames: list[Frame] = []
    choices: list[list[bool]] = [[]]
    for made in choices:
        frames.append(frame := Frame(signature.ndim, variant, signature.traits, made))
        frame.role = signature.role
        frame.has_updates = any(link.definition.stage is Stage.UPDATE for link in links)
        _run(frame, links, name, per_matrix)
        answers = list(frame.branches.values())
        choices += [[*answers[:i], True] for i in range(len(made), len(answers))]
        if len(choices) > _MOST_BRANCHES:
            raise RecipeError(
                f"on {name}, s.when and s.due give more than {_MOST_BRANCHES} different updates. "
                "Write gw.ops.where for some of the conditions"
            )
    return frames


def _run(frame: Frame, links: list[Link], name: str, per_matrix: set[int]) -> None:
    variant = frame.variant

    def run(hook: str, part: list[Link]) -> None:
        for link in part:
            with _tracing(frame, link, name, link.position in per_matrix) as s:
                if hook == "apply":
                    for states, begun in _from_weights(link):
                        frame.start_from_weights(states, begun)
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


def trace_idle(
    recipe: Recipe, signature: Signature, variant: Variant, name: str, updating: list[Program]
) -> Program | None:
    """A program that only moves the averages, in an update in which none of `updating` runs."""
    links = [link for link in links_of(recipe, signature) if link.position in recipe.averages]
    if not links:
        return None
    frame = Frame(signature.ndim, variant, signature.traits)
    frame.active = Value(HAS_GRADIENT) >= 0
    weight = Value(CALL_WEIGHT)
    frame.gate = (Value(DIRECT) > 0) & (weight > 0)
    if recipe.holder is not None and not variant.hold:
        frame.gate = frame.gate | ((Value(ACCUMULATING) > 0) & (weight + Value(HELD_WEIGHT) > 0))
    if variant.applied:
        frame.gate = Value(TRUE)
    for program in updating:
        frame.gate = frame.gate & ~(Value(program.active) & Value(program.gate))
    for link in links:
        with _tracing(frame, link, name) as s:
            link.definition.apply(frame, s, link.arguments)
    return replace(frame.program(), idle=True)


def trace_view(
    recipe: Recipe, signature: Signature, name: str, average: str | None
) -> Program | None:
    """A program whose one output is the weight to evaluate with, if it has that average."""
    frame = Frame(signature.ndim, Variant(), signature.traits)
    for link in reversed(links_of(recipe, signature)):
        is_chosen = link.definition.average_name(link.arguments) == average
        if link.definition.view is not None and is_chosen:
            with _tracing(frame, link, name) as s:
                for states, begun in _from_weights(link):
                    for state in states:
                        has_begun = frame.read(begun) > 0
                        frame.write(state, ops.where(has_begun, frame.read(state), frame.p))
                weight = returned(link.definition.view(frame.p, s, **link.arguments), "a weight")
            outputs = (("view", weight.node),)
            # Looking at the weights must change no state, whatever the function does in place.
            program = replace(frame.program(), stores=(), small_stores=(), shaped_stores=())
            program = replace(program, shared_stores=())
            return replace(program, outputs=outputs, active=TRUE, gate=TRUE)
    return None


def _from_weights(link: Link) -> Iterator[tuple[list[TracedState], TracedState]]:
    """The runs of states that start as the weights, each with the counter that follows it."""
    waiting: list[TracedState] = []
    for state in link.states.values():
        waiting += [state] * state.from_weights
        if waiting and state.key.endswith(BEGUN):
            yield waiting, state
            waiting = []


@contextmanager
def _tracing(frame: Frame, link: Link, name: str, per_matrix: bool = False) -> Iterator[StateView]:
    culprit = f"{link.definition.__name__}, on {name}"
    s = StateView(frame, link.states)
    tracing = frame.tracing(link.position, link.view, per_matrix)
    with blamed(culprit, AttributeError, TypeError), tracing, s:
        yield s


def _view(
    signature: Signature, definition: Definition, arguments: Arguments, given: dict[str, Any]
) -> View:
    """`given` has the arguments of the `gw.view` that selects the parameter, if one does."""
    by_shape = is_stack(signature.ndim, Trait.CONVOLUTION in signature.traits)
    choices = given.get("stacked"), arguments.get("stacked"), by_shape
    stacked = next(choice for choice in choices if isinstance(choice, bool))
    return View(**{**given, "stacked": stacked, "flatten": definition.flatten})


def _traced(position: int, key: str, form: Any, index: int = 0) -> Any:
    if isinstance(form, tuple):
        return tuple(_traced(position, key, part, i) for i, part in enumerate(form))
    return Value(ir.given("argument", position, key, index)) if form is Mark.TRACED else form
