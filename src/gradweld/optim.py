"""One-line replacements for the classes of `torch.optim`, with their signatures and results.

Further keywords go to `gw.Optimizer`, whose guard is on: a non-finite step is skipped.
`foreach` and `fused` are accepted and change nothing, since every step is fused.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradweld.drop_in import DropIn
from gradweld.optimizer import Model
from gradweld.transforms import rules

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "RMSprop"]

Rate = float | Tensor


class SGD(DropIn):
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


class Adam(DropIn):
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


class AdamW(DropIn):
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


class RMSprop(DropIn):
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


class Adagrad(DropIn):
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


class Adadelta(DropIn):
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


class Adamax(DropIn):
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
