"""What happens around the optimizers' steps in one run of Lightning's `fit`.

Lightning's finders train with all callbacks removed, so this hangs on the precision plugin, through
which every step goes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import lr_finder
from torch import Tensor
from torch.optim.swa_utils import SWALR

from gradweld.errors import RecipeError
from gradweld.integrations import _resuming
from gradweld.integrations._adapter import Adapter, has_own_hook
from gradweld.integrations._optimizers import Optimizers
from gradweld.optimizer import Optimizer

# The hooks that read `.grad`: after each pass, before the step and after it.
_IN_WINDOW = ("on_after_backward",)
_BEFORE = ("on_before_optimizer_step", "configure_gradient_clipping")
_AFTER = ("optimizer_step", "on_train_batch_end", "on_before_zero_grad")
# Lightning puts these in the place of the user's scheduler.
_TAKING_OVER = (lr_finder._LinearLR, lr_finder._ExponentialLR, SWALR)
# Older versions have only the first.
_AVERAGING = ("StochasticWeightAveraging", "WeightAveraging")
# The strategy's methods that load an optimizer. FSDP2's does it in the first.
_LOADERS = ("load_checkpoint", "load_optimizer_state_dict")


class Fit:
    def __init__(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.module, self._trainer = module, trainer
        self.has_stepped = self._has_trained = False
        self._plugin: Any = trainer.precision_plugin
        vars(self._plugin)["optimizer_step"] = self._step
        for name in _LOADERS:
            vars(trainer.strategy)[name] = functools.partial(self._load, name)
        self._scaler = None
        if isinstance(self._plugin, MixedPrecision):
            self._scaler, self._plugin.scaler = self._plugin.scaler, None

    @staticmethod
    def of(trainer: pl.Trainer) -> Fit | None:
        fit = getattr(trainer.precision_plugin.optimizer_step, "__self__", None)
        return fit if isinstance(fit, Fit) else None

    @staticmethod
    def detach(trainer: pl.Trainer) -> None:
        if (fit := Fit.of(trainer)) is not None:
            del fit._plugin.optimizer_step
            for name in _LOADERS:
                delattr(trainer.strategy, name)
            if fit._scaler is not None:
                fit._plugin.scaler = fit._scaler

    @property
    def has_started(self) -> bool:
        return "optimizers" in vars(self)

    @functools.cached_property
    def optimizers(self) -> Optimizers:
        """Found on first use, since a finder trains before the callbacks hear of the fit."""
        trainer, given = self._trainer, self._trainer.optimizers
        adapters = [Adapter(each) for each in given if isinstance(each, Optimizer)]
        if not adapters:
            kinds = ", ".join(type(each).__name__ for each in given)
            raise RecipeError(
                f"an optimizer from configure_optimizers must be a gw.Optimizer; got {kinds}"
            )
        found = Optimizers(adapters, [each for each in given if not isinstance(each, Optimizer)])
        found.replace_scaler(self._scaler, f"precision={self._plugin.precision!r}")
        for adapter in adapters:
            _check_strategy(trainer.strategy, adapter)
            adapter.add_appended_groups()
            adapter.edits.clear()
        found.join([trainer.strategy.model or self.module])
        return found

    def start(self) -> None:
        """Raises if the trainer's settings do not fit the optimizers."""
        for adapter in self.optimizers.adapters:
            _check_settings(self._trainer, adapter, getattr(self.module, "use_averaged", False))

    def _load(self, name: str, *args: Any, **kwargs: Any) -> Any:
        strategy = self._trainer.strategy
        # A finder goes back to a checkpoint of its own, and needs all of it.
        options = {} if self._has_trained else dict(getattr(self.module, "load_options", {}))
        if unknown := options.keys() - {"strict", "hyperparameters"}:
            raise RecipeError(f"load_options takes strict and hyperparameters; got {unknown}")
        with _resuming.loading(strategy.optimizers, "module.load_options = dict({})", **options):
            result = getattr(type(strategy), name)(strategy, *args, **kwargs)
        checkpoint = args[0] if result is None else result
        configs, takes_values = strategy.lr_scheduler_configs, options.get("hyperparameters", True)
        for config, saved in zip(configs, checkpoint.get("lr_schedulers", ()), strict=False):
            if options and isinstance(optimizer := config.scheduler.optimizer, Optimizer):
                _resuming.follow_groups(saved, optimizer, takes_values)
        return result

    def for_loss(self, loss: Tensor) -> Adapter | None:
        """The optimizer that should run this backward pass."""
        # Not at the start, when a callback may have yet to unfreeze the layers.
        if not self._has_trained:
            self.optimizers.check_owned()
            self._has_trained = True
        return self.optimizers.for_loss(loss)

    @property
    def batch(self) -> int:
        return int(self._trainer.fit_loop.epoch_loop.total_batch_idx)

    def backward(self, adapter: Adapter, loss: Tensor, *weight: Any, **options: Any) -> None:
        is_automatic, is_read = self.module.automatic_optimization, self._has_hook(_IN_WINDOW)
        is_last = not (is_automatic and self._trainer.fit_loop._should_accumulate())
        adapter.backward_of(self.batch, loss, *weight, is_last=is_last or is_read, **options)
        if is_automatic and is_last and is_read:
            adapter.show_true_gradient()

    def _has_hook(self, names: tuple[str, ...]) -> bool:
        listeners = [self.module, *getattr(self._trainer, "callbacks", ())]
        return any(has_own_hook(listener, names, "lightning") for listener in listeners)

    def _step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        def closure_then_prepare() -> Any:
            loss = closure()
            self.optimizers.complete_windows()
            prepare()
            return loss

        adapter = next((a for a in self.optimizers.adapters if a.optimizer is optimizer), None)
        around = self._around(adapter) if adapter else nullcontext(lambda: None)
        with around as prepare:
            step = type(self._plugin).optimizer_step
            loss = step(self._plugin, optimizer, model, closure_then_prepare, **kwargs)
        self.has_stepped = True
        return loss

    @contextmanager
    def _around(self, adapter: Adapter) -> Iterator[Callable[[], None]]:
        configs = self._trainer.lr_scheduler_configs
        is_taken_over = any(isinstance(config.scheduler, _TAKING_OVER) for config in configs)
        rate = adapter.rate_from_trainer() if is_taken_over else nullcontext()
        with rate, adapter.stepping(self._has_hook(_BEFORE), self._has_hook(_AFTER)) as prepare:
            yield prepare
        readers = (callbacks.LearningRateMonitor, callbacks.StochasticWeightAveraging)
        if not is_taken_over and _callbacks(self._trainer, readers):
            adapter.show_next_rate()


