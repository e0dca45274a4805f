"""gradweld under the Hugging Face Trainer and its subclasses."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradweld.errors import RecipeError
from gradweld.integrations import _arguments, _building, _resuming
from gradweld.integrations._adapter import Adapter, changed, has_own_hook, missing
from gradweld.integrations._optimizers import Optimizers
from gradweld.interop import torch_private
from gradweld.optimizer import Optimizer

try:
    import transformers
    from accelerate.optimizer import AcceleratedOptimizer
except ModuleNotFoundError as error:
    raise missing("transformers", error) from error

from gradweld.integrations._weighting import WeightingTrainer
from gradweld.integrations.accelerate import _check_supported, _Prepared

__all__ = ["Trainer"]


class Trainer(WeightingTrainer):
    """`transformers.Trainer` with gradweld's update, and each micro-batch weighted by its items.

    With no recipe and no optimizer it follows `TrainingArguments`. For one of Trainer's subclasses,
    write `class SFTTrainer(Trainer, trl.SFTTrainer): ...`. The other arguments are that class's.

    Args:
        recipe: A recipe, its config form, or a function that makes one from the model and the
            number of updates, such as `gw.presets.finetune` or its name. The optimizer is built
            when training starts. Trainer's default clip and schedule give way to the recipe's.
            One without a rule joins the optimizer of the arguments.
        optimizer_kwargs: Keywords for the `gw.Optimizer` that Trainer builds.
        weight: Gives the number of items that a batch's loss is the mean over, where the loss's
            graph does not show it.
        use_averaged: Evaluate, predict and `save_model` with the averaged weights, if the recipe
            keeps any. Checkpoints that can be resumed always hold the live ones, and weights that
            were loaded or edited after the last update stay.
    """

    def __init__(
        self,
        *args: Any,
        recipe: _building.RecipeSource | None = None,
        optimizer_kwargs: Mapping[str, Any] | None = None,
        weight: Callable[[Mapping[str, Any]], float | Tensor] | None = None,
        use_averaged: bool = True,
        **kwargs: Any,
    ) -> None:
        self._recipe: Any = None if recipe is None else _building.checked(recipe)
        self._optimizer_kwargs = dict(optimizer_kwargs or {})
        self.use_averaged = use_averaged
        self._steps: int | None = None
        # The GradScaler whose place the optimizer has taken.
        self._replaced_scaler: Any = None
        self._clip_limit: _building.ClipLimit | None = None
        self._trainer_clips = self._build_late = False
        # What overrules the arguments' rate and the like, if anything does.
        self._source: str | None = None
        # The optimizer is the arguments' own, and a recipe has joined it.
        self._follows_arguments = self._is_joined = False
        # The run that is resumed keeps fp32 moments for 16-bit weights.
        self._keeps_wide_moments = False
        # The state of an optimizer that is being built anew.
        self._carried: dict[str, Any] | None = None
        self._load_options = {"strict": True, "hyperparameters": True}
        super().__init__(*args, weight=weight, **kwargs)
        _check_supported(self.accelerator)
        self._check_arguments()
        if self.optimizer is not None:
            self._source = "the optimizer in optimizers="
            self._adopt_optimizer()

    def train(
        self, *args: Any, strict: bool = True, hyperparameters: bool = True, **kwargs: Any
    ) -> Any:
        """As in Trainer. A resume gives these two keywords to the optimizer's `load_state_dict`."""
        options = {"strict": strict, "hyperparameters": hyperparameters}
        try:
            with changed(self, "_load_options", options):
                return super().train(*args, **kwargs)
        finally:
            if adapter := self._adapter:
                adapter.end_run()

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
        if has_recipe and not _building.is_function(self._recipe):
            self._check_recipe(self._recipe)
        if has_recipe and self.lr_scheduler is not None:
            raise RecipeError(
                "the scheduler in optimizers= cannot drive the optimizer that recipe= builds. "
                "Put a schedule in the recipe, or set lr_scheduler_type"
            )

    def _check_recipe(self, recipe: list[Any]) -> None:
        if _building.has_rule(recipe) and self.optimizer_cls_and_kwargs is not None:
            raise RecipeError("recipe= and optimizer_cls_and_kwargs= both choose the optimizer")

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
        # Beside a model that was sharded as it was loaded, Trainer's hooks average the adapters.
        is_sharded = getattr(self, "is_distributed_loading_by_transformers", False)
        if is_sharded and torch.distributed.is_initialized():
            options = {"group": torch.distributed.group.WORLD} | options
        recipe = self._recipe or []
        if _building.is_function(recipe):
            recipe = _building.call(recipe, self._bare_model(), self._count_steps())
            self._check_recipe(recipe)
        self._follows_arguments = not _building.has_rule(recipe)
        self._is_joined, self._clip_limit = self._follows_arguments and bool(recipe), None
        if self._follows_arguments:
            self._source = self.optimizer_cls_and_kwargs and "optimizer_cls_and_kwargs="
            self._follow_arguments(recipe, options)
        else:
            self._source, self.optimizer = "the recipe", Optimizer(self.model, recipe, **options)
        self._adopt_optimizer()
        if (carried := self._carried) is not None and (adapter := self._adapter):
            self._carried = None
            adapter.optimizer.load_state_dict(carried, strict=False, hyperparameters=False)
            adapter.rewind()

    def _follow_arguments(self, joining: list[Any], options: dict[str, Any]) -> None:
        if self.optimizer is None:
            super().create_optimizer()
        # torch's moments have the type of their weights.
        if _building.has_narrow_weights(self.model) and not self._keeps_wide_moments:
            options = {"state_dtype": "match"} | options
        stock = _unwrapped(self.optimizer)
        clips = (self.args.max_grad_norm or 0) > 0 and not options.get("update_in_backward")
        ours, self._clip_limit = _building.in_place_of(stock, self.model, joining, clips, options)
        if ours is None and (joining or self._optimizer_kwargs):
            self.optimizer = None
            raise RecipeError(
                f"{'a recipe without a rule' if joining else 'optimizer_kwargs='} is for an "
                "optimizer that gradweld builds, but the arguments ask for "
                f"{type(stock).__module__}.{type(stock).__name__}. Pass recipe= with a rule"
            )
        self.optimizer = ours or self.optimizer

    def _count_steps(self) -> int:
        if self._steps is None:
            return int(self.set_initial_training_values(self.args, self.get_train_dataloader())[-1])
        return self._steps

    def _adopt_optimizer(self) -> None:
        """Wraps the optimizer, if it is gradweld's and new, and checks the arguments against it."""
        if not self._adapter and isinstance(ours := _unwrapped(self.optimizer), Optimizer):
            scaler = self.accelerator.scaler or self._replaced_scaler
            self.optimizer = _Prepared(Adapter(ours), scaler)
            self.accelerator.scaler, self._replaced_scaler = None, scaler
        adapter = self._adapter
        if self._source and self.optimizer is not None and not self._build_late:
            _arguments.check_unused(self.args, _unwrapped(self.optimizer), adapter, self._source)
        if adapter:
            if self._clip_limit and not adapter.uses(self._clip_limit):
                self._clip_limit = None
            Optimizers([adapter]).check_owned(self.model.parameters())
            _arguments.check_schedule(self.args, self._given_scheduler(), adapter)
            self._trainer_clips = not self._clip_limit and _arguments.trainer_clips(
                self.args, adapter
            )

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

    def _begin_run(self, steps: int, checkpoint: str | None) -> None:
        """Brings the optimizer of an earlier run or try to the start of this one."""
        if self._follows_arguments or self.optimizer is None:
            was_wide, is_narrow = self._keeps_wide_moments, _building.has_narrow_weights(self.model)
            if checkpoint or self.optimizer is None:
                self._keeps_wide_moments = is_narrow and _building.has_wide_moments(checkpoint)
            if self._keeps_wide_moments != was_wide:
                self.optimizer = None
        if (adapter := self._adapter) and adapter.first_update is not None:
            if adapter.evaluated and adapter.has_other_weights():
                adapter.restart_averages()
            # As Trainer does with its own, this starts the schedule anew and keeps the moments.
            if self._recipe_schedules():
                if _building.is_function(self._recipe) and steps != self._steps:
                    adapter.optimizer.zero_grad()
                    self._carried, self.optimizer = adapter.optimizer.state_dict(), None
                else:
                    adapter.rewind()
        self._steps = steps

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        self._begin_run(max_steps, resume_from_checkpoint)
        self._start_weighting()
        accelerator, prepare = self.accelerator, self.accelerator.prepare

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
                Optimizers([adapter]).check_owned(self.model.parameters())
                adapter.edits.clear()
                if adapter.first_update is None:
                    adapter.first_update = adapter.engine.progress.updates
            return (*models, self.optimizer) if models else self.optimizer

        with changed(accelerator, "prepare", prepare_and_adopt):
            arguments = max_steps, train_dataloader, resume_from_checkpoint
            result = super()._prepare_for_training(*arguments)  # type: ignore[no-untyped-call]
        if isinstance(self.optimizer, _Prepared):
            self.optimizer.reports_skips = not isinstance(self.lr_scheduler, _RecipeSchedule)
        return result

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with self._adapter.saving_whole() if self._adapter else nullcontext():
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        optimizer, options = _unwrapped(self.optimizer), self._load_options
        how = "trainer.train(resume_from_checkpoint=..., {})"
        with _resuming.loading([optimizer], how, joined=self._is_joined, **options):
            super()._load_optimizer_and_scheduler(checkpoint)
        if self._adapter:
            _resuming.follow_groups(vars(self.lr_scheduler), optimizer, options["hyperparameters"])

    def _load_scaler(self, checkpoint: str | None) -> None:
        if (adapter := self._adapter) is None:
            super()._load_scaler(checkpoint)
        # The stock Trainer's checkpoints hold the scaler that the optimizer has replaced.
        elif checkpoint and (path := Path(checkpoint, transformers.trainer.SCALER_NAME)).exists():
            adapter.continue_scaler(torch.load(path, weights_only=True))

    # The step.

    def _has_callback(self, *events: str) -> bool:
        callbacks = self.callback_handler.callbacks
        return any(has_own_hook(callback, events, "transformers") for callback in callbacks)

    def _reads_gradients(self) -> bool:
        adapter = self._adapter
        has_hooks = adapter is not None and torch_private.hooks(adapter.optimizer, "step_pre")
        return bool(has_hooks) or self._has_callback("on_pre_optimizer_step", "on_optimizer_step")

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if (adapter := self._adapter) is None:
            return super()._clip_grad_norm(model)  # type: ignore[no-untyped-call]
        adapter.engine.complete_window()
        # Callbacks come after Trainer's clip, so for them it cannot be fused into the step.
        if self._trainer_clips or (self._clip_limit and self._reads_gradients()):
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
        return self._adapter.averaged(self.use_averaged) if self._adapter else nullcontext()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluates with the averaged weights, if `use_averaged` is set."""
        with self._averaged():
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Saves the averaged weights, if `use_averaged` is set."""
        with self._averaged():
            super().save_model(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with changed(self, "use_averaged", self.args.save_only_model and self.use_averaged):
            super()._save_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        if adapter := self._adapter:
            # What is loaded from here on counts as an edit, and so stays.
            adapter.end_run()
        super()._load_best_model()
        # The best metric was that of the averaged weights. A checkpoint that can be resumed has
        # them in its optimizer, and any other in its model.
        if self.use_averaged and adapter and adapter.evaluated and not self.args.save_only_model:
            self._load_optimizer_and_scheduler(self.state.best_model_checkpoint)
            adapter.keep_averaged(self.model)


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
