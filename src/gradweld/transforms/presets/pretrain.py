"""The preset for training from scratch. docs/reference/presets.md explains its numbers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import nn

from gradweld.recipe.directives import override
from gradweld.recipe.parameters import Parameter, collect
from gradweld.recipe.resolve import Entry
from gradweld.recipe.selectors import On, Selector, select
from gradweld.recipe.transform import Transform, blamed
from gradweld.schedules import Schedule
from gradweld.transforms.matrix.muon import muon
from gradweld.transforms.matrix.whitening import whitened
from gradweld.transforms.presets import patterns, rates, trained
from gradweld.transforms.presets.frame import framed
from gradweld.transforms.presets.rates import Shape, rounded
from gradweld.transforms.presets.roles import Role, Sorted, sort
from gradweld.transforms.relative import relative
from gradweld.transforms.rules import adamw
from gradweld.transforms.view import view

Key = TypeVar("Key")

# The numbers are given for a run of this length. Runs of under half of it take those of half.
_STEPS = 200
# Above this, whitening and a second momentum would cost too much time and memory.
_WIDEST = 1024
# A head is whitened whole, on one rank.
_LARGEST_HEAD = 2**24


def pretrain(
    model: nn.Module,
    *,
    steps: int | None,
    lr_scale: float | None = None,
    warmup: float | None = None,
    cooldown: float | None = None,
    weight_decay: float | None = None,
    hidden: On | None = None,
    low_memory: bool = False,
) -> list[Entry]:
    """A recipe that trains any model from scratch: Muon for hidden layers, AdamW for the rest.

    It clips the gradient, and splits fused weights into their matrices. The roles are read from the
    model's structure, without a forward pass. The first update refuses weights that are trained
    already, which are for `finetune`. The numbers may be retuned in a later release.

    Args:
        steps: The number of updates, after which all rates are 0. With None, the run goes on until
            `opt.cool_down` ends it.
        lr_scale: Multiplies all rates, and lifts the refusal even if it is 1.
        warmup: A whole number of updates, or a share of the run. By default 1% of it.
        cooldown: The same for the fall to 0. By default 55% of the run.
        weight_decay: That of the hidden layers. By default it follows from length and width.
        hidden: Selects the layers that Muon trains, as `on=` would, in place of the usual ones.
        low_memory: Keeps the moments in int8, clips each tensor alone, and updates in the backward
            pass where `total=` or a trainer shows that a window has only one.
    """
    with blamed("presets.pretrain"):
        rates.check(model, steps, lr_scale=lr_scale)
        shape = Shape.of(steps, warmup, cooldown, lambda n: (n // 100, math.ceil(55 * n / 100)))
        parameters = collect(model)[0].parameters
        found = sort(model, parameters, None if hidden is None else select(hidden))
        writer = _Writer(found, shape, lr_scale or 1.0)
        entries = [*writer.hidden(weight_decay), *writer.others(), *writer.updates()]
        untrained = None if lr_scale else trained.precondition(model, parameters, found.layers)
        return framed("pretrain", entries, low_memory, untrained)


class _Writer:
    """The state that its rules keep does not depend on the run's length, so a run can grow."""

    def __init__(self, found: Sorted, shape: Shape, lr_scale: float) -> None:
        self.found, self.shape, self.lr_scale = found, shape, lr_scale
        self.length = max(shape.steps / _STEPS, 0.5)
        # Models without embeddings gained nothing from whitening or a second momentum, and
        # gained from more decay and higher rates for AdamW.
        self.has_tables = bool(found.tied or self._with(Role.EMBEDDING))
        self.whitens = self.has_tables and found.width <= _WIDEST
        self.whitening: dict[str, Any] = {
            "whiten_beta": 0.8,
            "whiten_eps": 0.05,
            "whiten_every": max(10, found.width // 20),
            "whiten_max_dim": min(4 * found.width, _WIDEST),
        }

    def hidden(self, weight_decay: float | None) -> Iterator[Entry]:
        found, length = self.found, self.length
        if not (chosen := self._with(Role.HIDDEN, Role.ADAPTER)):
            return
        for layout, alike in _grouped(found.layouts.items()):
            yield view(**layout._asdict(), on=self._on(alike))
        if weight_decay is None:
            usual = 0.07 * length**-0.15 if self.has_tables else 0.3 * length**-0.4
            weight_decay = rounded(usual * min(1, 768 / found.width))
        forgetting = min(max(0.27 * length**-0.5, 0.05), 0.27)
        slow = {"slow_momentum": rounded(1 - max(forgetting / 6, 0.01)), "slow_share": 0.45}
        more: dict[str, Any] = {**slow, "whiten": 0.2, **self.whitening} if self.whitens else {}
        yield muon(
            lr=self._rate(max(0.055 * length**-0.4, 0.005)),
            momentum=rounded(1 - forgetting),
            weight_decay=weight_decay,
            cautious_decay=True,
            coefficients="polar_express",
            normuon=0.95,
            **more,
            on=self._on(chosen),
        )
        if adapters := self._with(Role.ADAPTER):
            # Muon's usual factor would make the step of B grow as the root of width / rank.
            yield override(adjust_lr_fn="unscaled", on=self._on(adapters))

    def others(self) -> Iterator[Entry]:
        slower = self.length**-0.3
        for (peak, whitens), alike in _grouped((p, self._outer(p)) for p in self._with(Role.OUTER)):
            rate, on = self._rate(peak * slower), self._on(alike)
            if whitens:
                yield whitened(_adamw(rate), whiten=0.3, **self.whitening, on=on)
            else:
                yield _adamw(rate, on=on)
        if tables := self._with(Role.EMBEDDING):
            # Positions are added to a tied embedding, and must not outgrow it.
            share = 0.45 if self.found.tied else 1.3
            yield _adamw(self._rate(share * self.length**-0.45), on=self._on(tables))
        if self._with(Role.VECTOR):
            yield _adamw(self._rate((0.012 if self.has_tables else 0.025) * slower))

    def updates(self) -> Iterator[Entry]:
        if tables := self._with(Role.EMBEDDING):
            # A narrow model's layers soon outgrow an embedding that starts as a wide one's would.
            least = rounded(min(max(0.4 / self.found.width**0.5, 0.02), 0.1))
            yield relative(least, 0.2, on=self._on(tables))

    def _outer(self, parameter: Parameter) -> tuple[float, bool]:
        """Its rate, and whether it is whitened. Adam's step adds up over a layer's inputs."""
        inputs, tensor = self.found.inputs[parameter], parameter.tensor
        if parameter in self.found.tied:
            peak = min(2.9 / inputs, 0.05)
        elif parameter in self.found.heads:
            peak = min((1 if self.has_tables else 2) / inputs, 0.02)
        else:
            return rounded(min(max(0.25 / inputs, min(1.5 / inputs, 0.004)), 0.02)), False
        fits = inputs <= self.whitening["whiten_max_dim"] and tensor.numel() <= _LARGEST_HEAD
        return rounded(peak), self.whitens and fits and tensor.shape[1:].numel() == inputs

    def _with(self, *roles: Role) -> list[Parameter]:
        return [parameter for parameter, role in self.found.roles.items() if role in roles]

    def _on(self, chosen: list[Parameter]) -> Selector:
        return patterns.selector(chosen, list(self.found.roles))

    def _rate(self, peak: float) -> Schedule:
        return self.shape.rate(rounded(peak) * self.lr_scale)


def _adamw(rate: Schedule, on: Selector | None = None) -> Transform:
    return adamw(rate, (0.8, 0.99), eps=1e-10, weight_decay=0.0, on=on)


def _grouped(pairs: Iterable[tuple[Parameter, Key]]) -> Iterable[tuple[Key, list[Parameter]]]:
    alike = defaultdict(list)
    for parameter, key in pairs:
        alike[key].append(parameter)
    return alike.items()
