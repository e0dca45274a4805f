"""The presets' entries and numbers. docs/presets.md gives the reasons for the numbers."""

import math
import numbers
from dataclasses import replace
from typing import TypeGuard

from torch import nn

from gradweld import schedules
from gradweld.errors import RecipeError
from gradweld.recipe.directives import override
from gradweld.recipe.parameters import collect
from gradweld.recipe.resolve import Entry
from gradweld.recipe.selectors import On, Selector, select
from gradweld.recipe.transform import Stage, Transform, blamed
from gradweld.transforms.gradient import clip_norm
from gradweld.transforms.matrix.muon import muon
from gradweld.transforms.presets import patterns, trained
from gradweld.transforms.presets.roles import Role, Sorted, sort
from gradweld.transforms.rules import adamw
from gradweld.transforms.view import view

# Runs of up to the first length take the short-run numbers, and from the second the long-run ones.
_SHORT, _LONG = 150, 5_000
# In the runs of a few hundred steps that were tried, NorMuon only cost time.
_NORMUON_FROM = 1_000


def pretrain(
    model: nn.Module, *, steps: int, lr_scale: float | None = None, hidden: On | None = None
) -> list[Entry]:
    """A recipe that trains any model from scratch: Muon for hidden layers, AdamW for the rest.

    It clips the gradient, splits fused weights into their matrices, and brings all rates to 0
    after `steps` updates. The roles are read from the model's structure, without a forward pass.
    `hidden` selects the layers that Muon trains instead, as `on=` would.

    The first update refuses weights that are trained already, which are for `finetune`. An
    `lr_scale` multiplies all rates, and lifts that refusal even if it is 1. The numbers may be
    retuned in a later release.
    """
    with blamed("presets.pretrain"):
        return _from_scratch(model, steps, lr_scale, hidden)


def transformer(
    model: nn.Module, *, steps: int, lr_scale: float | None = None, hidden: On | None = None
) -> list[Entry]:
    """A recipe that trains a transformer from scratch. It is what `pretrain` gives."""
    with blamed("presets.transformer"):
        return _from_scratch(model, steps, lr_scale, hidden)


def _from_scratch(
    model: nn.Module, steps: int, lr_scale: float | None, hidden: On | None
) -> list[Entry]:
    _check(model, steps, lr_scale)
    parameters = collect(model)[0].parameters
    if not parameters:
        raise RecipeError("the model has no parameters")
    found = sort(model, parameters, None if hidden is None else select(hidden))
    if lr_scale is not None:
        return _entries(found, int(steps), lr_scale)
    untrained = trained.precondition(model, parameters, found.layers)
    return [
        replace(entry, precondition=untrained) if _is_rule(entry) else entry
        for entry in _entries(found, int(steps), 1.0)
    ]


def _is_rule(entry: Entry) -> TypeGuard[Transform]:
    return isinstance(entry, Transform) and entry.definition.stage is Stage.RULE


def _entries(found: Sorted, steps: int, lr_scale: float) -> list[Entry]:
    parameters, present = list(found.roles), set(found.roles.values())

    def on(*roles: Role) -> Selector:
        return patterns.selector([p for p in parameters if found.roles[p] in roles], parameters)

    def by_length(short: float, long: float) -> float:
        share = min(max(math.log(steps / _SHORT) / math.log(_LONG / _SHORT), 0), 1)
        return _rounded(short * (long / short) ** share)

    def rate(peak: float) -> schedules.Schedule:
        peak, warmup = _rounded(peak) * lr_scale, max(steps // 100, min(steps // 10, 8))
        # From a start of 0 the first update would be wasted.
        start = _rounded(peak / (warmup + 1)) if warmup else 0.0
        return schedules.warmup_stable_decay(peak, warmup, steps, (steps + 1) // 2, start=start)

    recipe: list[Entry] = [clip_norm(1.0)]
    for layout in dict.fromkeys(found.layouts.values()):
        alike = [p for p in parameters if found.layouts.get(p) == layout]
        recipe.append(view(**layout._asdict(), on=patterns.selector(alike, parameters)))
    if present & {Role.HIDDEN, Role.ADAPTER}:
        recipe.append(
            muon(
                lr=rate(by_length(0.042, 0.02)),
                momentum=_rounded(1 - by_length(0.3, 0.05)),
                weight_decay=_rounded(min(0.1, 20 / found.width)),
                cautious_decay=True,
                coefficients="polar_express",
                normuon=0.95 if steps >= _NORMUON_FROM else None,
                on=on(Role.HIDDEN, Role.ADAPTER),
            )
        )
    if Role.ADAPTER in present:
        # Muon's usual factor would make the step of B grow as the root of width / rank.
        recipe.append(override(adjust_lr_fn="unscaled", on=on(Role.ADAPTER)))

    betas = _rounded(1 - by_length(0.3, 0.1)), 0.95
    lookup, vector = by_length(0.04, 0.008), by_length(0.01, 0.008)
    outer = [p for p in parameters if found.roles[p] is Role.OUTER and p not in found.tied]
    for peak, chosen in (
        (min(0.003, 0.5 / found.width), outer),
        (min(lookup, 4 / found.width), found.tied),
        (lookup, [p for p in parameters if found.roles[p] is Role.EMBEDDING]),
    ):
        if chosen:
            selector = patterns.selector(chosen, parameters)
            recipe.append(adamw(rate(peak), betas, eps=1e-10, weight_decay=0.0, on=selector))
    if Role.VECTOR in present:
        recipe.append(adamw(rate(vector), betas, eps=1e-10, weight_decay=0.0))
    return recipe


def _rounded(value: float) -> float:
    """To three digits, so that the recipe prints plainly."""
    return float(f"{value:.3g}")


def _check(model: object, steps: object, lr_scale: object) -> None:
    if not isinstance(model, nn.Module):
        raise RecipeError(
            f"it needs the model itself, to see its layers; got {type(model).__name__}"
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise RecipeError("the model has lazy layers without shapes. Run one batch first")
    if isinstance(steps, bool) or not isinstance(steps, numbers.Integral) or int(steps) < 1:
        raise RecipeError(f"steps must be a whole number of updates above 0; got {steps!r}")
    is_number = isinstance(lr_scale, numbers.Real) and not isinstance(lr_scale, bool)
    if lr_scale is not None and not (is_number and 0 < float(lr_scale) < math.inf):  # type: ignore[arg-type]
        raise RecipeError(f"lr_scale must be a number above 0; got {lr_scale!r}")
