"""One-line replacements for the classes of `torch.optim`, with their signatures and results.

Further keywords go to `gw.Optimizer`, whose guard is on: a non-finite step is skipped.
`foreach` and `fused` are accepted and change nothing, since every step is fused.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradweld.errors import RecipeError
from gradweld.optimizer import Model, Optimizer
from gradweld.recipe.transform import Definition
from gradweld.transforms import rules

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "RMSprop"]

Rate = float | Tensor


class _DropIn(Optimizer):
    def _start(self, rule: Definition, given: dict[str, Any]) -> None:
        """`given` is the constructor's `locals()`."""
        values = {key: value for key, value in given.items() if key in rule.arguments}
        flags = {key: given[key] for key in _FLAGS if key in given}
        _refuse_unsupported(flags)
        Optimizer.__init__(self, given["params"], [rule(**values)], **given["options"])
        self.defaults |= flags
        for group in self.param_groups:
            self._complete(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        count = len(self.param_groups)
        super().add_param_group(param_group)
        for group in self.param_groups[count:]:
            self._complete(group)

    def _complete(self, group: dict[str, Any]) -> None:
        for key in (key for key in _FLAGS if key in self.defaults):
            group.setdefault(key, self.defaults[key])
        _refuse_unsupported(group)


_FLAGS = ("foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay")


def _refuse_unsupported(flags: dict[str, Any]) -> None:
    for key in ("capturable", "differentiable"):
        if flags.get(key):
            raise RecipeError(f"{key}=True is not supported. Use torch.optim for that")


class SGD(_DropIn):
    """`torch.optim.SGD`, as the recipe `[gw.sgd(...)]`."""

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        self._start(rules.sgd, locals())


class Adam(_DropIn):
    """`torch.optim.Adam`, as the recipe `[gw.adam(...)]`."""

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        self._start(rules.adam, locals())


class AdamW(_DropIn):
    """`torch.optim.AdamW`, as the recipe `[gw.adamw(...)]`."""

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-3,
        betas: tuple[Rate, Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        self._start(rules.adamw, locals() | {"decoupled_weight_decay": True})


class RMSprop(_DropIn):
    """`torch.optim.RMSprop`, as the recipe `[gw.rmsprop(...)]`."""

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._start(rules.rmsprop, locals())


class Adagrad(_DropIn):
    """`torch.optim.Adagrad`, as the recipe `[gw.adagrad(...)]`."""

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        self._start(rules.adagrad, locals())


class Adadelta(_DropIn):
    """`torch.optim.Adadelta`, as the recipe `[gw.adadelta(...)]`."""

    def __init__(
        self,
        params: Model,
        lr: Rate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._start(rules.adadelta, locals())


class Adamax(_DropIn):
    """`torch.optim.Adamax`, as the recipe `[gw.adamax(...)]`."""

    def __init__(
        self,
        params: Model,
        lr: Rate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        self._start(rules.adamax, locals())
