"""Any `torch.optim.Optimizer` class as a rule.

The class never sees the model's parameters. It steps stand-ins, which hold the weight and the true
gradient in the type of the arithmetic, and gradweld's write takes the new weights from them.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch

from gradweld.errors import RecipeError
from gradweld.ir.call import Task, View
from gradweld.recipe.arguments import REQUIRED, Mark, NonNegative
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.selectors import On
from gradweld.recipe.stages import Rule
from gradweld.recipe.transform import Arguments, Transform
from gradweld.tensors import dtensor
from gradweld.trace import calls
from gradweld.trace.frame import Frame, StateView

# In a parameter's state: (the class's state for it, the keys that the class has put in its group).
# A tuple, since a distributed checkpoint then saves it as one object, whatever it holds.
_KEY = "torch_state"


def torch_optimizer(
    optimizer: type[torch.optim.Optimizer], *, on: On | None = None, **arguments: Any
) -> Transform:
    """Makes a rule of a torch optimizer class, with the class's own keyword arguments.

        gw.torch_optimizer(torch.optim.NAdam, lr=1e-3, on="head.*")

    It gets the true gradients after the recipe's clips, and shares the skip, schedules, overrides
    and the checkpoint. It is not fused. Sharded parameters are refused unless `gather=True`, with
    which every rank gathers them and keeps all of the class's state.
    """
    if not (isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer)):
        raise RecipeError(
            f"torch_optimizer takes a class, such as torch.optim.NAdam; got {optimizer!r}"
        )
    known = inspect.signature(optimizer).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    extra = sorted(arguments.keys() - known.keys() - {"gather", "lr_scale"}) if open_ended else []
    return _definition(optimizer, tuple(extra))(on=on, **arguments)  # type: ignore[arg-type]


class _TorchRule(Rule):
    implied = {"lr": REQUIRED, "lr_scale": 1.0}  # noqa: RUF012
    public_name = "torch_optimizer"
    optimizer: type[torch.optim.Optimizer]

    def as_given(self, arguments: Arguments) -> Arguments:
        return {"optimizer": self.optimizer, **arguments}

    def accept(self, arguments: Arguments, parameter: Parameter) -> None:
        if dtensor.is_distributed(parameter.tensor) and not arguments["gather"]:
            raise RecipeError(
                "it is sharded, and a torch optimizer may need whole tensors. With gather=True, "
                "every rank gathers it and keeps all of its state"
            )

    def begin(self, weight: torch.Tensor, state: Any) -> None:
        # A distributed checkpoint loads only the keys that are there.
        state.setdefault(_KEY, ())

    def apply(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        own = {key: value for key, value in arguments.items() if key not in ("gather", "lr_scale")}
        own["lr"] = own["lr"] * arguments["lr_scale"]
        given = frame.gate, frame.p, frame.g, *own.values()
        (frame.p,) = calls.call(_Step(self.optimizer, tuple(own)), given, View(), joint=True)

    def _parameters(self) -> list[inspect.Parameter]:
        return [
            p for p in super()._parameters() if p.name != "cautious_decay" or p.name in self._own
        ]


@functools.cache
def _definition(optimizer: type[torch.optim.Optimizer], extra: tuple[str, ...]) -> _TorchRule:
    """A rule whose arguments are the keywords of the class's constructor."""
    keyword, as_given = inspect.Parameter.KEYWORD_ONLY, Annotated[Any, Mark.AS_GIVEN]
    given = list(inspect.signature(optimizer).parameters.values())[1:]
    defaults = {p.name: p.default for p in given if p.kind in (p.POSITIONAL_OR_KEYWORD, keyword)}
    defaults = {"lr": REQUIRED} | defaults | dict.fromkeys(extra, REQUIRED)
    if defaults["lr"] is None:
        defaults["lr"] = REQUIRED

    def function() -> None:
        """Steps the class's optimizer."""

    function.__name__ = optimizer.__name__
    function.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in _TorchRule.leading]
        + [
            inspect.Parameter(
                name, keyword, default=default, annotation=NonNegative if name == "lr" else as_given
            )
            for name, default in defaults.items()
        ]
        + [inspect.Parameter("gather", keyword, default=False)]
    )
    definition = _TorchRule(function)
    definition.optimizer = optimizer
    return definition


@dataclass(frozen=True)
class _Step:
    """The call's function. A task's arguments are its gate, weight, gradient and group's values."""

    optimizer: type[torch.optim.Optimizer]
    keys: tuple[str, ...]

    @property
    def __name__(self) -> str:
        return self.optimizer.__name__

    def __call__(self, tasks: Sequence[Task]) -> dict[Any, torch.Tensor]:
        # With a gate of 0 the window has no weight, and there is no update.
        active = {param: given[1:] for param, given in tasks if given is not None and given[0]}
        if not active:
            return {}
        inner, stand_ins = self._inner([param for param, _ in tasks], active)
        groups = {p: group for group in inner.param_groups for p in group["params"]}
        for param, (weight, gradient, *values) in active.items():
            p, (state, kept) = stand_ins[param], param.state.get(_KEY) or ({}, {})
            p.data, p.grad = weight.contiguous(), None
            p.grad = gradient.contiguous()
            groups[p].update(kept, **dict(zip(self.keys, values, strict=True)))
            if param.state.get(_KEY):
                inner.state[p] = state
        inner.step()
        results = {}
        for param, p in stand_ins.items():
            if param in active or param.state.get(_KEY):
                own = {k: v for k, v in groups[p].items() if k != "params" and k not in self.keys}
                state = inner.state[p] if param in active else param.state[_KEY][0]
                param.state[_KEY] = state, own
            results[param] = p.detach()
            # The stand-in gives its memory back until the next step.
            p.grad, p.data = None, param.local.detach()
        return {param: results[param] for param in active}

    def _inner(
        self, params: Sequence[Any], active: Mapping[Any, Sequence[Any]]
    ) -> tuple[torch.optim.Optimizer, dict[Any, torch.Tensor]]:
        """The class's optimizer for these parameters. It is built anew after a load."""
        inner, stand_ins, states = params[0].scratch.get(self, (None, {}, []))
        current = [param.state for param in params]
        if inner is None or list(stand_ins) != params or any(map(_differs, states, current)):
            stand_ins, groups = {}, dict[int, list[torch.Tensor]]()
            for param in params:
                whole = active[param][0] if param in active else dtensor.whole(param.tensor)
                wide = torch.promote_types(whole.dtype, torch.float32)
                stand_ins[param] = torch.nn.Parameter(whole.to(wide))
                groups.setdefault(param.group, []).append(stand_ins[param])
            values = dict(zip(self.keys, next(iter(active.values()))[2:], strict=True))
            # Many classes refuse to be built with the rate of 0 at which a warm-up starts.
            values["lr"] = values["lr"] or 1e-3
            inner = self.optimizer([{"params": each} for each in groups.values()], **values)
            params[0].scratch[self] = inner, stand_ins, current
        return inner, stand_ins


def _differs(a: object, b: object) -> bool:
    return a is not b
