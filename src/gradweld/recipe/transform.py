"""Transforms, and the definitions that make them: `gw.adamw` is a definition, and calling it
gives a transform."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, Self

import torch

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.program import TracedState
from gradweld.compiler.trace.frame import Frame, StateView
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.recipe import tuples
from gradweld.recipe.arguments import REQUIRED, Argument, nearest
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.selectors import On, Selector, everything, select
from gradweld.recipe.state import Declared, declared, for_rank

Function = Callable[..., Any]
Arguments = Mapping[str, Any]


class Stage(IntEnum):
    GRADIENT = 0
    RULE = 1
    UPDATE = 2
    CONSTRAINT = 3
    AVERAGE = 4


class Precondition(NamedTuple):
    """What a rule requires of the weights before the run's first update. It is plain data.

    The function takes all tensors by name, the names of those that the rule updates, and the
    arguments. It raises to refuse them.
    """

    # As "module:name".
    function: str
    arguments: Arguments


class Preset(NamedTuple):
    """Marks the rules and updates that a preset has written. It is plain data."""

    name: str
    # Keywords of the optimizer, which apply unless the user gives others.
    options: Arguments
    precondition: Precondition | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Transform:
    """One entry of a recipe."""

    definition: Definition
    arguments: Arguments
    on: Selector
    preset: Preset | None = None

    def __repr__(self) -> str:
        public = self.definition.public
        given = (
            self.arguments
            if public is self.definition
            else self.definition.as_given(self.arguments)
        )
        shown = {k: v for k, v in given.items() if show(v) != show(public.arguments[k].default)}
        # By text, since an unpickled default selector is a copy.
        if repr(self.on) != repr(self.definition.on) and not self._selects_its_tuples():
            shown["on"] = self.on
        return show_call(public.__name__, shown)

    def _selects_its_tuples(self) -> bool:
        definition = self.definition
        return bool(definition.tuples) and repr(self.on) == repr(
            definition.selector(self.arguments, None)
        )


class Definition:
    """A traced function with its signature. A subclass says what its result is used for.

    The hooks other than `apply` serve the few built-in transforms that are more than a formula.
    """

    stage: ClassVar[Stage]
    # The arguments that the engine passes before the user's own.
    leading: ClassVar[tuple[str, ...]]
    # A parameter has at most one of this class, so its state's keys need no prefix.
    exclusive: ClassVar[bool] = False
    # It keeps the gradient for a later call.
    holds: ClassVar[bool] = False
    # It may leave the whole step out.
    skips: ClassVar[bool] = False
    # Its `initial` reads weights, which may be loaded later, so the first update asks again.
    reads_other_weights: ClassVar[bool] = False
    # Its outputs are the optimizer's `stats`.
    records: ClassVar[bool] = False
    # It reads which elements a sparse gradient lists, so a dense gradient is refused.
    needs_sparse: ClassVar[bool] = False
    # It may stand anywhere, and acts after all else of its stage.
    comes_last: ClassVar[bool] = False
    # Its arguments say which matrices its parameters hold, and it may stand anywhere.
    gives_view: ClassVar[bool] = False
    # The keys that it puts in a parameter's state itself, each for a tuple of unknown structure.
    opaque_state: ClassVar[tuple[str, ...]] = ()
    # Its class in `torch.optim` makes state in the constructor, and not at the first gradient.
    torch_allocates_at_once: ClassVar[bool] = False
    # The public function that makes its transforms, if that is not the definition itself.
    public_name: ClassVar[str | None] = None
    # Gives the names of the parameters that it takes together, from its keyword arguments.
    tuples: Callable[..., Any] | None = None
    # The members of each of those tuples have one shape.
    alike = False
    # By another rule's name, the keys of that rule's state which mean the same in this one.
    continues: dict[str, Sequence[str]] = {}  # noqa: RUF012
    __name__: str
    __qualname__: str

    def __init__(
        self,
        function: Function,
        state: Declared = (),
        on: Selector = everything,
        flatten: bool = True,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.state = self._checked_state(state)
        self.on = on
        # Its calls see a tensor of more than two dimensions as a matrix, and not with all its axes.
        self.flatten = flatten
        # Gives the weights to evaluate with, as `view(p, s, **arguments)`.
        self.view: Function | None = None
        parameters = self._parameters()
        self.arguments = {parameter.name: Argument.of(parameter) for parameter in parameters}
        self.__signature__ = inspect.Signature(
            [parameter.replace(annotation=REQUIRED) for parameter in parameters]
            + [inspect.Parameter("on", inspect.Parameter.KEYWORD_ONLY, default=None)]
        )

    def __call__(self, *args: Any, on: On | None = None, **kwargs: Any) -> Transform:
        name = self.__name__
        for key in kwargs.keys() - self.arguments.keys():
            hint = nearest(key, [*self.arguments, "on"])
            raise RecipeError(f"{name} has no argument {key!r}. The nearest are {hint}")
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise RecipeError(f"{name}: {error}. Write {name}{self.__signature__}") from None
        bound.apply_defaults()
        values = {k: spec.checked(bound.arguments[k], name) for k, spec in self.arguments.items()}
        with blamed(name):
            self.check(values)
            tuples.check(self.declared_tuples(values))
        return Transform(self, values, self.selector(values, None if on is None else select(on)))

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        # With `__get__`, `inspect.isroutine` holds, so `help()` prints the signature and the
        # function's docstring instead of this class. Nothing is bound, as with a staticmethod.
        return self

    def __repr__(self) -> str:
        return f"<transform {self.__name__}{self.__signature__}>"

    def __reduce__(self) -> str:
        # The decorator took the function's name, so pickle must look this object up instead.
        return self.__qualname__

    def evaluated_as(self, view: Function) -> Function:
        """Decorates the function that gives this transform's weights for `averaged()`."""
        self.view = view
        return view

    def check(self, arguments: Arguments) -> None:
        """Refuses what the arguments' annotations cannot."""

    def conflict(self, arguments: Arguments) -> str | None:
        """Why a recipe may not give a rule these values together, after its overrides."""
        return None

    def as_given(self, arguments: Arguments) -> Arguments:
        """A transform's arguments, as a user could pass them to make it again."""
        return arguments

    def selector(self, arguments: Arguments, on: Selector | None) -> Selector:
        """What the transform acts on, given the user's `on=`."""
        if self.tuples is not None:
            members = tuples.selector(self.declared_tuples(arguments))
            return members if on is None else members | on
        return self.on if on is None else on

    def accept(self, arguments: Arguments, parameter: Parameter) -> None:
        """Refuses a parameter that the transform cannot act on."""

    def average_name(self, arguments: Arguments) -> str | None:
        """The name under which `averaged()` gives the weights of its `view`."""
        return None

    def prefix(self, arguments: Arguments) -> str:
        """What goes before the keys of its state, if it is `exclusive`."""
        return "" if (name := self.average_name(arguments)) is None else f"{name}/"

    def states(self, ndim: int) -> Sequence[TracedState]:
        return [for_rank(state, ndim) for state in self.state]

    @property
    def public(self) -> Definition:
        """What the user called to make its transforms."""
        return self

    def arguments_of_state(self, key: str, arguments: Arguments) -> Arguments:
        """Those that the shape of this state may depend on."""
        return arguments

    def run_state(self, arguments: Arguments) -> dict[str, tuple[int | None, float]]:
        """A skip's state: each one's length, or None for one number, and its first value."""
        return {}

    def declared_tuples(self, arguments: Arguments) -> list[Sequence[str]]:
        if self.tuples is None:
            return []
        wanted = inspect.signature(self.tuples).parameters
        return list(self.tuples(**{key: arguments[key] for key in wanted}))

    def has_initial(self, arguments: Arguments) -> bool:
        return type(self).initial is not Definition.initial

    def initial(self, arguments: Arguments, parameter: Parameter, seed: int) -> Arguments:
        """The state that does not start at zero, by declared name: numbers or whole tensors."""
        return {}

    def opens(self, saved: Any) -> bool:
        """Whether a checkpoint's value for a key of `opaque_state` is whole."""
        return False

    def begin(self, weight: torch.Tensor, state: Mapping[str, Any]) -> None:
        """May change the weight once, when the optimizer takes it on."""

    def due(self, arguments: Arguments, updates: int) -> bool:
        """Whether a periodic transform's turn comes with the update after `updates`."""
        return False

    def prepare(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        """Traced before the update's first transform."""

    def suspend(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        """Traced when a prepared gradient goes into an accumulator, to be prepared again later."""

    def apply(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        raise NotImplementedError

    def finish(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        """Traced after the update's last transform."""

    def deliver(self, arguments: Arguments, name: str, outputs: dict[str, torch.Tensor]) -> None:
        """Receives the tensors that a trace passed to `frame.output`, once the step is written."""

    # For drop-ins and checkpoints, the next three say how the rule's class in torch behaves.

    def as_torch_reads(self, values: Arguments) -> Arguments:
        """A group's values, which torch does not check, as they take effect there."""
        return values

    def saver_in_torch(self, group: Arguments) -> str:
        """The rule that saved this group of torch's, which has this rule's arguments."""
        return self.__name__

    def switches_in_torch(self, saver: str) -> Arguments | None:
        """The values with which it goes on from a group of that rule, or None if it cannot."""
        return {} if saver == self.__name__ else None

    def _parameters(self) -> list[inspect.Parameter]:
        parameters = list(inspect.signature(self.function).parameters.values())
        leading, own = parameters[: len(self.leading)], parameters[len(self.leading) :]
        if (
            len(leading) < len(self.leading)
            or any(p.kind > p.POSITIONAL_OR_KEYWORD for p in leading)
            or any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in own)
            or any(p.name in ("on", "params", "lr_scale") for p in own)
        ):
            raise RecipeError(
                f"{self.__name__} must take ({', '.join(self.leading)}) and then named arguments "
                "other than on, params and lr_scale"
            )
        return own

    def _checked_state(self, state: Declared) -> tuple[TracedState, ...]:
        states = tuple(declared(state, self.stage is Stage.RULE))
        keys = [s.key for s in states]
        if (
            isinstance(state, str)
            or len(set(keys)) < len(keys)
            or not all(isinstance(k, str) and k.isidentifier() and k[0] != "_" for k in keys)
            or "step" in keys
        ):
            raise RecipeError(
                f"{self.__name__}: state must be a list of distinct names such as ['exp_avg'], "
                f"without 'step', which is always there; got {state!r}"
            )
        for key in keys:
            if key in ("due", "when"):
                raise RecipeError(
                    f"{self.__name__}: a state cannot be named {key!r}, since s.{key}(...) is a "
                    "method of every transform. Rename the state"
                )
        return states


@contextmanager
def blamed(culprit: str, *others: type[Exception]) -> Iterator[None]:
    """Puts `culprit` before the message of a RecipeError, and turns `others` into one."""
    caught: tuple[type[Exception], ...] = (RecipeError, *others)
    try:
        yield
    except caught as error:
        raise RecipeError(f"{culprit}: {error}") from error


def refuse_complex(parameter: Parameter) -> None:
    if parameter.tensor.is_complex():
        raise RecipeError("it cannot train a complex parameter. Use another rule, such as AdamW")


def returned(result: Any, what: str) -> Value:
    if not isinstance(result, Value | int | float):
        raise RecipeError(f"it must return {what}; got {type(result).__name__}")
    return +result if isinstance(result, Value) else Value(ir.const(result))


def show(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(show, value))})"
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, torch.nn.Module):
        return "<module>"
    if isinstance(value, Mapping):
        return f"<{len(value)} entries>"
    if isinstance(value, torch.Tensor):
        return show(float(value)) if value.numel() == 1 else "<tensor>"
    return value.__name__ if inspect.isroutine(value) else repr(value)


def show_call(name: str, arguments: Arguments) -> str:
    return f"{name}({', '.join(f'{key}={show(value)}' for key, value in arguments.items())})"
