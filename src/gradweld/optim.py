"""One-line replacements for the classes of `torch.optim`, with their signatures and results.

Further keywords go to `gw.Optimizer`, whose guard is on: a non-finite step is skipped.
`foreach` and `fused` are accepted and change nothing, since every step is fused.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradweld.drop_in import DropIn
from gradweld.errors import RecipeError
from gradweld.optimizer import Model
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.rules import Rule
from gradweld.recipe.transform import Arguments, Definition, refuse_complex
from gradweld.transforms import rules
from gradweld.transforms.adafactor import AdafactorAsInTorch, adafactor
from gradweld.transforms.matrix.muon import muon
from gradweld.transforms.sparse_adam import sparse_adam

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
]

Rate = float | Tensor


def _variant(kind: type[Rule], rule: Definition) -> Rule:
    """`rule` as a definition of another class."""
    defaults = {key: rule.arguments[key].default for key in ("lr", "weight_decay")}
    return kind(rule.function, rule.state, **defaults)


class _OnlyMatrices(Rule):
    def accept(self, arguments: Arguments, parameter: Parameter) -> None:
        refuse_complex(parameter)
        if parameter.tensor.ndim != 2:
            raise RecipeError(
                f"Muon takes only 2D parameters, and this one is {tuple(parameter.tensor.shape)}. "
                "To train a whole model, write gw.Optimizer(model, [gw.muon(), gw.adamw()])"
            )


class SGD(DropIn):
    """`torch.optim.SGD`, as the recipe `[gw.sgd(...)]`."""

    _rule = rules.sgd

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
        self._start(locals())


class Adam(DropIn):
    """`torch.optim.Adam`, as the recipe `[gw.adam(...)]`."""

    _rule = rules.adam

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
        self._start(locals())


class AdamW(DropIn):
    """`torch.optim.AdamW`, as the recipe `[gw.adamw(...)]`."""

    _rule = rules.adamw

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
        self._start(locals() | {"decoupled_weight_decay": True})


class RMSprop(DropIn):
    """`torch.optim.RMSprop`, as the recipe `[gw.rmsprop(...)]`."""

    _rule = rules.rmsprop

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
        self._start(locals())


class Adagrad(DropIn):
    """`torch.optim.Adagrad`, as the recipe `[gw.adagrad(...)]`."""

    _rule = rules.adagrad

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
        self._start(locals())

    def share_memory(self) -> None:
        """Moves the sums to shared memory, for training in several processes at once."""
        self._engine.refresh(advance=False)
        self._engine.store.share_memory()


class Adadelta(DropIn):
    """`torch.optim.Adadelta`, as the recipe `[gw.adadelta(...)]`."""

    _rule = rules.adadelta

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
        self._start(locals())


class Adamax(DropIn):
    """`torch.optim.Adamax`, as the recipe `[gw.adamax(...)]`."""

    _rule = rules.adamax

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
        self._start(locals())


class NAdam(DropIn):
    """`torch.optim.NAdam`, as the recipe `[gw.nadam(...)]`."""

    _rule = rules.nadam

    def __init__(
        self,
        params: Model,
        lr: Rate = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._start(locals())


class RAdam(DropIn):
    """`torch.optim.RAdam`, as the recipe `[gw.radam(...)]`."""

    _rule = rules.radam

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._start(locals())


class SparseAdam(DropIn):
    """`torch.optim.SparseAdam`, as the recipe `[gw.sparse_adam(...)]`."""

    _rule = sparse_adam

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        if isinstance(lr, int | float) and lr == 0:
            raise RecipeError("SparseAdam: lr must be above 0")
        self._start(locals())


class ASGD(DropIn):
    """`torch.optim.ASGD`, as the recipe `[gw.asgd(...)]`."""

    _rule = rules.asgd

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        self._start(locals())


class Rprop(DropIn):
    """`torch.optim.Rprop`, as the recipe `[gw.rprop(...)]`."""

    _rule = rules.rprop

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._start(locals())


class Adafactor(DropIn):
    """`torch.optim.Adafactor`: `[gw.adafactor(...)]`, with the default eps of the weight's type."""

    _rule = _variant(AdafactorAsInTorch, adafactor)

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        self._start(locals())


class Muon(DropIn):
    """`torch.optim.Muon`: `[gw.muon(...)]` with torch's products, for 2D parameters only."""

    _rule = _variant(_OnlyMatrices, muon)

    def __init__(
        self,
        params: Model,
        lr: Rate = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:
        self._start(locals(), gram=False, precision="bfloat16")
