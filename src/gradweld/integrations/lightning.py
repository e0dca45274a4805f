"""gradweld under PyTorch Lightning."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from gradweld.errors import RecipeError
from gradweld.integrations._adapter import Adapter, missing

try:
    import lightning.pytorch as pl
    from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
    from lightning.pytorch.plugins import MixedPrecision
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
except ModuleNotFoundError as error:
    raise missing("lightning", error) from error

__all__ = ["LightningModule"]

# In a checkpoint whose "state_dict" has the averaged weights, the key of the live ones.
_LIVE = "gradweld_live_weights"


class LightningModule(pl.LightningModule):
    """`lightning.LightningModule` whose `configure_optimizers` returns a `gw.Optimizer`.

    `training_step` returns `self.weighted(loss, n)`. A scheduler waits out a skipped step, and
    the report is logged under `gradweld/`.
    """

    use_averaged: bool = True
    """Evaluate with the averaged weights, if the recipe keeps any, and put them in a checkpoint's
    "state_dict". The live ones are saved beside them, for resuming."""

    _declared: tuple[float | Tensor, bool] | None = None

    def weighted(self, loss: Tensor, weight: float | Tensor, summed: bool = False) -> Tensor:
        """Declares that this batch's loss is the mean over `weight` items, or their sum.

        It returns `loss`. A batch without this call has weight 1.
        """
        self._declared = weight, summed
        return loss

    def configure_callbacks(self) -> list[pl.Callback]:
        """An override must include `super().configure_callbacks()` in its list."""
        return [] if _Hooks.of(self) else [_Hooks()]

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Runs the optimizer's backward pass, with the weight given to `weighted`."""
        if args or kwargs.keys() - {"retain_graph", "create_graph", "inputs"}:
            raise RecipeError(
                "gradweld's backward pass takes the loss, the keywords retain_graph, create_graph "
                "and inputs, and no other argument"
            )
        declared, self._declared = self._declared or (1, False), None
        # Lightning has divided by the size of a full window, whatever arrives in this one.
        loss = loss * self.trainer.accumulate_grad_batches
        self._adapter().optimizer.backward(loss, *declared, **kwargs)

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
        adapter = self._adapter()
        adapter.check_clip(f"gradient_clip_val={limit}")
        algorithm = gradient_clip_algorithm or self.trainer.gradient_clip_algorithm or "norm"
        if algorithm not in ("norm", "value"):
            raise RecipeError(f'the clip algorithm is "norm" or "value"; got {algorithm!r}')
        clip = adapter.clip_norm if algorithm == "norm" else adapter.clip_value
        clip(self.trainer.precision_plugin.main_params(optimizer), limit)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        """Steps a scheduler. One that counts steps waits out a step that made no update."""
        configs = self.trainer.lr_scheduler_configs
        by_step = any(c.scheduler is scheduler and c.interval == "step" for c in configs)
        if not by_step or self._adapter().optimizer.report.updated:
            super().lr_scheduler_step(scheduler, metric)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Puts the averaged weights in the checkpoint, if `use_averaged` is set."""
        # Callbacks are not shown a checkpoint that holds only weights.
        if hooks := _Hooks.of(self):
            hooks.on_save_checkpoint(self.trainer, self, checkpoint)

    def _adapter(self) -> Adapter:
        hooks = _Hooks.of(self)
        if hooks is None or hooks.adapter is None:
            raise RecipeError(
                f"{type(self).__name__}.configure_callbacks must keep gradweld's callback. "
                "Return [*super().configure_callbacks(), ...]"
            )
        return hooks.adapter


class _Hooks(pl.Callback):
    """The rest is a callback, as users override a module's hooks without `super()`, and as the
    live weights must be back before `ModelCheckpoint` saves."""

    def __init__(self) -> None:
        self.adapter: Adapter | None = None
        # The module whose weights the optimizer's average belongs to.
        self._fitted: Any = None
        self._swap = ExitStack()
        self._stepped = False

    @staticmethod
    def of(module: LightningModule) -> _Hooks | None:
        callbacks = getattr(module._trainer, "callbacks", ())
        return next((callback for callback in callbacks if isinstance(callback, _Hooks)), None)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.adapter = self._fitted = None
        if not isinstance(pl_module, LightningModule):
            return
        if not pl_module.automatic_optimization or len(trainer.optimizers) != 1:
            raise RecipeError(
                "this LightningModule is for automatic optimization with one optimizer. In manual "
                "optimization, use Lightning's own class and call opt.backward(loss, weight)"
            )
        adapter = Adapter(trainer.optimizers[0], "the optimizer from configure_optimizers")
        _check_trainer(trainer, adapter)
        if isinstance(precision := trainer.precision_plugin, MixedPrecision):
            adapter.replace_scaler(precision.scaler, f"precision={precision.precision!r}")
            precision.scaler = None
        adapter.join([trainer.strategy.model or pl_module])
        self.adapter, self._fitted = adapter, pl_module

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._stepped = False
        if pl_module is self._fitted:
            # A step that is shared with validation may have left a weight behind.
            pl_module._declared = None

    def on_after_backward(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if pl_module is self._fitted and pl_module._declared is not None:
            raise RecipeError(
                f"{type(pl_module).__name__}.backward has dropped the batch's weight. "
                "Call super().backward(loss) in place of loss.backward()"
            )

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._stepped = True

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # On a GPU, reading the report waits for the step.
        if self.adapter and self._stepped and trainer._logger_connector.should_update_logs:
            pl_module.log_dict(self.adapter.scalars())

    def _averaging(self, pl_module: Any) -> Adapter | None:
        wanted = pl_module is self._fitted and pl_module.use_averaged
        return self.adapter if wanted and self.adapter and self.adapter.averages else None

    def on_validation_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if adapter := self._averaging(pl_module):
            self._swap.enter_context(adapter.averaged(True))

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        self._swap.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_exception = on_validation_end

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        if _LIVE not in checkpoint and (adapter := self._averaging(pl_module)):
            weights = checkpoint["state_dict"]
            averaged = {
                k: v for k, v in adapter.averaged_entries(pl_module).items() if k in weights
            }
            if "optimizer_states" in checkpoint:
                checkpoint[_LIVE] = {name: weights[name] for name in averaged}
            weights.update(averaged)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        # The average of an earlier fit is not that of the weights just loaded.
        self._fitted = None
        if trainer.state.fn == "fit" and _LIVE in checkpoint:
            pl_module.load_state_dict(checkpoint[_LIVE], strict=False)


def _check_trainer(trainer: pl.Trainer, adapter: Adapter) -> None:
    strategy = trainer.strategy
    supported = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
    if not supported or isinstance(strategy, DeepSpeedStrategy):
        raise RecipeError(f"{type(strategy).__name__} is not supported. Use one device, or DDP")
    if isinstance(strategy, DDPStrategy) and adapter.stops_gradients:
        raise RecipeError(
            "freeze(stop_gradient=True) comes too late: Lightning wraps the model in DDP before "
            "configure_optimizers. Turn requires_grad off in __init__, or drop stop_gradient"
        )
    if trainer.gradient_clip_val:
        adapter.check_clip(f"gradient_clip_val={trainer.gradient_clip_val}")
    for callback in getattr(trainer, "callbacks", ()) if adapter.averages else ():
        if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
            raise RecipeError(
                f"the recipe averages the weights, and so would {type(callback).__name__}. "
                "Remove one"
            )
