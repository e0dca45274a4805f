"""`gw.State`, and turning what a transform declares into the IR's state."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch

from gradweld.compiler.ir import program
from gradweld.compiler.ir.call import Shaped, View
from gradweld.compiler.ir.node import ELEMENT, SCALAR
from gradweld.compiler.ir.program import OWN_SHAPE
from gradweld.compiler.trace.frame import BEGUN
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError


@dataclass(frozen=True)
class State:
    """One entry of a transform's `state={...}`. The default is a tensor like the parameter."""

    shape: Callable[..., Any] | tuple[int, ...] | None = None
    """`()` for one number. Or a function of a matrix's sizes, such as `lambda m, n: (m, m)`, which
    may give a list of shapes, and whose keyword-only arguments are those of the transform."""
    _: KW_ONLY
    start: float | Literal["weights"] | Callable[..., torch.Tensor] = 0.0
    """Its first value. With a shape of its own, also a function of that, such as `torch.eye`.
    "weights" is the weight just before the transform's first update, and is never narrowed."""
    shared: bool = False
    """One number for all the transform's parameters. It needs `shape=()`."""
    narrow: bool = True
    """Whether a rule's tensor of the parameter's shape may have the optimizer's `state_dtype`."""
    reduced: int | None = None
    """The parameter's shape with this dimension of size 1, as of a reduction `over="axis"`."""
    is_rate: bool = False
    """Shared state by which the rule multiplies `lr`. Reports and the monitor show it."""

    def __post_init__(self) -> None:
        if not (self.shape is None or callable(self.shape) or isinstance(self.shape, tuple)):
            raise RecipeError(f"a state's shape is a tuple or a function; got {self.shape!r}")
        is_weights = self.start == "weights" and self.shape is None and self.reduced is None
        is_function = callable(self.start) and self.shape
        if not (isinstance(self.start, numbers.Real) or is_weights or is_function):
            raise RecipeError(
                'a state starts at a number, at "weights" if it has their shape, or at a '
                f"function's result if it has a shape of its own; got {self.start!r}"
            )
        if self.reduced is not None and (type(self.reduced) is not int or self.shape is not None):
            raise RecipeError(
                "reduced= is the number of a dimension, and stands in place of a shape"
            )
        if self.shared and self.shape != ():
            raise RecipeError("shared state is one number. Write gw.State((), shared=True)")
        if self.is_rate and not self.shared:
            raise RecipeError("a rate is shared. Write gw.State((), shared=True, is_rate=True)")


Declared = Sequence[str | program.TracedState] | Mapping[str, State | None]


def declared(state: Declared, is_rule: bool) -> list[program.TracedState]:
    if not isinstance(state, Mapping):
        storage: Any = "moment" if is_rule else "full"
        return [
            s if isinstance(s, program.TracedState) else program.TracedState(s, storage=storage)
            for s in state
        ]
    states = [_lowered(key, each or State(), is_rule) for key, each in state.items()]
    firsts = [each.key for each in states if each.from_weights][:1]
    return states + [program.TracedState(key + BEGUN, SCALAR) for key in firsts]


def for_rank(state: program.TracedState, ndim: int) -> program.TracedState:
    """For a parameter of `ndim` dimensions. One that it lacks has the size 1 already."""
    if state.reduced is None or not -ndim <= state.reduced < ndim:
        return state
    return state._replace(extent=tuple(d for d in range(ndim) if d != state.reduced % ndim))


def bound(
    state: program.TracedState, view: View, arguments: Mapping[str, Any]
) -> program.TracedState:
    """Gives a state's shape function the view, and the transform's arguments that it names."""
    if state.shaped is None:
        return state
    function, options = state.shaped.function, {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            if name not in arguments or isinstance(arguments[name], Value):
                raise RecipeError(
                    f"the shape of {state.key} needs {name}, which must be an argument of the "
                    "transform that is annotated as int, or a flag"
                )
            options[name] = arguments[name]
    return state._replace(shaped=Shaped(function, tuple(options.items()), view))


def _lowered(key: str, state: State, is_rule: bool) -> program.TracedState:
    if not isinstance(state, State):
        raise RecipeError(f"the state {key!r} must be a gw.State; got {state!r}")
    if state.start == "weights":
        return program.TracedState(key, from_weights=True)
    if not state.shape:
        moment = is_rule and state.narrow and state.shape is None and state.reduced is None
        extent = ELEMENT if state.shape is None else SCALAR
        storage: Any = "moment" if moment else "full"
        return program.TracedState(
            key, extent, storage, state.start, state.shared, None, state.reduced, state.is_rate
        )
    shape = state.shape
    function = shape if callable(shape) else lambda *_: shape
    return program.TracedState(
        key, OWN_SHAPE, start=state.start, shaped=Shaped(function, (), View())
    )
