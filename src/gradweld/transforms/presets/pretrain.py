"""The preset for training from scratch. docs/presets.md gives the reasons for its numbers."""

import math
from dataclasses import replace
from typing import TypeGuard

from torch import nn

from gradweld import schedules
from gradweld.recipe.directives import override
from gradweld.recipe.parameters import collect
from gradweld.recipe.resolve import Entry
from gradweld.recipe.selectors import On, Selector, select
from gradweld.recipe.transform import Stage, Transform, blamed
from gradweld.transforms.gradient import clip_norm
from gradweld.transforms.matrix.muon import muon
from gradweld.transforms.presets import patterns, rates, trained
from gradweld.transforms.presets.rates import Shape, rounded
from gradweld.transforms.presets.roles import Role, Sorted, sort
from gradweld.transforms.rules import adamw
from gradweld.transforms.view import view

# Runs of up to the first length take the short-run numbers, and from the second the long-run ones.
_SHORT, _LONG = 150, 5_000
# In the runs of a few hundred steps that were tried, NorMuon only cost time.
_NORMUON_FROM = 1_000


def pretrain(
    model: nn.Module,
    *,
    steps: int,
    lr_scale: float | None = None,
    warmup: float | None = None,
    cooldown: float | None = None,
    weight_decay: float | None = None,
    hidden: On | None = None,
) -> list[Entry]:
    """A recipe that trains any model from scratch: Muon for hidden layers, AdamW for the rest.

    It clips the gradient, and splits fused weights into their matrices. The roles are read from the
    model's structure, without a forward pass. The first update refuses weights that are trained
    already, which are for `finetune`. The numbers may be retuned in a later release.

    Args:
        steps: The number of updates, after which all rates are 0.
        lr_scale: Multiplies all rates, and lifts the refusal even if it is 1.
        warmup: A whole number of updates, or a share of the run. By default about 1% of it.
        cooldown: The same for the fall to 0. By default half of the run.
        weight_decay: That of the hidden layers. By default it follows from the width.
        hidden: Selects the layers that Muon trains, as `on=` would, in place of the usual ones.
    """
    with blamed("presets.pretrain"):
        rates.check(model, steps, lr_scale=lr_scale)
        steps, parameters = int(steps), collect(model)[0].parameters
        usual = max(steps // 100, min(steps // 10, 8)), (steps + 1) // 2
        shape = Shape.of(steps, warmup, cooldown, usual)
        found = sort(model, parameters, None if hidden is None else select(hidden))
        entries = _entries(found, shape, lr_scale or 1.0, weight_decay)
    if lr_scale is not None:
        return entries
    untrained = trained.precondition(model, parameters, found.layers)
    return [replace(each, precondition=untrained) if _is_rule(each) else each for each in entries]


def _is_rule(entry: Entry) -> TypeGuard[Transform]:
    return isinstance(entry, Transform) and entry.definition.stage is Stage.RULE


def _entries(
    found: Sorted, shape: Shape, lr_scale: float, weight_decay: float | None
) -> list[Entry]:
    steps = shape.steps
    if weight_decay is None:
        weight_decay = rounded(min(0.1, 20 / found.width))
    parameters, present = list(found.roles), set(found.roles.values())

    def on(*roles: Role) -> Selector:
        return patterns.selector([p for p in parameters if found.roles[p] in roles], parameters)

    def by_length(short: float, long: float) -> float:
        share = min(max(math.log(steps / _SHORT) / math.log(_LONG / _SHORT), 0), 1)
        return rounded(short * (long / short) ** share)

    def rate(peak: float) -> schedules.Schedule:
        return shape.rate(rounded(peak) * lr_scale)

    recipe: list[Entry] = [clip_norm(1.0)]
    for layout in dict.fromkeys(found.layouts.values()):
        alike = [p for p in parameters if found.layouts.get(p) == layout]
        recipe.append(view(**layout._asdict(), on=patterns.selector(alike, parameters)))
    if present & {Role.HIDDEN, Role.ADAPTER}:
        recipe.append(
            muon(
                lr=rate(by_length(0.042, 0.02)),
                momentum=rounded(1 - by_length(0.3, 0.05)),
                weight_decay=weight_decay,
                cautious_decay=True,
                coefficients="polar_express",
                normuon=0.95 if steps >= _NORMUON_FROM else None,
                on=on(Role.HIDDEN, Role.ADAPTER),
            )
        )
    if Role.ADAPTER in present:
        # Muon's usual factor would make the step of B grow as the root of width / rank.
        recipe.append(override(adjust_lr_fn="unscaled", on=on(Role.ADAPTER)))

    betas = rounded(1 - by_length(0.3, 0.1)), 0.95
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
