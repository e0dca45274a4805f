"""From what is in `.grad` to what the kernels read: dense, local, and summed over ties."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch

from gradweld.errors import RecipeError
from gradweld.launch import exchange
from gradweld.ranks import shards
from gradweld.step.fitness import check_gradient
from gradweld.step.marks import Gradients
from gradweld.step.roster import Roster
from gradweld.step.state import Slot


def densified(gradients: Gradients) -> Gradients:
    """The same list if every gradient has all its values in memory."""
    dense = [g if g is None else _dense(g) for g in gradients]
    return gradients if all(map(operator.is_, dense, gradients)) else dense


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.layout is not torch.strided:
        return gradient.detach().to_dense()
    # The backward pass of `sgn` gives a symbolic zero, which has no memory.
    return gradient.clone() if gradient._is_zerotensor() else gradient


def localised(roster: Roster, gradients: Gradients) -> list[Any]:
    """Each gradient's part on this rank, under its parameter's sharding."""
    specs = list(map(getattr, gradients, repeat("_spec"), repeat(None)))
    # FSDP2 uses the same objects in every step, so thousands of tensors need no second look.
    known = roster.fitting_specs
    if not (len(known) == len(specs) and all(map(operator.is_, specs, known))):
        slots = roster.slots
        if not all(map(_fits, specs, slots)):
            return [
                g if spec is None else shards.part_for(slot.tensor, g, slot.region)
                for slot, spec, g in zip(slots, specs, gradients, strict=True)
            ]
        roster.fitting_specs = specs
    return shards.locals_of(gradients)


def _fits(spec: Any, slot: Slot) -> bool:
    if spec is None:
        return True
    own = getattr(slot.tensor, "_spec", None)
    return own is not None and spec.placements == own.placements and spec.mesh is own.mesh


def tied(roster: Roster, gradients: Gradients) -> tuple[Gradients, RecipeError | None]:
    """Gives each copy of a tied weight the sum over all. The error is for all ranks to hear."""
    result, error = list(densified(gradients)), None
    for tie in roster.pipeline.ties:
        own = [gradient for n in tie.copies if (gradient := result[n]) is not None]
        total, equal = tie.summed(roster.peers.stages, roster.slots[tie.copies[0]].local, own)
        for number in tie.copies:
            result[number] = total
        if not equal:
            error = RecipeError(
                f"{' and '.join(tie.names)} are tied, but hold different values. Start every "
                "stage from the same weights"
            )
    return result, error


def withdraw(roster: Roster, unread: Gradients | None = None) -> None:
    """Tells the other ranks, which are about to wait for this one, that it refuses the step.

    `unread` are the gradients, if the collectives that reading them takes are still to come.
    """
    if roster.peers.alone:
        return
    if unread is not None:
        tied(roster, localised(roster, unread))
    exchange.withdraw(roster.peers, len(roster.slots))


def checksum(slots: Sequence[Slot], gradients: Gradients) -> float:
    """A number that replicas share if their gradients are synchronised, from a few of them."""
    whole = [g for s, g in zip(slots, gradients, strict=True) if g is not None and s.parts == 1]
    ends = densified(whole[:1] + whole[-2:])
    return sum(
        float(g.detach().flatten()[:4096].double().square().sum()) for g in ends if g is not None
    )


def check(slot: Slot, gradient: torch.Tensor) -> None:
    check_gradient(gradient, f"the gradient of {slot.name}")
    weight = slot.local
    if (gradient.shape, gradient.device) != (weight.shape, weight.device):
        raise RecipeError(
            f"{slot.name} is {tuple(weight.shape)} on {weight.device}, but its gradient is "
            f"{tuple(gradient.shape)} on {gradient.device}"
        )
    if weight.ndim != slot.signature.ndim:
        raise RecipeError(f"{slot.name} changed its number of dimensions. Build a new optimizer")
