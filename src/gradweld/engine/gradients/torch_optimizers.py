"""Hearing of the torch optimizers in this process, and of their steps.

A gradient's units must be noted when the backward pass runs, which may be before its optimizer
first steps. torch has a hook for steps, but no list of optimizers and no hook for new ones. So two
methods of their base class are wrapped, and the garbage collector is asked once for older ones.
"""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradweld.interop import torch_private

_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_on_step: list[Callable[[Any], None]] = []


def listen(on_parameters: Callable[[Any, Any], None], on_step: Callable[[Any], None]) -> Any:
    """From now on, reports an optimizer's new parameters, and each step once its gradients are in.

    It gives the handle of the step hook.
    """
    base: Any = Optimizer
    add_group, restore = base.add_param_group, base.__setstate__

    @functools.wraps(add_group)
    def add_param_group(self: Any, param_group: dict[str, Any]) -> None:
        add_group(self, param_group)
        if not torch.compiler.is_dynamo_compiling():
            on_parameters(self, param_group["params"])

    @functools.wraps(restore)
    def set_state(self: Any, state: dict[str, Any]) -> None:
        restore(self, state)
        on_parameters(self, ())

    base.add_param_group, base.__setstate__ = add_param_group, set_state
    _on_step.append(on_step)
    return register_optimizer_step_pre_hook(_before_any_step)


def involve(optimizer: Any) -> None:
    """Has the optimizer's steps reported under torch.compile too, at the cost of a graph break."""
    if torch_private.lacks_step_hook(optimizer, _before_step):
        optimizer.register_step_pre_hook(_before_step)


def _before_any_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    return None if torch.compiler.is_dynamo_compiling() else _before_step(optimizer, args, kwargs)


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_before_step)(optimizer, args, kwargs)  # type: ignore[no-untyped-call]
    # Some optimizers take another callable in the first place, such as a model.
    if len(args) > 1 and isinstance(args[1], _FUNCTIONS):
        return (args[0], _then_report(args[1], optimizer), *args[2:]), kwargs
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": _then_report(closure, optimizer)}
    _report(optimizer)
    return None


def _then_report(closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
    @functools.wraps(closure)
    def reporting(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _report(optimizer)
        return loss

    return reporting


def _report(optimizer: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        torch.compiler.disable(_report)(optimizer)  # type: ignore[no-untyped-call]
    else:
        for on_step in _on_step:
            on_step(optimizer)


def existing() -> list[Any]:
    """All that are alive. It takes no time if the process has never built one."""
    # torch marks a class's `step` when the first instance is built.
    classes = [
        kind
        for kind in _subclasses(Optimizer)
        if getattr(kind.step, "hooked", False)
        and not isinstance(getattr(kind, "param_groups", None), property)
    ]
    if not classes:
        return []
    found = gc.get_referrers(Optimizer, *classes)
    if not any(each is Optimizer.__mro__ for each in found):
        # The program has called `gc.freeze()`, which hides all objects that were alive then.
        gc.unfreeze()
        found = gc.get_referrers(*classes)
        gc.freeze()
    return [each for each in found if issubclass(type(each), Optimizer)]


def has_own_groups(optimizer: Any) -> bool:
    """False for a gw.Optimizer, and for a wrapper that passes on the groups of another."""
    return "param_groups" in vars(optimizer)


def tensors(optimizer: Any) -> list[torch.Tensor]:
    """None, and an optimizer that is only half built, have none."""
    found: list[torch.Tensor] = []
    for group in getattr(optimizer, "param_groups", ()):
        found += group.get("params", ())
    return found


def left_to_inner(optimizer: Any) -> set[torch.Tensor]:
    """The parameters of any gw.Optimizer that it wraps, as Lookahead and SAM do."""
    inside = [optimizer]
    for outer in inside:
        for value in vars(outer).values():
            for each in value if isinstance(value, list | tuple) else [value]:
                if isinstance(each, Optimizer) and each not in inside:
                    inside.append(each)
    return {tensor for each in inside if not has_own_groups(each) for tensor in tensors(each)}


def _subclasses(kind: type[Optimizer]) -> Iterator[type[Optimizer]]:
    for below in kind.__subclasses__():
        yield below
        yield from _subclasses(below)
