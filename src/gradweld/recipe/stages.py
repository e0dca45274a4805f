"""The decorators that turn a formula into a transform of each stage."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import torch

from gradweld.compiler.ir import node as ir
from gradweld.compiler.trace.frame import Frame, StateView
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.recipe import parameters
from gradweld.recipe.arguments import REQUIRED
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.rules import Rule, SparseRule
from gradweld.recipe.selectors import On, everything, select
from gradweld.recipe.skips import Skip
from gradweld.recipe.state import Declared
from gradweld.recipe.transform import Arguments, Definition, Function, Stage, returned

Decorator = Callable[[Function], Definition]


class Gradient(Definition):
    stage = Stage.GRADIENT
    leading = ("g", "p", "s")

    def apply(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        frame.g = returned(self.function(*frame.operands(), s, **arguments), "the new gradient")


class Update(Definition):
    stage = Stage.UPDATE
    leading = ("u", "g", "p", "s")
    # A function that names one of these gets it from the rule, and not from the user.
    _FROM_RULE = "lr", "decayed"

    def apply(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        taken = frame.taken
        assert taken is not None
        wanted = inspect.signature(self.function).parameters
        given = {key: +getattr(taken, key) for key in self._FROM_RULE if key in wanted}
        u, g, p = Value(ir.spread((-taken.step).node)), +taken.g, frame.unchangeable(frame.before)
        u = returned(self.function(u, g, p, s, **given, **arguments), "the new step")
        frame.taken, frame.p = taken._replace(step=-u), taken.decayed + u

    def _parameters(self) -> list[inspect.Parameter]:
        return [p for p in super()._parameters() if p.name not in self._FROM_RULE]


class Constraint(Definition):
    stage = Stage.CONSTRAINT
    leading = ("p", "s")

    def apply(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        frame.p = returned(self.function(frame.p, s, **arguments), "the new weight")


class Average(Definition):
    stage = Stage.AVERAGE
    exclusive = True
    leading = ("before", "p", "s")
    # The state that holds the average, and the count of its moves.
    kept, moves = "ema", "ema_step"

    def rate(self, arguments: Arguments, updates: Any) -> Any:
        """The new value's share in the update after `updates`, from numbers or tensors."""
        raise NotImplementedError

    def debiases(self, arguments: Arguments) -> bool:
        """Whether the shares of the updates so far are scaled to a sum of 1."""
        return False

    def check(self, arguments: Arguments) -> None:
        name, into = arguments["name"], arguments["into"]
        if not (name is None or (isinstance(name, str) and name)):
            raise RecipeError(f'name must be a text, such as "slow"; got {name!r}')
        if not (into is None or isinstance(into, torch.nn.Module)):
            raise RecipeError(f"into must be a module, such as copy.deepcopy(model); got {into!r}")

    def average_name(self, arguments: Arguments) -> str | None:
        return arguments["name"]  # type: ignore[no-any-return]

    def has_initial(self, arguments: Arguments) -> bool:
        return arguments["into"] is not None

    def initial(self, arguments: Arguments, parameter: Parameter, seed: int) -> Arguments:
        """The teacher's own memory, so that none is allocated for the average."""
        target = parameters.find(arguments["into"], parameter.name)
        return {} if target is None else {self.kept: target.detach()}

    def apply(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        self.function(frame.before, frame.p, s, **arguments)


def _decorate(
    kind: type[Definition],
    function: Function | None,
    state: Declared,
    on: On | None,
    flatten: bool = True,
    traits: Arguments | None = None,
    **defaults: Any,
) -> Any:
    def decorator(function: Function) -> Definition:
        made = kind(function, state, everything if on is None else select(on), flatten, **defaults)
        vars(made).update(traits or {})
        return made

    return decorator if function is None else decorator(function)


@overload
def rule(function: Function, /) -> Definition: ...
@overload
def rule(
    *,
    state: Declared = (),
    on: On | None = None,
    lr: float | None = None,
    weight_decay: float | None = 0,
    flatten: bool = True,
    decoupled: bool = False,
    sparse: bool = False,
    tuples: Callable[..., Any] | None = None,
    alike: bool = False,
    continues: Mapping[str, Sequence[str]] | None = None,
) -> Decorator: ...
def rule(
    function: Function | None = None,
    /,
    *,
    state: Declared = (),
    on: On | None = None,
    lr: float | None = None,
    weight_decay: float | None = 0,
    flatten: bool = True,
    decoupled: bool = False,
    sparse: bool = False,
    tuples: Callable[..., Any] | None = None,
    alike: bool = False,
    continues: Mapping[str, Sequence[str]] | None = None,
) -> Any:
    """Makes an update rule of a function `(g, p, s, ...)` that returns a direction d.

    The engine then does p <- p - lr * (d + weight_decay * p). A function that names `lr` among
    its arguments receives it, and returns the whole step. One that names `weight_decay` gets no
    decay from the engine.

    `state` is what the function reads and assigns on `s`: a list of names for tensors that start
    at zero, or a dict of names to `gw.State`. `on`, `lr` and `weight_decay` set the defaults of
    those arguments, and with `weight_decay=None` the rule has no decay. An argument that is given
    a rule, such as `gw.adamw()`, is a function from a gradient to that rule's direction.

    Args:
        flatten: With False, `gw.ops.call` sees all of a convolution's axes.
        decoupled: The function names `weight_decay`, but keeps it apart from the gradient, so
            updates get its step without the decay.
        sparse: It takes only sparse gradients, and may read `gw.ops.listed()`.
        tuples: A function of some of the rule's arguments, which gives tuples of the names of
            parameters, such as `[("*lora_A*", "*lora_B*")]`. See `gw.ops.together`. The rule takes
            these, and whatever `on=` adds.
        alike: A tuple whose members differ in shape is refused.
        continues: By another rule's name, the state that means the same in both. A checkpoint of
            that rule that is loaded with `strict=False` keeps it.
    """
    kind, rate = SparseRule if sparse else Rule, REQUIRED if lr is None else lr
    traits = {
        "decoupled": decoupled,
        "tuples": tuples,
        "alike": alike,
        "continues": dict(continues or {}),
    }
    return _decorate(kind, function, state, on, flatten, traits, lr=rate, weight_decay=weight_decay)


@overload
def update(function: Function, /) -> Definition: ...
@overload
def update(*, state: Declared = (), on: On | None = None) -> Decorator: ...
def update(
    function: Function | None = None, /, *, state: Declared = (), on: On | None = None
) -> Any:
    """Makes an update of a function `(u, g, p, s, ...)` that returns a new step in place of `u`.

    `u` is the rule's step, with its rate and without any decoupled decay, and `p` is the weight
    before it. A function that names `lr` gets the rule's rate. One that names `decayed` gets the
    weight after the decay, to which the step is added.
    """
    return _decorate(Update, function, state, on)


@overload
def skip(function: Function, /) -> Definition: ...
@overload
def skip(*, state: Declared = (), on: On | None = None) -> Decorator: ...
def skip(function: Function | None = None, /, *, state: Declared = (), on: On | None = None) -> Any:
    """Makes a skip of a function `(g, p, s, ...)` that returns whether to leave the whole step out.

    It decides from reductions with `over="global"`, its arguments and its state, which is the
    run's: one number, `gw.State(())`, or a list of them, such as `gw.State((8,))`. That state
    moves in a step that it skips too, but not in one that the non-finite guard skips.
    """
    return _decorate(Skip, function, state, on)


@overload
def gradient(function: Function, /) -> Definition: ...
@overload
def gradient(*, state: Declared = (), on: On | None = None) -> Decorator: ...
def gradient(
    function: Function | None = None, /, *, state: Declared = (), on: On | None = None
) -> Any:
    """Makes a gradient transform of a function `(g, p, s, ...)` that returns the new gradient."""
    return _decorate(Gradient, function, state, on)


@overload
def constraint(function: Function, /) -> Definition: ...
@overload
def constraint(*, state: Declared = (), on: On | None = None) -> Decorator: ...
def constraint(
    function: Function | None = None, /, *, state: Declared = (), on: On | None = None
) -> Any:
    """Makes a constraint of a function `(p, s, ...)` that returns the new weight."""
    return _decorate(Constraint, function, state, on)


def defines(
    kind: type[Definition], *state: Any, on: On | None = None, continues: Any = (), **lr: Any
) -> Decorator:
    """The decorator for built-in transforms that have a `Definition` class of their own.

    `state` is names and states of the IR, or one dict as `rule` takes it.
    """
    declared = state[0] if state and isinstance(state[0], dict) else state
    decorator: Decorator = _decorate(
        kind, None, declared, on, True, {"continues": dict(continues)}, **lr
    )
    return decorator
