"""The part of Trainer that weights each micro-batch by its share of the window."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer_utils import unwrap_peft_model

from gradweld.engine.gradients.weights import scaled as scaled_loss
from gradweld.integrations import _labels, _shares
from gradweld.integrations._adapter import Adapter, changed
from gradweld.integrations._shares import LABELS, ROWS, Items, Share, Stock
from gradweld.integrations.accelerate import _Prepared

# The loss is a mean over what `weight=` or its model is known to count, the subclass has made it a
# share of the window, or its graph must tell.
_MEAN, _SHARE, _UNKNOWN = "mean", "share", "unknown"


@dataclass
class _Window:
    size: int = 1
    # Trainer's `num_items_in_batch`.
    count: Any = None
    # By the id of each batch that was fetched.
    items: dict[int, Items] = field(default_factory=dict)
    # The counts of all its micro-batches: this rank's, and their mean over the ranks.
    own: Tensor | None = None
    totals: Tensor | None = None
    # The ids of the batches that are still to run. None once others have come in their place.
    coming: list[int] | None = None
    # The batch whose weight the optimizer was given last.
    declared: Any = None


@dataclass
class _Pass:
    """The micro-batch that is running."""

    batch: Any
    # The window's weight, as a mean over the ranks, and this rank's if it is sure to come.
    total: Any
    planned: Any
    # Gives the weight of a loss, and the factor that makes it a mean over that weight.
    weigh: Callable[[Tensor], tuple[Tensor, Tensor | float]]
    # What it gave last.
    weighed: tuple[Tensor, Tensor | float] | None = None


class WeightingTrainer(transformers.Trainer):
    model: Any
    optimizer: Any

    def __init__(
        self,
        *args: Any,
        weight: Callable[[Mapping[str, Any]], float | Tensor] | None = None,
        **kwargs: Any,
    ) -> None:
        self._weight, self._window = weight, _Window()
        self._pass: _Pass | None = None
        super().__init__(*args, **kwargs)
        self._start_weighting()

    @property
    def _adapter(self) -> Adapter | None:
        """None before the optimizer is built, and for one that is not gradweld's."""
        return self.optimizer.adapter if isinstance(self.optimizer, _Prepared) else None

    def _bare_model(self) -> nn.Module:
        model: nn.Module = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return model

    def _start_weighting(self) -> None:
        """Call it before each run, which may have a new model and a new accelerator."""
        self.accelerator.backward = self._backward
        model = unwrap_peft_model(self._bare_model())  # type: ignore[no-untyped-call]
        steps = self.compute_loss, super().training_step, super().get_batch_samples
        is_stock = all(map(_labels.is_from_transformers, (*steps, self._get_num_items_in_batch)))
        is_stock = is_stock and self.compute_loss_func is None
        is_smoothed = is_stock and self.label_smoother is not None
        # Trainer counts by this too, for the loss of an evaluation.
        by_trainer = getattr(self, "_loss_shifts_labels", False)
        self._loss_shifts_labels = _labels.predicts_next_label(model, by_trainer)
        if is_smoothed:
            self._loss_shifts_labels = _labels.is_shifted_by_smoother(model)
        self._counts_labels = is_smoothed or _labels.takes_mean_over_labels(model)
        if self._weight is None and getattr(self, "loss_is_scaled_for_ga", None) is True:
            self._loss_kind = _SHARE
        else:
            is_known = self._weight is not None or (is_stock and self._counts_labels)
            self._loss_kind = _MEAN if is_known else _UNKNOWN

    def _number(self, value: float | Tensor) -> Tensor:
        device = self.args.device
        dtype = torch.float32 if device.type == "mps" else torch.float64
        if isinstance(value, Tensor):
            return value.detach().to(device, dtype, non_blocking=device.type == "cuda").reshape(())
        # Unlike a copy from the host, this does not wait for the device.
        return torch.full((), value, dtype=dtype, device=device)

    def _items(self, batch: Any) -> Items:
        names, shifted = self.label_names, self._loss_shifts_labels
        rows = _labels.rows(batch, names)
        if self._weight is not None or self._loss_kind is _SHARE:
            counts = [1 if self._weight is None else self._weight(batch)] * 3
        else:
            counts = [*(_labels.count(batch, names, s) for s in (shifted, not shifted)), rows]
        vector = torch.stack([self._number(count) for count in counts])
        return Items(vector, rows, _labels.has_one_for_each_row(batch, names))

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        """Fetches a window's micro-batches, and counts their items."""
        batches, count = super().get_batch_samples(*args, **kwargs)
        if batches:
            items = {id(batch): self._items(batch) for batch in batches}
            own = torch.stack([items[id(batch)].counts for batch in batches]).sum(0)
            totals = self.accelerator.reduce(own, "mean")
            self._window = _Window(len(batches), count, items, own, totals)
            # A subclass that comes first may change a batch, or run it twice.
            if getattr(self.training_step, "__func__", None) is WeightingTrainer.training_step:
                self._window.coming = list(map(id, batches))
        return batches, count

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        """Runs one micro-batch, and gives its share of the window's mean loss."""
        window, count = self._window, num_items_in_batch
        if not window.coming or window.coming.pop(0) != id(inputs):
            window.coming = None
        elif window.declared is inputs:
            # A loader may give the same object again.
            window.declared = None
        # A subclass that has put in a count of its own wants the loss divided by that.
        has_own_count = count is not window.count and self._weight is None
        with ExitStack() as stack:
            if self._loss_kind is _MEAN and not has_own_count:
                weight = self._items(inputs).counts[LABELS]
                own = None if window.own is None else window.own[LABELS]
                running = _Pass(inputs, self._total(LABELS), own, lambda _: (weight, 1.0))
                # Trainer now sees a window of one micro-batch on one process.
                stack.enter_context(changed(self, "current_gradient_accumulation_steps", 1))
                stack.enter_context(changed(self.args, "average_tokens_across_devices", False))
                # Some models divide their sum by this count, and others take it and return a mean
                # all the same. With the micro-batch's own count, the two agree.
                count = None if count is None else _or_one(weight).float()
            else:
                running = self._by_evidence(inputs, count)
            stack.enter_context(changed(self, "_pass", running))
            loss = super().training_step(model, inputs, count)
        weight, factor = running.weighed or running.weigh(loss)
        share: Tensor = loss.reshape(()).to(weight.device) * (factor * weight / running.total)
        # The mean over no items may be NaN.
        return share.where(weight > 0, 0.0).to(loss.dtype)

    def _total(self, place: int) -> Tensor:
        totals = self._window.totals
        return self._number(1) if totals is None else _or_one(totals[place])

    def _by_evidence(self, batch: Any, count: Any) -> _Pass:
        """The loss comes as under the stock Trainer, whose result is the one to fall back on."""
        window, ranks = self._window, self.accelerator.num_processes
        items, total = (
            window.items.get(id(batch)),
            self._total(LABELS if self._counts_labels else ROWS),
        )
        if (expects_share := getattr(self, "loss_is_scaled_for_ga", None)) is None:
            is_counted = self.model_accepts_loss_kwargs and count is not None
            expects_share = is_counted or self.compute_loss_func is not None
        stock = Stock(
            window.size,
            self.args.gradient_accumulation_steps,
            expects_share,
            None if count is None else self._number(count),
            ranks if self.args.average_tokens_across_devices else 1,
            ranks,
        )

        def weigh(loss: Tensor) -> tuple[Tensor, Tensor | float]:
            share: Share = _shares.as_in_stock(window.size)
            if items is not None and window.totals is not None and self._loss_kind is _UNKNOWN:
                share = _shares.share_of(loss, items, window.totals, stock)
            return share.portion * total, share.factor

        return _Pass(batch, total, total, weigh)

    def _reads_gradients(self) -> bool:
        """Whether anything but the optimizer looks at `.grad` after the window."""
        raise NotImplementedError

    def _backward(self, loss: Tensor, **options: Any) -> None:
        """Takes the place of `accelerator.backward`, so that a subclass's calls arrive here too."""
        adapter, window, running = self._adapter, self._window, self._pass
        if running is None:
            # A subclass has replaced `training_step`, and has divided the loss itself.
            if adapter is None:
                type(self.accelerator).backward(self.accelerator, loss, **options)
            else:
                scaled = adapter.optimizer.scale(loss) if adapter.scales_loss else loss
                scaled.backward(**options)  # type: ignore[no-untyped-call]
            return
        weight, factor = running.weighed = running.weigh(loss)
        if adapter is None:
            share = scaled_loss(loss, factor * weight / running.total)
            type(self.accelerator).backward(self.accelerator, share, **options)
            return
        # A further loss of the same micro-batch adds to the gradient, and not to the weight.
        adds_weight, window.declared = window.declared is not running.batch, running.batch
        plan = None if window.coming is None else (running.planned, window.size)
        known = {"plan": plan, "is_last": self.accelerator.sync_gradients}
        known["is_only"] = window.size == 1 and not self._reads_gradients()
        if isinstance(factor, Tensor) or factor != 1:
            loss = scaled_loss(loss, factor)
        adapter.backward(loss, weight, adds_weight=adds_weight, **known, **options)


def _or_one(weight: Tensor) -> Tensor:
    return weight.where(weight > 0, 1.0)
