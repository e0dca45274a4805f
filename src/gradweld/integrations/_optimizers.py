"""All the optimizers of one trainer, whose backward pass does not say which of them it is for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradweld.engine.gradients.leaves import below
from gradweld.errors import RecipeError
from gradweld.integrations import _clipping
from gradweld.integrations._adapter import Adapter, tensors_of


class Optimizers:
    def __init__(
        self, adapters: Sequence[Adapter], others: Sequence[torch.optim.Optimizer] = ()
    ) -> None:
        self.adapters = adapters
        # Those that are not gradweld's. A pass that reaches them leaves them the true gradient.
        self.others = others

    @property
    def is_single(self) -> bool:
        return len(self.adapters) == 1 and not self.others

    def check_owned(self, trainable: Iterable[Tensor] | None = None) -> None:
        """Refuses a run that would train nothing. `trainable` has the model's parameters."""
        optimizers = [*(adapter.optimizer for adapter in self.adapters), *self.others]
        owned = {t for optimizer in optimizers for t in tensors_of(optimizer) if t.requires_grad}
        if not owned or (trainable is not None and owned.isdisjoint(trainable)):
            raise RecipeError(
                "the optimizer owns none of the trainable parameters, so nothing would be "
                "updated. Build it after peft or other code has changed the model. Trainer does "
                "that if it is given recipe= in place of optimizers="
            )

    def replace_scaler(self, scaler: Any, setting: str) -> None:
        for adapter in self.adapters:
            adapter.replace_scaler(scaler, setting)

    def join(self, models: Iterable[nn.Module]) -> None:
        models = list(models)
        for adapter in self.adapters:
            adapter.join(models)

    def for_loss(self, loss: Tensor) -> Adapter | None:
        """The optimizer that should run this backward pass. None if it reaches only `others`."""
        if self.is_single:
            return self.adapters[0]
        found, in_python = below([loss])
        leaves = set(found)
        reached = [adapter for adapter in self.adapters if not leaves.isdisjoint(adapter.leaves())]
        # A window stays with the optimizer that began it.
        for adapter in self.adapters:
            if any(each is adapter or each.is_reached_by(adapter) for each in reached):
                if adapter.is_in_window:
                    return adapter
        if not reached and in_python:
            if all(leaves.isdisjoint(tensors_of(other)) for other in self.others):
                raise RecipeError(
                    "cannot tell which optimizer this loss is for, as its graph shows none of "
                    "their parameters. If it is checkpointed, pass use_reentrant=False"
                )
        # A generator's loss also reaches the critic, which may still hold its last gradients.
        return min(reached, key=lambda adapter: adapter.has_gradients, default=None)

    def check_plain(self, is_weighted: bool) -> None:
        """Raises unless `loss.backward()` will do for a loss that reaches no `gw.Optimizer`."""
        if is_weighted or any(adapter.scales_loss for adapter in self.adapters):
            raise RecipeError(
                "this loss reaches no gw.Optimizer, which a weight or a loss scale needs. Give "
                "its parameters to one, such as gw.optim.AdamW in place of torch.optim.AdamW"
            )

    def complete_windows(self) -> None:
        """Call it when no more passes are coming, as the last may have been left out."""
        for adapter in self.adapters:
            adapter.engine.complete_window()

    def unscale(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Takes the loss scale off the gradients of these parameters, or off those of all."""
        wanted = None if tensors is None else set(tensors)
        for adapter in self.adapters:
            is_wanted = wanted is None or not wanted.isdisjoint(tensors_of(adapter.optimizer))
            if is_wanted and (self.is_single or adapter.is_in_window):
                adapter.optimizer.unscale()

    def check_clip(self, parameters: Iterable[Tensor], setting: str) -> None:
        clipped = set(parameters)
        for adapter in self.adapters:
            if self.is_single or not clipped.isdisjoint(tensors_of(adapter.optimizer)):
                adapter.check_clip(setting)

    def clip_norm(self, parameters: Iterable[Tensor], limit: float, order: float = 2) -> Tensor:
        """torch's `clip_grad_norm_`, of the gradient that the window stands for."""
        with self._editing(parameters := list(parameters)) as unit:
            return _clipping.clip_norm(parameters, limit, order, unit)

    def clip_value(self, parameters: Iterable[Tensor], limit: float) -> None:
        """torch's `clip_grad_value_`, of the gradient that the window stands for."""
        with self._editing(parameters := list(parameters)) as unit:
            _clipping.clip_value(parameters, limit, unit)

    @contextmanager
    def _editing(self, parameters: Sequence[Tensor]) -> Iterator[Any]:
        """Gives the ratio of `.grad` to the true gradient."""
        window, own = self.adapters[0].engine.window, set(tensors_of(self.adapters[0].optimizer))
        present = [parameter for parameter in parameters if parameter.grad is not None]
        # One loss scale can stay on, which saves a sweep and is right for fp16 gradients too.
        stays = self.is_single and own.issuperset(present)
        for adapter in self.adapters:
            is_scaled = adapter.is_in_window and adapter.engine.window.carried_scale != 1
            if is_scaled and not (stays or set(present).isdisjoint(tensors_of(adapter.optimizer))):
                adapter.optimizer.unscale()
        with torch.no_grad():
            yield window.unit() if stays else 1.0
        # The loop may go on with this window, as it may in torch.
        for adapter in self.adapters:
            adapter.engine.window.accept_edits()

    @contextmanager
    def averaged(self, wanted: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for adapter in self.adapters:
                stack.enter_context(adapter.averaged(wanted))
            yield

    def scalars(self) -> dict[str, float]:
        """The reports, for a logger. Those of several optimizers are numbered."""
        several = len(self.adapters) > 1
        return {
            f"gradweld/{f'{number}/' * several}{key}": value
            for number, adapter in enumerate(self.adapters)
            for key, value in adapter.optimizer.report.scalars().items()
        }
