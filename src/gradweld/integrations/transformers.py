"""gradweld under the Hugging Face Trainer and its subclasses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradweld.errors import RecipeError
from gradweld.integrations import _arguments, _building
from gradweld.integrations._adapter import Adapter, has_own_hook, missing
from gradweld.integrations._optimizers import Optimizers
from gradweld.interop import torch_private
from gradweld.optimizer import Optimizer

try:
    import transformers
    from accelerate.optimizer import AcceleratedOptimizer
    from transformers.trainer_utils import unwrap_peft_model
except ModuleNotFoundError as error:
    raise missing("transformers", error) from error

from gradweld.integrations import _labels
from gradweld.integrations.accelerate import _check_supported, _Prepared

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """`transformers.Trainer` with gradweld's update, and each micro-batch weighted by its labels.

    With no recipe and no optimizer it follows `TrainingArguments`. For one of Trainer's subclasses,
    write `class SFTTrainer(Trainer, trl.SFTTrainer): ...`. The other arguments are that class's.

    Args:
        recipe: A recipe, its config form, or a function that makes one from the model and the
            number of updates, such as `gw.presets.transformer`. The optimizer is built when
            training starts. Trainer's default clip and schedule give way to the recipe's.
        optimizer_kwargs: Keywords for the `gw.Optimizer` that Trainer builds.
        weight: Gives the number of items that a batch's loss is the mean over, where that is not
            its number of labels.
        use_averaged: Evaluate, predict and `save_model` with the averaged weights, if the recipe
            keeps any. Checkpoints that can be resumed always hold the live ones.
    """

    model: Any
    optimizer: Any

    def __init__(
        self,
        *args: Any,
        recipe: _building.RecipeSource | None = None,
        optimizer_kwargs: Mapping[str, Any] | None = None,
        weight: Callable[[Mapping[str, Any]], float | Tensor] | None = None,
        use_averaged: bool = True,
        **kwargs: Any,
    ) -> None:
        is_fixed = recipe is not None and not _building.is_function(recipe)
        self._recipe: Any = _building.entries(recipe) if is_fixed else recipe
        self._optimizer_kwargs = dict(optimizer_kwargs or {})
        self._weight, self.use_averaged = weight, use_averaged
        self._steps: int | None = None
        # The GradScaler whose place the optimizer has taken.
        self._replaced_scaler: Any = None
        self._clip_limit: _building.ClipLimit | None = None
        self._host_clips = self._build_late = self._holds_average = False
        self._window = _Window()
        super().__init__(*args, **kwargs)
        _check_supported(self.accelerator)
        self.accelerator.backward = self._backward
        self._check_arguments()
        self._find_shift()
        if self.optimizer is not None:
            self._adopt_optimizer()

    @property
    def _adapter(self) -> Adapter | None:
        """None before the optimizer is built, and for one that is not gradweld's."""
        return self.optimizer.adapter if isinstance(self.optimizer, _Prepared) else None

    # Building the optimizer.

    def _check_arguments(self) -> None:
        if self.args.n_gpu > 1:
            raise RecipeError(
                "with several GPUs in one process Trainer uses DataParallel, which takes a mean "
                "of means. Launch with torchrun, or show it one GPU"
            )
        has_recipe, has_optimizer = self._recipe is not None, self.optimizer is not None
        if has_optimizer and (has_recipe or self._optimizer_kwargs):
            given = "recipe" if has_recipe else "optimizer_kwargs"
            raise RecipeError(f"{given}= is for building an optimizer, and optimizers= has one")
        if has_recipe and self.optimizer_cls_and_kwargs is not None:
            raise RecipeError("recipe= and optimizer_cls_and_kwargs= both choose the optimizer")
        if has_recipe and self.lr_scheduler is not None:
            raise RecipeError(
                "the scheduler in optimizers= cannot drive the optimizer that recipe= builds. "
                "Put a schedule in the recipe, or set lr_scheduler_type"
            )

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Builds the recipe's optimizer, or gradweld's form of the one that Trainer would build."""
        if self.optimizer is None:
            if self._recipe is None:
                super().create_optimizer(*args, **kwargs)
            # State for the unsharded model might not fit, and its weights may not be loaded yet.
            self._build_late = self.is_fsdp_enabled and self.is_in_train
            if not self._build_late:
                self._build_optimizer()
        return self.optimizer

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        """As in Trainer. A function given as `recipe=` gets `num_training_steps`."""
        self._steps = num_training_steps
        super().create_optimizer_and_scheduler(num_training_steps)

    def _build_optimizer(self) -> None:
        scaler, options = self.accelerator.scaler or self._replaced_scaler, self._optimizer_kwargs
        if scaler is not None and scaler.is_enabled():
            options = {"loss_scale": "dynamic"} | options
        if self._recipe is not None:
            recipe = self._recipe
            if _building.is_function(recipe):
                recipe = _building.call(recipe, self._bare_model(), self._count_steps())
            self.optimizer = Optimizer(self.model, recipe, **options)
            self._adopt_optimizer()
            return
        stock = _unwrapped(self.optimizer)
        clips = (self.args.max_grad_norm or 0) > 0 and not options.get("update_in_backward")
        ours, self._clip_limit = _building.in_place_of(stock, clips, options)
        if ours is None and self._optimizer_kwargs:
            raise RecipeError(
                "optimizer_kwargs= is for an optimizer that gradweld builds, but the arguments "
                f"ask for {type(stock).__module__}.{type(stock).__name__}. Pass recipe="
            )
        self.optimizer = ours or self.optimizer
        self._adopt_optimizer(follows_arguments=True)

    def _count_steps(self) -> int:
        if self._steps is None:
            return int(self.set_initial_training_values(self.args, self.get_train_dataloader())[-1])
        return self._steps

    def _adopt_optimizer(self, follows_arguments: bool = False) -> None:
        """Wraps a new optimizer, if it is gradweld's, and checks the arguments against it."""
        if self._adapter or not isinstance(ours := _unwrapped(self.optimizer), Optimizer):
            return
        adapter, scaler = Adapter(ours), self.accelerator.scaler or self._replaced_scaler
        self.optimizer = _Prepared(adapter, scaler)
        self.accelerator.scaler, self._replaced_scaler = None, scaler
        if not follows_arguments:
            self._clip_limit = None
            _arguments.warn_of_ignored(self.args, adapter)
        self._check_optimizer(adapter)

    def _check_optimizer(self, adapter: Adapter) -> None:
        Optimizers([adapter]).check_owned(self.model.parameters())
        _arguments.check_schedule(self.args, self._given_scheduler(), adapter)
        self._host_clips = not self._clip_limit and _arguments.host_clips(self.args, adapter)

    def _given_scheduler(self) -> object:
        return None if self._created_lr_scheduler else self.lr_scheduler

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Trainer's scheduler, or one that does nothing if the recipe schedules the rate."""
        if self._recipe_schedules() and not _arguments.explicit_schedule(
            self.args, self._given_scheduler()
        ):
            self.lr_scheduler = _RecipeSchedule(self.optimizer)  # type: ignore[assignment]
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def _recipe_schedules(self) -> bool:
        adapter = self._adapter
        return adapter is not None and (adapter.schedules("lr") or adapter.schedules("lr_scale"))

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        # Trainer starts its schedule anew in each run, and a recipe's belongs to its optimizer.
        if self._recipe is not None and self._recipe_schedules():
            if self._steps is not None and self._window.count:
                self.optimizer = None
        self._steps, self._holds_average = max_steps, False
        self._find_shift()
        accelerator, prepare = self.accelerator, self.accelerator.prepare
        # A hyperparameter search makes a new accelerator for each trial.
        accelerator.backward = self._backward

        def prepare_and_adopt(*objects: Any, **options: Any) -> Any:
            if objects[-1] is not self.optimizer:
                return prepare(*objects, **options)
            # It may come from a subclass's `create_optimizer`.
            self._adopt_optimizer()
            prepared = prepare(*objects, **options)
            *models, self.optimizer = prepared if len(objects) > 1 else [prepared]
            if self._build_late:
                self._build_late = False
                self._build_optimizer()
                accelerator._optimizers = [self.optimizer]
            if adapter := self._adapter:
                adapter.join(models or [self.model])
                adapter.optimizer.zero_grad()
                self._check_optimizer(adapter)
            return (*models, self.optimizer) if models else self.optimizer

        with _changed(accelerator, "prepare", prepare_and_adopt):
            result = super()._prepare_for_training(max_steps, *args, **kwargs)  # type: ignore[no-untyped-call]
        if isinstance(self.optimizer, _Prepared):
            self.optimizer.reports_skips = not isinstance(self.lr_scheduler, _RecipeSchedule)
        return result

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with self._adapter.saving_whole() if self._adapter else nullcontext():
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_scaler(self, checkpoint: str | None) -> None:
        # The stock Trainer's checkpoints hold the scaler that the optimizer has replaced.
        if self._adapter is None:
            super()._load_scaler(checkpoint)

    # Weighting the micro-batches.

    def _bare_model(self) -> nn.Module:
        model: nn.Module = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        return model

    def _find_shift(self) -> None:
        model = unwrap_peft_model(self._bare_model())  # type: ignore[no-untyped-call]
        # Trainer counts by this too, for the loss of an evaluation.
        by_trainer = getattr(self, "_loss_shifts_labels", False)
        self._loss_shifts_labels = _labels.predicts_next_label(model, by_trainer)

    @property
    def _loss_is_a_share(self) -> bool:
        """Whether the subclass divides by the window's items itself, as TRL's GRPO does."""
        return self._weight is None and getattr(self, "loss_is_scaled_for_ga", None) is True

    def _weight_of(self, batch: Any) -> Tensor:
        if self._weight is not None:
            weight = self._weight(batch)
        elif self._loss_is_a_share:
            weight = 1
        else:
            weight = _labels.count(batch, self.label_names, self._loss_shifts_labels)
        device = self.args.device
        dtype = torch.float32 if device.type == "mps" else torch.float64
        if isinstance(weight, Tensor):
            return weight.detach().to(device, dtype, non_blocking=device.type == "cuda").reshape(())
        # Unlike a copy from the host, this does not wait for the device.
        return torch.full((), weight, dtype=dtype, device=device)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        """Fetches a window's micro-batches, and notes their total weight."""
        batches, count = super().get_batch_samples(*args, **kwargs)
        if batches:
            total = torch.stack([self._weight_of(batch) for batch in batches]).sum()
            self._window = _Window(_or_one(self.accelerator.reduce(total, "mean")), len(batches))
            # A subclass that comes first may change a batch, or run it twice.
            if getattr(self.training_step, "__func__", None) is Trainer.training_step:
                self._window.coming, self._window.own_total = list(map(id, batches)), total
        return batches, count

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        """Runs one micro-batch, and gives its share of the window's mean loss."""
        window, weight = self._window, self._weight_of(inputs)
        window.is_declared = False
        if not window.coming or window.coming.pop(0) != id(inputs):
            window.own_total = None
        with ExitStack() as stack:
            stack.enter_context(_changed(window, "weight", weight))
            if self._loss_is_a_share:
                return super().training_step(model, inputs, num_items_in_batch)
            # Trainer now sees a window of one micro-batch on one process, so the loss is a mean.
            stack.enter_context(_changed(self, "current_gradient_accumulation_steps", 1))
            stack.enter_context(_changed(self.args, "average_tokens_across_devices", False))
            # Some models divide their sum by this count, and others take it and return a mean all
            # the same. With the micro-batch's own count, the two agree.
            count = None if num_items_in_batch is None else _or_one(weight).float()
            mean = super().training_step(model, inputs, count).reshape(()).to(weight.device)
        share: Tensor = mean * (weight / window.total)
        # The mean over no items may be NaN.
        return share.where(weight > 0, 0.0).to(mean.dtype)

    def _backward(self, loss: Tensor, **options: Any) -> None:
        """Takes the place of `accelerator.backward`, so that a subclass's calls arrive here too."""
        adapter, window, weight = self._adapter, self._window, self._window.weight
        if weight is not None and self._loss_is_a_share:
            loss = loss * window.count
        if adapter is None:
            share = 1.0 if weight is None else weight / window.total
            type(self.accelerator).backward(self.accelerator, loss * share, **options)
            return
        if weight is None:
            # A subclass has replaced `training_step`, and has divided the loss itself.
            scaled = adapter.optimizer.scale(loss) if adapter.scales_loss else loss
            scaled.backward(**options)  # type: ignore[no-untyped-call]
            return
        # A further loss of the same micro-batch adds to the gradient, and not to the weight.
        adds_weight, window.is_declared = not window.is_declared, True
        plan = None if window.own_total is None else (window.own_total, window.count)
        known = {"plan": plan, "is_last": self.accelerator.sync_gradients}
        adapter.backward(loss, weight, adds_weight=adds_weight, **known, **options)

    # The step.

    def _has_callback(self, *events: str) -> bool:
        callbacks = self.callback_handler.callbacks
        return any(has_own_hook(callback, events, "transformers") for callback in callbacks)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if (adapter := self._adapter) is None:
            return super()._clip_grad_norm(model)  # type: ignore[no-untyped-call]
        adapter.engine.complete_window()
        # Callbacks come after Trainer's clip, so for them it cannot be fused into the step.
        has_hooks = torch_private.hooks(adapter.optimizer, "step_pre")
        is_read = has_hooks or self._has_callback("on_pre_optimizer_step", "on_optimizer_step")
        if self._host_clips or (self._clip_limit and is_read):
            return Optimizers([adapter]).clip_norm(model.parameters(), self.args.max_grad_norm)
        return None

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        """Trainer calls this between its clip and its callbacks."""
        if (adapter := self._adapter) is None:
            return super()._get_grad_norm(model, grad_norm)  # type: ignore[no-untyped-call]
        if self._clip_limit:
            is_fused = grad_norm is None and self.args.max_grad_norm > 0
            self._clip_limit.value = self.args.max_grad_norm if is_fused else math.inf
        if self._has_callback("on_pre_optimizer_step"):
            adapter.show_true_gradient()
        self.optimizer.is_read_after_step = self._has_callback("on_optimizer_step")
        # Trainer would make a pass of its own for the log. The report has the norm.
        return grad_norm

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Logs as Trainer does, with the optimizer's report beside the loss."""
        if "loss" in logs and (adapter := self._adapter):
            if (norm := adapter.optimizer.report.grad_norm) is not None:
                logs.setdefault("grad_norm", norm)
            logs.update(Optimizers([adapter]).scalars())
        super().log(logs, *args, **kwargs)

    # Averaged weights.

    def _averaged(self) -> AbstractContextManager[None]:
        wanted = self.use_averaged and not self._holds_average
        return self._adapter.averaged(wanted) if self._adapter else nullcontext()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluates with the averaged weights, if `use_averaged` is set."""
        with self._averaged():
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Saves the averaged weights, if `use_averaged` is set."""
        with self._averaged():
            super().save_model(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with _changed(self, "use_averaged", self.args.save_only_model and self.use_averaged):
            super()._save_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        if self.use_averaged and (adapter := self._adapter) and adapter.evaluated:
            # The best metric was that of the averaged weights. A checkpoint that can be resumed
            # has them in its optimizer, and any other in its model.
            if not self.args.save_only_model:
                self._load_optimizer_and_scheduler(self.state.best_model_checkpoint)
                adapter.keep_averaged(self.model)
            self._holds_average = True


@dataclass
class _Window:
    # The weight of its micro-batches, as a mean over the ranks, and their number.
    total: Any = 1.0
    count: int = 0
    # This rank's weight, and the ids of the batches that are still to run. If others come in
    # their place, that weight is None.
    own_total: Tensor | None = None
    coming: list[int] = field(default_factory=list)
    # That of the micro-batch that is running, and whether the optimizer has been given it.
    weight: Tensor | None = None
    is_declared: bool = False


class _RecipeSchedule:
    """Stands where Trainer insists on a scheduler, and leaves the rate to the recipe."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def step(self) -> None: ...

    def get_last_lr(self) -> list[float]:
        return [group["lr"] * group.get("lr_scale", 1) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def _unwrapped(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def _or_one(weight: Tensor) -> Tensor:
    return weight.where(weight > 0, 1.0)


@contextmanager
def _changed(owner: object, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
