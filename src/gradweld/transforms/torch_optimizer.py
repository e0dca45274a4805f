"""Any `torch.optim.Optimizer` class as a rule.

The class never sees the model's parameters. It steps stand-ins, which hold the weight and the true
gradient in the type of the arithmetic, and gradweld's write takes the new weights from them.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch

from gradweld.compiler.ir.call import Task, View
from gradweld.compiler.trace import calls
from gradweld.compiler.trace.frame import Frame, StateView
from gradweld.errors import RecipeError
from gradweld.interop.tensors import dtensor
from gradweld.recipe.arguments import REQUIRED, Mark, NonNegative
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.rules import Rule
from gradweld.recipe.selectors import On
from gradweld.recipe.transform import Arguments, Transform

# The key of a `_Kept` in a parameter's state.
_KEY = "torch_state"


def torch_optimizer(
    optimizer: type[torch.optim.Optimizer], *, on: On | None = None, **arguments: Any
) -> Transform:
    """Makes a rule of a torch optimizer class, with the class's own keyword arguments.

        gw.torch_optimizer(torch.optim.NAdam, lr=1e-3, on="head.*")

    It gets the true gradients after the recipe's clips, and shares the skip, schedules, overrides
    and the checkpoint. It is not fused. Sharded parameters are refused unless `gather=True`, with
    which every rank gathers them and keeps all of the class's state.

    - It steps fp32 copies of the weights and gradients. A class that needs a closure, such as
      LBFGS, is refused, and so is `update_in_backward`.
    - The class is built on the first update, with that update's values. A schedule then writes to
      its groups, as a loop would.
    - A checkpoint holds a copy of the class's `state`, its groups, its attributes that are numbers
      or tensors, and the result of any `state_dict()` of its own.
    - The class changes its state before gradweld writes. An error in between, as from a later
      constraint's call, leaves that state one step ahead.
    """
    if not (isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer)):
        raise RecipeError(
            f"torch_optimizer takes a class, such as torch.optim.NAdam; got {optimizer!r}"
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise RecipeError(
            f"{optimizer.__name__} needs a closure, to evaluate the loss again within a step, and "
            "a rule gets only the gradients. Use the class itself"
        )
    known = inspect.signature(optimizer).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    extra = sorted(arguments.keys() - known.keys() - {"gather", "lr_scale"}) if open_ended else []
    # Where the default is a function, a function is no schedule.
    functions = (
        key for key, p in known.items() if p.default is not p.empty and callable(p.default)
    )
    objects = tuple((key, arguments.pop(key, known[key].default)) for key in functions)
    return _definition(optimizer, tuple(extra), objects)(on=on, **arguments)  # type: ignore[arg-type]


class _TorchRule(Rule):
    implied = {"lr": REQUIRED, "lr_scale": 1.0}  # noqa: RUF012
    opaque_state = (_KEY,)
    public_name = "torch_optimizer"
    optimizer: type[torch.optim.Optimizer]
    objects: tuple[tuple[str, Any], ...]

    def as_given(self, arguments: Arguments) -> Arguments:
        known = inspect.signature(self.optimizer).parameters
        objects = {key: value for key, value in self.objects if value is not known[key].default}
        return {"optimizer": self.optimizer, **objects, **arguments}

    def accept(self, arguments: Arguments, parameter: Parameter) -> None:
        if dtensor.is_distributed(parameter.tensor) and not arguments["gather"]:
            raise RecipeError(
                "it is sharded, and a torch optimizer may need whole tensors. With gather=True, "
                "every rank gathers it and keeps all of its state"
            )

    def begin(self, weight: torch.Tensor, state: Any) -> None:
        # A distributed checkpoint loads only the keys that are there.
        state.setdefault(_KEY, ())

    def opens(self, saved: Any) -> bool:
        sizes = 0, len(_Kept._fields) - 1, len(_Kept._fields)
        is_tuple = isinstance(saved, tuple | list) and len(saved) in sizes
        return is_tuple and all(isinstance(part, dict) for part in saved)

    def apply(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        own = {key: value for key, value in arguments.items() if key not in ("gather", "lr_scale")}
        own["lr"] = own["lr"] * arguments["lr_scale"]
        given = frame.gate, frame.p, frame.g, *own.values()
        step = _Step(self.optimizer, frame.position, tuple(own), self.objects)
        (frame.p,) = calls.call(step, given, View(), joint=True)

    def _parameters(self) -> list[inspect.Parameter]:
        return [
            p for p in super()._parameters() if p.name != "cautious_decay" or p.name in self._own
        ]


@functools.cache
def _definition(
    optimizer: type[torch.optim.Optimizer],
    extra: tuple[str, ...],
    objects: tuple[tuple[str, Any], ...],
) -> _TorchRule:
    """A rule whose arguments are the keywords of the class's constructor."""
    keyword, as_given = inspect.Parameter.KEYWORD_ONLY, Annotated[Any, Mark.AS_GIVEN]
    given = list(inspect.signature(optimizer).parameters.values())[1:]
    defaults = {p.name: p.default for p in given if p.kind in (p.POSITIONAL_OR_KEYWORD, keyword)}
    defaults = {"lr": REQUIRED} | defaults | dict.fromkeys(extra, REQUIRED)
    defaults = {key: value for key, value in defaults.items() if key not in dict(objects)}
    if defaults["lr"] is None:
        defaults["lr"] = REQUIRED

    def function() -> None:
        """Steps the class's optimizer."""

    function.__name__ = optimizer.__name__
    function.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(f"_{name}", inspect.Parameter.POSITIONAL_ONLY) for name in "gps"]
        + [
            inspect.Parameter(
                name, keyword, default=default, annotation=NonNegative if name == "lr" else as_given
            )
            for name, default in defaults.items()
        ]
        + [inspect.Parameter("gather", keyword, default=False)]
    )
    definition = _TorchRule(function)
    definition.optimizer, definition.objects = optimizer, objects
    return definition


