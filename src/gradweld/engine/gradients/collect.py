"""From what is in `.grad` to what the kernels read: this rank's part, summed over tied copies."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from gradweld.engine.gradients import sweeps
from gradweld.errors import RecipeError
from gradweld.interop import torch_private
from gradweld.interop.tensors import checks, dtensor
from gradweld.interop.tensors.sparse import dense
from gradweld.params.memory import Gradients
from gradweld.params.param import TrainedParam
from gradweld.params.table import ParamTable
from gradweld.params.team import Team

_UNEQUAL = "{} are tied, but hold different values. Start every stage from the same weights"


def local_sums(
    table: ParamTable, team: Team, gradients: Gradients, shared: bool = False
) -> Gradients:
    """Every rank must call this, since it may take collectives.

    `shared` says that `share_ties` has given each copy of a tied weight the sum already.
    """
    if table.sharded:
        gradients = table.local_parts(gradients)
    if table.has_split:
        gradients = _own_rows_of_all(table, gradients)
    return _summed_over_ties(table, team, gradients, shared) if team.pipeline.ties else gradients


def share_ties(table: ParamTable, team: Team) -> None:
    """Puts the sum over all copies of a tied weight into the `.grad` of each."""
    sums = local_sums(table, team, [tensor.grad for tensor in table.tensors])
    for number in (number for tie in team.pipeline.ties for number in tie.copies):
        if sums[number] is not None:
            param = table.params[number]
            total = dtensor.like(param.distributed, sums[number].to(param.tensor.dtype, copy=True))
            param.tensor.grad = dtensor.whole(total) if param.is_split else total


class Overflows(NamedTuple):
    # The parameters that had a gradient, and for each 1, or NaN if it was not finite.
    numbers: list[int]
    marks: torch.Tensor


def overflows(gradients: Gradients) -> Overflows | None:
    """None if the host can tell without waiting that all are finite."""
    present = {number: g for number, g in enumerate(gradients) if g is not None}
    if not present:
        return None
    marks = sweeps.sizes(list(present.values())) * 0 + 1
    return None if marks.is_cpu and marks.isfinite().all() else Overflows(list(present), marks)


def with_overflow(gradients: Gradients, seen: Overflows) -> Gradients:
    """Shows the guard an overflow that an edit may have hidden, in a copy of one gradient."""
    present = {n: g for n, g in enumerate(gradients) if g is not None and g.numel()}
    if not present:
        return gradients
    # The guard then names that parameter, so it is the one that overflowed if the host knows which.
    culprit = seen.numbers[-1 - int(seen.marks.flip(0).argmax())] if seen.marks.is_cpu else -1
    if culprit not in present:
        culprit = min(reversed(present), key=lambda number: present[number].numel())
    marked = present[culprit].detach() * seen.marks.prod().to(present[culprit].device)
    return [marked if number == culprit else g for number, g in enumerate(gradients)]


def _own_rows_of_all(table: ParamTable, gradients: Gradients) -> Gradients:
    """Without a call of ours for each, in the usual step in which all are plain and are split."""
    formats = [param.format for param in table.params]
    if all(
        format is not None
        and param.is_split
        and type(g) is torch.Tensor
        and g.layout is torch.strided
        and g.shape == format.placement.shape
        for param, format, g in zip(table.params, formats, gradients, strict=True)
    ):
        placements = [format.placement for format in formats if format]
        # It fails on a gradient whose memory was freed, which `_own_rows` refuses by name.
        with torch.no_grad(), suppress(RuntimeError):
            pairs = zip(gradients, placements, strict=True)
            return [g.narrow(0, own.offsets[0], own.sizes[0]) for g, own in pairs]
    return list(map(_own_rows, table.params, gradients))


def _own_rows(param: TrainedParam, gradient: Any) -> Any:
    if gradient is None or not param.is_split:
        return gradient
    placement = (param.format or param).placement
    rows = 0, placement.offsets[0], placement.sizes[0]
    if gradient.shape != placement.shape:
        raise RecipeError(f"the gradient of {param.name} has shape {tuple(gradient.shape)}")
    if gradient.is_sparse:
        return gradient.detach().narrow_copy(*rows)
    checks.check_gradient(gradient := dense(gradient), f"the gradient of {param.name}")
    return gradient.detach().narrow(*rows)


def _summed_over_ties(
    table: ParamTable, team: Team, gradients: Gradients, shared: bool
) -> Gradients:
    """Gives each copy of a tied weight the sum of the gradients of all."""
    result, errors = list(gradients), list[BaseException]()
    for tie in team.pipeline.ties:
        weight, own = table.params[tie.copies[0]].local, []
        try:
            own = [
                _summable(table.params[n], g) for n in tie.copies if (g := result[n]) is not None
            ]
        except BaseException as error:
            errors.append(error)
        total, equal = tie.summed(team.topology.stages, weight, own, mean=shared)
        for number in tie.copies:
            result[number] = total
        if not equal:
            errors.append(RecipeError(_UNEQUAL.format(" and ".join(tie.names))))
    # Only now, since other stages are waiting in the transfers of all the ties.
    if errors:
        raise errors[0]
    return result


def _summable(param: TrainedParam, gradient: torch.Tensor) -> torch.Tensor:
    gradient = dense(gradient)
    checks.check_gradient(gradient, f"the gradient of {param.name}")
    if gradient.shape != param.local.shape:
        raise RecipeError(f"the gradient of {param.name} has shape {tuple(gradient.shape)}")
    return gradient


def checksum(gradients: Gradients, replicated: Sequence[int]) -> Any:
    """A number that replicas share if their gradients are synchronised, from a few of them.

    It is a tensor, so that the host need not wait for it.
    """
    whole = [gradients[number] for number in replicated if gradients[number] is not None]
    chosen = (
        torch_private.uncoalesced_values(g) if g.is_sparse else g for g in whole[:1] + whole[-2:]
    )
    if not (samples := [gradient.detach().flatten()[:4096] for gradient in chosen]):
        return 0.0
    device = "cpu" if samples[0].is_mps else samples[0].device
    return torch.cat([sample.to(device) for sample in samples]).double().square().sum()
