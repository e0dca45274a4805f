"""gradweld under the Hugging Face Trainer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradweld.errors import RecipeError
from gradweld.integrations._adapter import Adapter, missing

try:
    import transformers
    from accelerate.utils.memory import clear_device_cache
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from transformers.trainer_utils import unwrap_peft_model
except ModuleNotFoundError as error:
    raise missing("transformers", error) from error

from gradweld.integrations.accelerate import _check_supported, _Prepared

__all__ = ["Trainer"]

_IGNORED = -100
_UNSHIFTED = ("prophetnet", "xlm", "xlnet")


class Trainer(transformers.Trainer):
    """`transformers.Trainer` for a `gw.Optimizer`, given as `optimizers=(opt, None)`.

    Each micro-batch is weighted by its number of labels. The default clip, schedule and fp16
    scaler give way to the recipe's. The other arguments are `transformers.Trainer`'s.

    Args:
        weight: Gives the number of items that a batch's loss is the mean over, where that is not
            its number of labels.
        use_averaged: Evaluate, predict and `save_model` with the averaged weights, if the recipe
            keeps any. Checkpoints that can be resumed always hold the live ones.
    """

    def __init__(
        self,
        *args: Any,
        weight: Callable[[Mapping[str, Any]], float | Tensor] | None = None,
        use_averaged: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.use_averaged = use_averaged
        self._adapter = Adapter(self.optimizer, "opt in Trainer(optimizers=(opt, None))")
        self._check_arguments()
        self.optimizer = _Prepared(self._adapter, self.accelerator)
        # Trainer counts by this too, for the loss of an evaluation.
        self._loss_shifts_labels = self._predicts_next_label()
        self._weight = weight or functools.partial(
            _count_labels, names=self.label_names, shifted=self._loss_shifts_labels
        )
        self._window_weight = 1.0

    def _check_arguments(self) -> None:
        args, adapter = self.args, self._adapter
        _check_supported(self.accelerator)
        if args.n_gpu > 1:
            raise RecipeError(
                "with several GPUs in one process Trainer uses DataParallel, which takes a mean "
                "of means. Launch with torchrun, or show it one GPU"
            )
        if args.max_grad_norm > 0 and not (adapter.clips and self._is_default("max_grad_norm")):
            adapter.check_clip(f"max_grad_norm={args.max_grad_norm}")
        if adapter.schedules("lr") and (setting := self._explicit_schedule()):
            raise RecipeError(f"the recipe schedules lr, and so would {setting}. Remove one")
        if args.load_best_model_at_end and args.save_only_model:
            if self.use_averaged and adapter.averages:
                raise RecipeError(
                    "load_best_model_at_end needs the best checkpoint's optimizer, which holds "
                    "its averaged weights. Drop save_only_model"
                )

    def _is_default(self, name: str) -> bool:
        return bool(getattr(self.args, name) == getattr(transformers.TrainingArguments, name))

    def _explicit_schedule(self) -> str | None:
        args, kind = self.args, transformers.SchedulerType(self.args.lr_scheduler_type).value
        if self.lr_scheduler is not None and not isinstance(self.lr_scheduler, _RecipeSchedule):
            return f"the {type(self.lr_scheduler).__name__} in optimizers="
        if args.warmup_steps:
            return f"warmup_steps={args.warmup_steps}"
        if kind != "constant" and not self._is_default("lr_scheduler_type"):
            return f"lr_scheduler_type={kind!r}"
        return None

    def _predicts_next_label(self) -> bool:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        model = unwrap_peft_model(model)  # type: ignore[no-untyped-call]
        config = getattr(model, "config", None)
        # These pass for causal models, but expect labels that are shifted already.
        if hasattr(config, "decoder_layers") or getattr(config, "model_type", "") in _UNSHIFTED:
            return False
        # Trainer goes by "ForCausalLM" in the class's name, and so misses GPT2LMHeadModel.
        causal = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
        return self._loss_shifts_labels or any(c.__name__ in causal for c in type(model).__mro__)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Trainer's scheduler, or one that does nothing if the recipe schedules the rate."""
        scheduled = self._adapter.schedules("lr") or self._adapter.schedules("lr_scale")
        if scheduled and not self._explicit_schedule():
            self.lr_scheduler = _RecipeSchedule(self._adapter.optimizer)  # type: ignore[assignment]
        return super().create_scheduler(num_training_steps, optimizer)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        """Fetches a window's micro-batches, and notes their total weight."""
        batches, count = super().get_batch_samples(*args, **kwargs)
        # Only the logged loss needs the total in advance.
        total = sum(float(self._weight(batch)) for batch in batches)
        local = torch.tensor(total, dtype=torch.float32, device=self.args.device)
        self._window_weight = float(self.accelerator.reduce(local, "mean"))
        return batches, count

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None
    ) -> Tensor:
        """Runs one micro-batch, and gives its share of the window's mean loss."""
        self._adapter.join([model])
        model.train()
        weight = float(self._weight(inputs))
        inputs = self._prepare_inputs(inputs)
        # Some models divide their sum by this count, and others take it and return a mean all
        # the same. With the micro-batch's own count, the two agree.
        if num_items_in_batch is not None:
            num_items_in_batch = torch.tensor(weight or 1.0, device=self.args.device)
        unscaled = _changed(self.args, "average_tokens_across_devices", False)
        with unscaled, self.compute_loss_context_manager():
            loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        assert isinstance(loss, Tensor)
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            clear_device_cache()
        self._adapter.optimizer.backward(loss, weight)
        mean = loss.detach().reshape(()).to(self.args.device)
        return mean * (weight / self._window_weight) if weight else torch.zeros_like(mean)

    def _clip_grad_norm(self, model: nn.Module) -> Tensor | None:
        if self._adapter.clips:
            return None
        return self._adapter.clip_norm(model.parameters(), self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        # Trainer would make a pass of its own for the log. The report has the norm.
        return grad_norm

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Logs as Trainer does, with the optimizer's report beside the loss."""
        if "loss" in logs:
            if (norm := self._adapter.optimizer.report.grad_norm) is not None:
                logs.setdefault("grad_norm", norm)
            logs.update(self._adapter.scalars())
        super().log(logs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluates with the averaged weights, if `use_averaged` is set."""
        with self._adapter.averaged(self.use_averaged):
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Saves the averaged weights, if `use_averaged` is set."""
        with self._adapter.averaged(self.use_averaged):
            super().save_model(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with _changed(self, "use_averaged", self.use_averaged and self.args.save_only_model):
            super()._save_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        if self.use_averaged and self._adapter.averages:
            # The best metric was that of the averaged weights, which the optimizer holds.
            self._load_optimizer_and_scheduler(self.state.best_model_checkpoint)


class _RecipeSchedule:
    """Stands where Trainer insists on a scheduler, and leaves the rate to the recipe."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def step(self) -> None: ...

    def get_last_lr(self) -> list[float]:
        return [group["lr"] * group.get("lr_scale", 1) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def _count_labels(batch: Mapping[str, Any], names: list[str], shifted: bool) -> int:
    """The number of class labels that the loss averages over, or else of examples."""
    name = next((name for name in ("shift_labels", "labels", *names) if name in batch), None)
    labels = batch[name] if name else None
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        return int((labels[..., 1:] if shifted and name == "labels" else labels).ne(_IGNORED).sum())
    for rows in (labels, *batch.values()):
        if isinstance(rows, list) or (isinstance(rows, Tensor) and rows.ndim):
            return len(rows)
    raise RecipeError(
        f"cannot count the items of a batch with the keys {list(batch)}. "
        "Pass Trainer(weight=lambda batch: ...)"
    )


@contextmanager
def _changed(owner: object, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