def _callbacks(trainer: pl.Trainer, kinds: tuple[type, ...]) -> list[Any]:
    return [each for each in getattr(trainer, "callbacks", ()) if isinstance(each, kinds)]


def _check_strategy(strategy: strategies.Strategy, adapter: Adapter) -> None:
    supported = (
        strategies.SingleDeviceStrategy,
        strategies.DDPStrategy,
        strategies.ModelParallelStrategy,
    )
    if not isinstance(strategy, supported) or isinstance(strategy, strategies.DeepSpeedStrategy):
        raise RecipeError(
            f"{type(strategy).__name__} is not supported. Use one device, DDP, or FSDP2 through "
            "ModelParallelStrategy"
        )
    if isinstance(strategy, strategies.DDPStrategy) and adapter.stops_gradients:
        raise RecipeError(
            "freeze(stop_gradient=True) comes too late: Lightning wraps the model in DDP before "
            "configure_optimizers. Turn requires_grad off in __init__, or drop stop_gradient"
        )


def _check_settings(trainer: pl.Trainer, adapter: Adapter, use_averaged: bool) -> None:
    if trainer.gradient_clip_val:
        adapter.check_clip(f"gradient_clip_val={trainer.gradient_clip_val}")
    if not adapter.averages:
        return
    averaging = tuple(getattr(callbacks, name) for name in _AVERAGING if hasattr(callbacks, name))
    for callback in _callbacks(trainer, averaging):
        raise RecipeError(
            f"the recipe averages the weights, and so would {type(callback).__name__}. Remove one"
        )
    for pruning in _callbacks(trainer, (callbacks.ModelPruning,)):
        if use_averaged and pruning._make_pruning_permanent:
            raise RecipeError(
                "ModelPruning would prune the live weights for good, and leave the averaged ones "
                "whole. Give it make_pruning_permanent=False, which keeps the masks on both"
            )
