"""Choosing an average's width after training, from snapshots of `gw.power_ema`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradweld.engine.averages import averaging
from gradweld.engine.unwrap import engine_of
from gradweld.errors import RecipeError
from gradweld.interop.tensors import dtensor
from gradweld.optimizer import Optimizer
from gradweld.transforms.average import WIDTHS, PowerAverage, exponent

__all__ = ["coefficients", "mix", "snapshot"]

_FORMAT = 1


def snapshot(opt: Optimizer) -> dict[str, Any]:
    """Copies each `gw.power_ema` of the recipe to the CPU, whole, for `torch.save` and `mix`.

    On several ranks, every rank must call it.
    """
    engine = engine_of(opt)
    engine.refuse_saving("posthoc.snapshot()")
    widths: dict[str | None, set[float | None]] = {}
    for transform in engine.table.recipe.averages.values():
        is_power = isinstance(transform.definition, PowerAverage)
        width = transform.arguments["width"] if is_power else None
        widths.setdefault(transform.arguments["name"], set()).add(width)
    widths = {name: own for name, own in widths.items() if own != {None}}
    if not widths:
        raise RecipeError(
            'the recipe has no power_ema. Add gw.power_ema(0.05, name="short") and '
            'gw.power_ema(0.1, name="long")'
        )
    for name in (name for name, own in widths.items() if len(own) > 1):
        raise RecipeError(f"the average named {name!r} has several widths. Give each its own name")
    if not (updates := opt.report.updates):
        raise RecipeError("there is nothing to take a snapshot of before the first update")
    averages = [
        {"width": width, "weights": _on_cpu(averaging.model_state(engine, name, wide=True))}
        for name, (width,) in widths.items()
    ]
    return {"format": _FORMAT, "updates": updates, "averages": averages}


def mix(
    snapshots: Iterable[Mapping[str, Any] | str | os.PathLike[str]],
    width: float,
    updates: int | None = None,
) -> dict[str, Any]:
    """The model's state dict as `gw.power_ema(width)` would have had it, as nearly as it can be.

    `snapshots` are results of `snapshot`, or files that hold one each, in any order. `updates` is
    the point of the run, by default that of the last snapshot. The sums are in fp64.

    Files are mapped, and not read at once. More snapshots give a closer fit. Some shares are
    negative; where that would make a running variance negative, it gets the least of the snapshots'
    instead.
    """
    if isinstance(snapshots, Mapping | str | os.PathLike):
        raise RecipeError("mix takes a list of snapshots or of their files")
    # By (updates, width), so that a snapshot that a resumed run has repeated counts once.
    kept = {
        (each["updates"], average["width"]): average["weights"]
        for each in map(_opened, snapshots)
        for average in each["averages"]
    }
    if not kept:
        raise RecipeError("mix got no snapshots")
    times = sorted({time for time, _ in kept})
    if updates is not None and not times[0] <= updates <= times[-1]:
        raise RecipeError(f"the snapshots span updates {times[0]} to {times[-1]}; got {updates}")
    updates = updates or times[-1]
    shares = coefficients(list(kept), width, updates)
    _check_alike(kept)
    latest = kept[max(key for key in kept if key[0] <= updates)]
    mixed = {}
    for key, value in latest.items():
        values = [each[key] for each in kept.values()]
        mixed[key] = _mixed(values, shares, value)
        if key.endswith("running_var"):
            # Some shares are negative, which a variance must not become.
            mixed[key] = mixed[key].where(mixed[key] > 0, torch.stack(values).amin(0))
    return mixed


def coefficients(averages: Sequence[tuple[int, float]], width: float, updates: int) -> list[float]:
    """The share that `mix` gives each of these averages, which are pairs (updates, width).

    They are the least-squares fit of the wanted average's profile, scaled to a sum of 1.
    """
    for time, each in (*averages, (updates, width)):
        if not isinstance(each, int | float | np.floating) or each not in WIDTHS:
            raise RecipeError(f"a width must be a number in {WIDTHS}; got {each!r}")
        if not time >= 1:
            raise RecipeError(f"an average needs at least 1 update; got {time!r}")
    times, widths = np.array([*averages, (updates, width)], np.float64).T
    powers = exponent(widths)
    # The inner product of each two profiles, of which the later one's exponent is `power`.
    early, late = np.minimum.outer(times, times), np.maximum.outer(times, times)
    power = np.where(np.less.outer(times, times), powers, powers[:, None])
    products = np.outer(powers + 1, powers + 1) * (early / late) ** power
    products /= (np.add.outer(powers, powers) + 1) * late
    shares = np.linalg.lstsq(products[:-1, :-1], products[:-1, -1], rcond=None)[0]
    return (shares / shares.sum()).tolist()  # type: ignore[no-any-return]


def _on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: dtensor.whole(value).cpu() if isinstance(value, torch.Tensor) else value
        for key, value in state.items()
    }


def _opened(given: Any) -> Mapping[str, Any]:
    is_file = isinstance(given, str | os.PathLike)
    # Mapped, so that all the files together need not fit in memory.
    found = torch.load(given, "cpu", weights_only=True, mmap=True) if is_file else given
    if not isinstance(found, Mapping) or found.get("format") != _FORMAT or "averages" not in found:
        what = os.fspath(given) if is_file else f"this {type(given).__name__}"
        raise RecipeError(f"{what} is not a result of gw.posthoc.snapshot")
    return found


def _check_alike(kept: Mapping[tuple[int, float], Mapping[str, Any]]) -> None:
    (first, ours), *others = kept.items()
    for (time, _), theirs in others:
        for key in {**ours, **theirs}:
            shapes = {getattr(each.get(key), "shape", key in each) for each in (ours, theirs)}
            if len(shapes) > 1:
                raise RecipeError(
                    f"the snapshots of updates {first[0]} and {time} are of different models: "
                    f"they differ in {key}"
                )


def _mixed(values: Sequence[Any], shares: Sequence[float], latest: Any) -> Any:
    if not isinstance(latest, torch.Tensor):
        return latest
    if not (latest.is_floating_point() or latest.is_complex()):
        return latest.clone()
    # Of the differences, so that a frozen weight stays exactly as it is.
    base = latest.to(torch.promote_types(latest.dtype, torch.float64))
    change = torch.zeros_like(base)
    for value, share in zip(values, shares, strict=True):
        change.add_(value.to(base.dtype) - base, alpha=share)
    # A mask holds -inf.
    return torch.where(base.isfinite(), base + change, base).to(latest.dtype)
