"""Rules: turning a function's direction into a step, with the rate and the decay."""

import inspect
from typing import Annotated, Any, ClassVar

from gradweld import ops
from gradweld.compiler.ir.program import LISTED, TracedState
from gradweld.compiler.trace.frame import Frame, StateView, Step
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import REQUIRED, Mark, NonNegative
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.selectors import On
from gradweld.recipe.transform import (
    Arguments,
    Definition,
    Function,
    Stage,
    Transform,
    refuse_complex,
    returned,
)

_Parameter = inspect.Parameter
_POSITIONAL = _Parameter.POSITIONAL_OR_KEYWORD


class Rule(Definition):
    stage = Stage.RULE
    exclusive = True
    leading = ("g", "p", "s")
    # The arguments that it has even if its function does not name them.
    implied: ClassVar[Arguments] = {"lr": REQUIRED, "weight_decay": 0, "lr_scale": 1.0}
    # Its function applies `weight_decay` itself, but apart from the gradient.
    decoupled = False

    def __init__(self, function: Function, *args: Any, **defaults: Any) -> None:
        self._defaults = {k: v for k, v in {**self.implied, **defaults}.items() if v is not None}
        self._own = list(inspect.signature(function).parameters)[len(self.leading) :]
        super().__init__(function, *args)

    def __call__(self, *args: Any, on: On | None = None, **kwargs: Any) -> Transform:
        if any(isinstance(value, Transform | Rule) for value in (*args, *kwargs.values())):
            # Imported here, since a rule that uses others is a `Rule` too.
            from gradweld.recipe.nested import nest

            return nest(self, args, on, kwargs)
        return super().__call__(*args, on=on, **kwargs)

    def apply(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        frame.taken = taken = self.step(frame, s, arguments, apart=frame.has_updates)
        frame.p = taken.decayed - taken.step

    def step(self, frame: Frame, s: StateView, arguments: Arguments, apart: bool) -> Step:
        """With `apart`, a decoupled decay is no part of the step, whoever applies it."""
        lr = arguments["lr"] * arguments["lr_scale"]
        own = {name: lr if name == "lr" else arguments[name] for name in self._own}
        factor = 1 if "lr" in own else lr
        cautious = "cautious_decay" not in own and arguments.get("cautious_decay")
        is_own_decay = not self.decays(arguments) and own.get("weight_decay") is not None
        splits = is_own_decay and apart and self.decoupled
        if is_own_decay and (cautious or splits):
            with frame.rehearsing(), s._fresh() as scratch:
                plain = self._direction(frame, scratch, own | {"weight_decay": 0.0})
            if cautious:
                own["weight_decay"] = own["weight_decay"] * (plain * frame.p >= 0)
        direction, decayed = self._direction(frame, s, own), frame.p
        if splits:
            direction, decayed = plain, frame.p - factor * (direction - plain)
        elif self.decays(arguments):
            # A product, as in torch: p - lr * weight_decay * p rounds differently in fp32.
            decayed = frame.p * (1 - lr * arguments["weight_decay"])
            decayed = ops.where(direction * frame.p >= 0, decayed, frame.p) if cautious else decayed
        step = direction if "lr" in own else lr * direction
        uphill = -frame.g if arguments.get("maximize") is True else frame.g
        return Step(step, None if "lr" in own else direction, decayed, lr, uphill)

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


class SparseRule(Rule):
    """Reads `gw.ops.listed()`. After `accumulate`, that is what any of the calls has listed."""

    needs_sparse = True
    _LISTED = TracedState("listed", storage="mask")

    def _checked_state(self, state: Any) -> tuple[TracedState, ...]:
        return super()._checked_state([*super()._checked_state(state), self._LISTED])

    def accept(self, arguments: Arguments, parameter: Parameter) -> None:
        refuse_complex(parameter)
        if parameter.tensor.is_sparse:
            raise RecipeError("the parameter itself must be dense, and only its gradient sparse")

    def suspend(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        s.listed = frame.notes["accumulates"] = s.listed | Value(LISTED)

    def apply(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        frame.notes["listed"] = Value(LISTED)
        if "accumulates" in frame.notes or not frame.variant.fresh:
            frame.notes["listed"], s.listed = +s.listed, False
        super().apply(frame, s, arguments)
