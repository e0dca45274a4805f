"""gradweld under PyTorch Lightning."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any

from torch import Tensor

from gradweld.errors import RecipeError
from gradweld.integrations._adapter import Adapter, missing, tensors_of
from gradweld.integrations._optimizers import Optimizers

try:
    import lightning.pytorch as pl
    from lightning.pytorch.strategies import ModelParallelStrategy
except ModuleNotFoundError as error:
    raise missing("lightning", error) from error

from gradweld.integrations._fit import Fit

__all__ = ["LightningModule"]

# In a checkpoint whose "state_dict" has the averaged weights, the key of the live ones.
_LIVE = "gradweld_live_weights"


class LightningModule(pl.LightningModule):
    """`lightning.LightningModule` whose `configure_optimizers` returns `gw.Optimizer`s.

    `training_step` returns `self.weighted(loss, n)`, or gives it to `manual_backward`. A scheduler
    waits out a skipped step, and the report is logged under `gradweld/`.
    """

    use_averaged: bool = True
    """Evaluate with the averaged weights, if the recipe keeps any, and put them in a checkpoint's
    "state_dict". The live ones are saved beside them, for resuming. Weights that were loaded or
    edited after the last update stay."""

    load_options: Mapping[str, bool] = MappingProxyType({})
    """`strict` and `hyperparameters`, for the optimizers' `load_state_dict` when a fit resumes."""

    _declared: tuple[float | Tensor, bool] | None = None

    def weighted(self, loss: Tensor, weight: float | Tensor, summed: bool = False) -> Tensor:
        """Declares that this batch's loss is the mean over `weight` items, or their sum.

        It returns `loss`. Without this call a batch has weight 1, and the gradients of
        `manual_backward` add up as they do in Lightning. So does a further loss of the batch.
        """
        self._declared = weight, summed
        return loss

    def configure_callbacks(self) -> list[pl.Callback]:
        """An override must include `super().configure_callbacks()` in its list."""
        return [] if _Hooks.of(self) else [_Hooks()]

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Runs the optimizer's backward pass, with the weight given to `weighted`."""
        fit, declared, self._declared = self._fit(), self._declared, None
        adapter = fit.for_loss(loss)
        if adapter is None:
            fit.optimizers.check_plain(declared is not None)
        is_plain = declared is None and not self.automatic_optimization
        if adapter is None or (is_plain and not adapter.continues(fit.batch)):
            scaled = adapter.optimizer.scale(loss) if adapter and adapter.scales_loss else loss
            super().backward(scaled, *args, **kwargs)
            return
        if args or kwargs.keys() - {"retain_graph", "create_graph", "inputs"}:
            raise RecipeError(
                "gradweld's backward pass takes the loss, the keywords retain_graph, create_graph "
                "and inputs, and no other argument"
            )
        # Lightning has divided by the size of a full window, whatever arrives in this one.
        loss = loss * self.trainer.accumulate_grad_batches
        fit.backward(adapter, loss, *declared or (None, False), **kwargs)

    def clip_gradients(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Lightning's clipping, for a recipe that does not clip."""
        limit = self.trainer.gradient_clip_val if gradient_clip_val is None else gradient_clip_val
        if not limit or limit < 0:
            return
        optimizers, parameters = self._fit().optimizers, tensors_of(optimizer)
        optimizers.check_clip(parameters, f"gradient_clip_val={limit}")
        algorithm = gradient_clip_algorithm or self.trainer.gradient_clip_algorithm or "norm"
        if algorithm not in ("norm", "value"):
            raise RecipeError(f'the clip algorithm is "norm" or "value"; got {algorithm!r}')
        clip = optimizers.clip_norm if algorithm == "norm" else optimizers.clip_value
        clip(parameters, limit)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        """Steps a scheduler. One that counts steps waits out a step that made no update."""
        configs = self.trainer.lr_scheduler_configs
        by_step = any(c.scheduler is scheduler and c.interval == "step" for c in configs)
        if not by_step or self._fit().optimizers.adapters[0].optimizer.report.updated:
            super().lr_scheduler_step(scheduler, metric)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Puts the averaged weights in the checkpoint, if `use_averaged` is set."""
        # Callbacks are not shown a checkpoint that holds only weights.
        if hooks := _Hooks.of(self):
            hooks.on_save_checkpoint(self.trainer, self, checkpoint)

    def _fit(self) -> Fit:
        if (fit := Fit.of(self.trainer)) is None:
            raise RecipeError(
                f"{type(self).__name__}.configure_callbacks must keep gradweld's callback. "
                "Return [*super().configure_callbacks(), ...]"
            )
        return fit


class _Hooks(pl.Callback):
    """The rest is a callback, as users override a module's hooks without `super()`, and as the
    live weights must be back before `ModelCheckpoint` saves."""

    def __init__(self) -> None:
        # The last fit, for as long as its optimizers' averages belong to its module's weights.
        self._fit: Fit | None = None
        self._swap = ExitStack()

    @staticmethod
    def of(module: LightningModule) -> _Hooks | None:
        callbacks = getattr(module._trainer, "callbacks", ())
        return next((callback for callback in callbacks if isinstance(callback, _Hooks)), None)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            Fit.detach(trainer)
            is_ours = isinstance(pl_module, LightningModule)
            self._fit = Fit(trainer, pl_module) if is_ours else None
        else:
            for adapter in self._adapters():
                adapter.edits.look()

    def _adapters(self) -> Sequence[Adapter]:
        return self._fit.optimizers.adapters if self._fit and self._fit.has_started else ()

    def on_train_end(self, *_: Any) -> None:
        for adapter in self._adapters():
            adapter.end_run()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._swap.close()
        self.on_train_end()

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        Fit.detach(trainer)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fit:
            self._fit.start()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit:
            self._fit.has_stepped = False
            # A step that is shared with validation may have left a weight behind.
            pl_module._declared = None

    def on_after_backward(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if self._fit and pl_module._declared is not None:
            raise RecipeError(
                f"{type(pl_module).__name__}.backward has dropped the batch's weight. "
                "Call super().backward(loss) in place of loss.backward()"
            )

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # On a GPU, reading the report waits for the step.
        if self._fit and self._fit.has_stepped and trainer._logger_connector.should_update_logs:
            pl_module.log_dict(self._fit.optimizers.scalars())

    def _averaging(self, pl_module: Any) -> Optimizers | None:
        fit = self._fit
        if fit and fit.module is pl_module and fit.has_started and pl_module.use_averaged:
            if any(adapter.evaluated for adapter in fit.optimizers.adapters):
                return fit.optimizers
        return None

    def on_validation_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if trainer.state.fn != "fit" and trainer.ckpt_path is not None:
            # The average of an earlier fit is not that of the weights just loaded.
            self._fit = None
        for adapter in self._adapters() if trainer.state.fn != "fit" else ():
            # Since `setup`, DDP has written each weight's own values into it.
            adapter.edits.accept()
        if optimizers := self._averaging(pl_module):
            self._swap.enter_context(optimizers.averaged(True))

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        self._swap.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        for adapter in self._adapters() if "optimizer_states" in checkpoint else ():
            if adapter.optimizer in trainer.optimizers:
                states = checkpoint["optimizer_states"]
                place = trainer.optimizers.index(adapter.optimizer)
                states[place] = adapter.whole(states[place])
        if _LIVE in checkpoint or not (optimizers := self._averaging(pl_module)):
            return
        can_resume, weights = "optimizer_states" in checkpoint, checkpoint["state_dict"]
        # This strategy has no place for a second set of sharded weights.
        if can_resume and isinstance(trainer.strategy, ModelParallelStrategy):
            return
        with optimizers.averaged(True):
            # A weight that is only frozen for now may have an average, and so may a buffer.
            changing = {t for each in optimizers.adapters for t in tensors_of(each.optimizer)}
            changing.update(pl_module.buffers())
            tensors = pl_module.state_dict(keep_vars=True).items()
            names = {name for name, t in tensors if isinstance(t, Tensor) and t in changing}
            state = trainer.strategy.lightning_module_state_dict()
            averaged = {k: v.clone() for k, v in state.items() if k in names and k in weights}
        if can_resume:
            checkpoint[_LIVE] = {name: weights[name] for name in averaged}
        weights.update(averaged)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit":
            return
        if _LIVE in checkpoint:
            pl_module.load_state_dict(checkpoint[_LIVE], strict=False)
        # The rate finder ends by going back to a checkpoint.
        for adapter in self._adapters():
            adapter.forget_trainer_schedule()
