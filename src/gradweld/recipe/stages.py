"""The decorators that turn a formula into a transform of each stage."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, overload

import torch

from gradweld import ops
from gradweld.compiler.trace.frame import Frame, StateView
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.recipe import parameters
from gradweld.recipe.arguments import REQUIRED, Mark, NonNegative
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.selectors import On, everything, select
from gradweld.recipe.state import Declared
from gradweld.recipe.transform import Arguments, Definition, Function, Stage, returned

Decorator = Callable[[Function], Definition]
_Parameter = inspect.Parameter
_POSITIONAL = _Parameter.POSITIONAL_OR_KEYWORD


class Gradient(Definition):
    stage = Stage.GRADIENT
    leading = ("g", "p", "s")

    def apply(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        frame.g = returned(self.function(*frame.operands(), s, **arguments), "the new gradient")


class Rule(Definition):
    stage = Stage.RULE
    exclusive = True
    leading = ("g", "p", "s")
    # The arguments that it has even if its function does not name them.
    implied: ClassVar[Arguments] = {"lr": REQUIRED, "weight_decay": 0, "lr_scale": 1.0}

    def __init__(self, function: Function, *args: Any, **defaults: Any) -> None:
        self._defaults = {**self.implied, **defaults}
        self._own = list(inspect.signature(function).parameters)[len(self.leading) :]
        super().__init__(function, *args)

    def apply(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        lr = arguments["lr"] * arguments["lr_scale"]
        own = {name: lr if name == "lr" else arguments[name] for name in self._own}
        cautious = "cautious_decay" not in own and arguments.get("cautious_decay")
        if cautious and not self.decays(arguments) and own["weight_decay"] is not None:
            # The function decays in a way of its own, so its direction without decay comes first.
            with frame.rehearsing(), s._fresh() as scratch:
                plain = self._direction(frame, scratch, own | {"weight_decay": 0.0})
            own["weight_decay"] = own["weight_decay"] * (plain * frame.p >= 0)
        step = self._direction(frame, s, own)
        if self.decays(arguments):
            # A product, as in torch: p - lr * weight_decay * p rounds differently in fp32.
            decayed = frame.p * (1 - lr * arguments["weight_decay"])
            frame.p = ops.where(step * frame.p >= 0, decayed, frame.p) if cautious else decayed
        frame.p = frame.p - (step if "lr" in own else lr * step)

    def _direction(self, frame: Frame, s: StateView, own: Arguments) -> Value:
        return returned(self.function(*frame.operands(), s, **own), "a direction")

    def decays(self, arguments: Arguments) -> bool:
        """Whether the weight is decayed outside the function."""
        return "weight_decay" in arguments and "weight_decay" not in self._own

    def _parameters(self) -> list[inspect.Parameter]:
        own = {parameter.name: parameter for parameter in super()._parameters()}
        for name, default in self._defaults.items():
            kind = _Parameter.KEYWORD_ONLY if name == "lr_scale" else _POSITIONAL
            parameter = own.get(name, _Parameter(name, kind, default=default))
            if name == "lr" and parameter.default is REQUIRED:
                parameter = parameter.replace(default=default)
            if not hasattr(parameter.annotation, "__metadata__"):
                parameter = parameter.replace(annotation=NonNegative)
            own[name] = parameter
        if "weight_decay" in own:
            cautious = _Parameter("cautious_decay", _Parameter.KEYWORD_ONLY, default=False)
            own.setdefault(cautious.name, cautious.replace(annotation=Annotated[bool, Mark.ADDED]))
        lr = own.pop("lr").replace(kind=_POSITIONAL)
        if any(p.default is REQUIRED for p in own.values()):
            own = {name: p.replace(kind=_Parameter.KEYWORD_ONLY) for name, p in own.items()}
        return [lr, *sorted(own.values(), key=lambda p: p.kind)]


class RuleWithoutDecay(Rule):
    """Has no `weight_decay`, so that this key of a group is ignored, as in torch's class."""

    implied: ClassVar[Arguments] = {"lr": REQUIRED, "lr_scale": 1.0}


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
    **defaults: Any,
) -> Any:
    def decorator(function: Function) -> Definition:
        return kind(function, state, everything if on is None else select(on), flatten, **defaults)

    return decorator if function is None else decorator(function)


@overload
def rule(function: Function, /) -> Definition: ...
@overload
def rule(
    *,
    state: Declared = (),
    on: On | None = None,
    lr: float | None = None,
    weight_decay: float = 0,
    flatten: bool = True,
) -> Decorator: ...
def rule(
    function: Function | None = None,
    /,
    *,
    state: Declared = (),
    on: On | None = None,
    lr: float | None = None,
    weight_decay: float = 0,
    flatten: bool = True,
) -> Any:
    """Makes an update rule of a function `(g, p, s, ...)` that returns a direction d.

    The engine then does p <- p - lr * (d + weight_decay * p). A function that names `lr` among
    its arguments receives it, and returns the whole step. One that names `weight_decay` gets no
    decay from the engine.

    `state` is what the function reads and assigns on `s`: a list of names for tensors that start
    at zero, or a dict of names to `gw.State`. `on`, `lr` and `weight_decay` set the defaults of
    those arguments. With `flatten=False`, `gw.ops.call` sees all of a convolution's axes.
    """
    rate = REQUIRED if lr is None else lr
    return _decorate(Rule, function, state, on, flatten, lr=rate, weight_decay=weight_decay)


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


def defines(kind: type[Definition], *state: Any, on: On | None = None, **lr: Any) -> Decorator:
    """The decorator for built-in transforms that have a `Definition` class of their own.

    `state` is names and states of the IR, or one dict as `rule` takes it.
    """
    declared = state[0] if state and isinstance(state[0], dict) else state
    decorator: Decorator = _decorate(kind, None, declared, on, **lr)
    return decorator