class _Kept(NamedTuple):
    """What a parameter's state holds of the class's optimizer. It is saved as a plain tuple."""

    state: dict[str, Any]
    # Its group, without the parameters.
    group: dict[str, Any]
    # The recipe's values for that group, as they last were and as the class was built with.
    last: dict[str, Any]
    first: dict[str, Any]
    # The entries of the class's `state` that belong to no parameter.
    others: dict[Any, Any]
    # The class's plain attributes, and what its own `state_dict()` gives. Format 1 has none.
    extra: dict[str, Any] = {}  # noqa: RUF012


@dataclass(frozen=True)
class _Step:
    """The call's function. A task's arguments are its gate, weight, gradient and group's values."""

    optimizer: type[torch.optim.Optimizer]
    # The transform's place in the recipe, since each transform has an optimizer of its own.
    position: int
    keys: tuple[str, ...]
    objects: tuple[tuple[str, Any], ...]

    @property
    def __name__(self) -> str:
        return self.optimizer.__name__

    def __call__(self, tasks: Sequence[Task]) -> dict[Any, torch.Tensor]:
        # With a gate of 0 the window has no weight, and there is no update.
        active = {param: given[1:] for param, given in tasks if given is not None and given[0]}
        if not active:
            return {}
        weights = {param: _weight(param, active) for param, _ in tasks}
        values = {
            param.group: dict(zip(self.keys, given[2:], strict=True))
            for param, given in active.items()
        }
        inner = self._inner(weights, values)
        results = inner.step(weights, {param: given[1] for param, given in active.items()}, values)
        for param in weights:
            param.state[_KEY] = tuple(inner.kept(param, self._plain))
        return results

    def _plain(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """A checkpoint cannot hold the functions among the class's arguments."""
        left_out = {"params", *dict(self.objects)}
        return {key: value for key, value in group.items() if key not in left_out}

    def _inner(self, weights: Mapping[Any, torch.Tensor], values: Mapping[int, Any]) -> _Inner:
        """The class's optimizer for these parameters. It is built anew after a load."""
        params = list(weights)
        inner: _Inner | None = params[0].scratch.get(self)
        if inner is None or not inner.serves(params):
            saved = {p: _Kept(*p.state[_KEY]) for p in params if p.state.get(_KEY)}
            build = functools.partial(self.optimizer, **dict(self.objects))
            inner = params[0].scratch[self] = _Inner(build, weights, values, saved)
        return inner


class _Inner:
    """An optimizer of the class, with a stand-in for each parameter."""

    def __init__(
        self,
        build: Callable[..., torch.optim.Optimizer],
        weights: Mapping[Any, torch.Tensor],
        values: Mapping[int, dict[str, Any]],
        saved: Mapping[Any, _Kept],
    ) -> None:
        self._states = {param: param.state for param in weights}
        self._stand_ins = {param: torch.nn.Parameter(weight) for param, weight in weights.items()}
        groups: dict[int, dict[str, Any]] = {}
        for param, stand_in in self._stand_ins.items():
            groups.setdefault(param.group, {"params": []})["params"].append(stand_in)
        self._first = next(iter(saved.values())).first if saved else next(iter(values.values()))
        try:
            self._optimizer = build(list(groups.values()), **self._first)
        except (ValueError, ZeroDivisionError) as error:
            if self._first["lr"]:
                raise
            raise RecipeError(
                f"the class cannot be built with the rate of 0 at which its schedule starts "
                f"({error}). Give the warm-up a start= above 0"
            ) from error
        self._as_built = dict(vars(self._optimizer))
        self._groups = dict(zip(groups, self._optimizer.param_groups, strict=True))
        self._last = dict.fromkeys(groups, self._first)
        for param, kept in saved.items():
            if kept.state:
                self._optimizer.state[self._stand_ins[param]] = kept.state
            self._optimizer.state.update(kept.others)
            self._groups[param.group].update(kept.group)
            self._last[param.group] = kept.last
        for extra in (kept.extra for kept in saved.values() if kept.extra):
            vars(self._optimizer).update(extra["attributes"])
            if "own" in extra and extra["sizes"] == self._sizes():
                self._optimizer.load_state_dict(extra["own"])
                self._groups = dict(zip(groups, self._optimizer.param_groups, strict=True))

    def serves(self, params: Sequence[Any]) -> bool:
        return list(self._states) == params and all(p.state is self._states[p] for p in params)

    def step(
        self,
        weights: Mapping[Any, torch.Tensor],
        gradients: Mapping[Any, torch.Tensor],
        values: Mapping[int, dict[str, Any]],
    ) -> dict[Any, torch.Tensor]:
        """The new weights of those that have a gradient."""
        for number, now in values.items():
            # Only what has changed, since a class may put values of its own in their place.
            last, self._last[number] = self._last[number], now
            self._groups[number].update({k: v for k, v in now.items() if v != last[k]})
        for param, stand_in in self._stand_ins.items():
            stand_in.data = weights[param]
            stand_in.grad = gradients[param].contiguous() if param in gradients else None
        self._optimizer.step()
        results = {param: self._stand_ins[param].detach() for param in gradients}
        for stand_in in self._stand_ins.values():
            stand_in.grad, stand_in.data = None, stand_in.new_empty(0)
        return results

    def kept(self, param: Any, plain: Callable[[Mapping[str, Any]], dict[str, Any]]) -> _Kept:
        state, group = self._optimizer.state, plain(self._groups[param.group])
        is_first = param is next(iter(self._states))
        others = {k: v for k, v in state.items() if not torch.is_tensor(k)} if is_first else {}
        own = state.get(self._stand_ins[param], {})
        extra = self._extra() if is_first else {}
        return _Kept(own, group, self._last[param.group], self._first, others, extra)

    def _extra(self) -> dict[str, Any]:
        """What the class keeps outside its `state` and its groups."""
        optimizer = self._optimizer
        # Constants come from the recipe, which may have been changed on purpose.
        attributes = {
            key: value
            for key, value in vars(optimizer).items()
            if key not in ("state", "param_groups", "defaults") and "_hooks" not in key
            if _is_plain(value) and not _is_constant(value, self._as_built.get(key, ...))
        }
        if type(optimizer).state_dict is torch.optim.Optimizer.state_dict:
            return {"attributes": attributes} if attributes else {}
        return {"attributes": attributes, "own": optimizer.state_dict(), "sizes": self._sizes()}

    def _sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._optimizer.param_groups]


def _is_constant(value: Any, as_built: Any) -> bool:
    return value is as_built and not isinstance(value, torch.Tensor | list | dict)


def _is_plain(value: Any) -> bool:
    """Whether a checkpoint can hold it, and it means the same in another process."""
    if type(value) is dict:
        return not any(map(torch.is_tensor, value)) and _is_plain([*value, *value.values()])
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (int, float, bool, str, type(None), torch.Tensor)


def _weight(param: Any, active: Mapping[Any, Sequence[Any]]) -> torch.Tensor:
    """A copy even if it takes no part, so that the class can never write to the model."""
    whole: torch.Tensor = active[param][0] if param in active else dtensor.whole(param.tensor)
    wide = torch.promote_types(whole.dtype, torch.float32)
    return whole.to(wide, copy=param not in active).contiguous()
