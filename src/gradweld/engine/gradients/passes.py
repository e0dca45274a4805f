"""The units in which one window's backward passes leave gradients, whoever owns the parameters."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from gradweld.interop import torch_private
from gradweld.interop.tensors import dtensor
from gradweld.params.table import ParamTable
from gradweld.runtime.scaling import GradientScale

# Puts the passes and the steps of all optimizers in one order.
clock = itertools.count(1)


class Passes:
    """One window's loss scale and weight. Other optimizers may need them after it has ended."""

    def __init__(self, table: ParamTable, loss_scale: float, weight: Any) -> None:
        # Not the table itself, which would keep a dropped optimizer's state in memory.
        self.progress, self.settings, self.topology = table.progress, table.settings, table.topology
        self.loss_scale = loss_scale
        # This rank's weight so far.
        self.weight = weight
        # The scale of all replicas, once a step or `unscale()` has exchanged it.
        self.exchanged: GradientScale | None = None
        # The parameters of the optimizer whose window it is, until the window ends.
        self.waiting: list[torch.Tensor] = table.tensors
        # When the last pass began, by `clock`.
        self.last_began = 0
        self.has_overflowed = False
        # The last pass has no weight yet, and another optimizer has already used its gradients.
        self.is_unweighted = self.was_used_unweighted = False

    @property
    def mean_weight(self) -> Any:
        return None if self.exchanged is None else self.exchanged.weight

    def overflowed(self) -> None:
        """Another optimizer has found a gradient of these passes that is not finite."""
        self.has_overflowed = True
        self.progress.back_off(self.settings.dynamic, self.loss_scale)

    def factor(self, weight: Any, loss_scale: float, average: bool) -> Any:
        """What makes gradients true that have this loss scale and this mean weight per replica."""
        scale = GradientScale(weight, loss_scale, scaled=True, needs_weight=False, arrived=True)
        return scale.factors(average, self.topology.averaged_over)[0]


def is_one(weight: Any) -> bool:
    """Whether the weight changes nothing. One on a device is not looked at, as that would wait."""
    return weight is None or (isinstance(weight, float) and weight == 1)


def multiply(tensors: Iterable[torch.Tensor], factor: Any) -> None:
    """Multiplies the gradients of these parameters."""
    if is_one(factor):
        return
    # By address, since autograd may give two parameters views of one gradient.
    parts: dict[tuple[Any, ...], torch.Tensor] = {}
    for tensor in tensors:
        if (gradient := tensor.grad) is None:
            continue
        if gradient.requires_grad or gradient.layout is not torch.strided:
            # After create_graph=True the graph must lead to the product, and sparse gradients
            # may share their values.
            with torch.enable_grad():
                tensor.grad = gradient * _beside(factor, gradient)
        else:
            part = dtensor.local(gradient)
            # Views of one of DDP's buckets share a version counter, so the rest would look edited.
            part = part.data if torch_private.is_view(part) else part
            parts[part.device, part.data_ptr() or id(part), part.numel()] = part
    if isinstance(factor, torch.Tensor):
        for part in parts.values():
            part.mul_(_beside(factor, part))
    elif parts:
        torch_private.foreach("mul_")(list(parts.values()), factor)


def _beside(factor: Any, gradient: torch.Tensor) -> Any:
    return factor.to(gradient.device) if isinstance(factor, torch.Tensor) else factor
