"""gradweld under Hugging Face Accelerate."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from gradweld.engine.gradients.weights import checked_weight
from gradweld.errors import RecipeError
from gradweld.integrations import _resuming
from gradweld.integrations._adapter import Adapter, changed, missing, tensors_of
from gradweld.integrations._optimizers import Optimizers
from gradweld.optimizer import Optimizer

try:
    import accelerate
    from accelerate.optimizer import AcceleratedOptimizer
except ModuleNotFoundError as error:
    raise missing("accelerate", error) from error

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator` for `gw.Optimizer`s, whose `backward` takes a weight.

    A prepared optimizer has the `gw.Optimizer`'s members, such as `report` and `averaged()`.
    A prepared scheduler waits out a skipped step, and `log` adds the report.
    """

    scaler: Any
    _optimizers: list[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _check_supported(self)
        # Accelerate's own list has the models as they were before it wrapped them.
        self._wrapped: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # The GradScaler whose place the optimizers have taken.
        self._replaced_scaler = None
        self._is_checked = False
        # Stands for the batch of the `accumulate` block that is running.
        self._batch: object = None

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """As in Accelerate. One of the optimizers, here or in an earlier call, is gradweld's."""
        prepared = super().prepare(*args, **kwargs)
        if self._optimizers and not self._all().adapters:
            kind, self._optimizers = type(self._optimizers[0].optimizer).__name__, []
            raise RecipeError(
                f"an optimizer given to prepare() must be a gw.Optimizer; got {kind}. Others may "
                "come with one, or after it"
            )
        if getattr(self, "is_fsdp2", False):
            # Accelerate shards a model without a call of `prepare_model`.
            self._wrapped.update(self._models)
            if self._optimizers:
                self._all().join(self._wrapped)
        return prepared

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """As in Accelerate. The optimizers learn of the replicas from the wrapped model."""
        wrapped: nn.Module = super().prepare_model(model, *args, **kwargs)
        self._wrapped.add(wrapped)
        return wrapped

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        """As in Accelerate. A `gw.Optimizer`'s loss scale replaces Accelerate's scaler."""
        scaler = self.scaler or self._replaced_scaler
        if isinstance(optimizer, Optimizer):
            optimizer = _Prepared(Adapter(optimizer), scaler)
        elif not isinstance(optimizer, AcceleratedOptimizer):
            placed = self.device_placement if device_placement is None else device_placement
            optimizer = _Other(optimizer, placed, self)
        self.scaler, self._replaced_scaler, self._is_checked = None, scaler, False
        return super().prepare_optimizer(optimizer, device_placement)

    @contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """As in Accelerate. Each block is one micro-batch."""
        with super().accumulate(*models), changed(self, "_batch", self._batch or object()):
            yield

    def backward(
        self,
        loss: Tensor,
        weight: float | Tensor | None = None,
        summed: bool = False,
        **options: Any,
    ) -> None:
        """As `gw.Optimizer.backward`: `loss` is the mean over `weight` items, or their sum.

        A loss without a weight adds to the earlier ones of its `accumulate` block, or else has
        weight 1. Outside a block, such losses add up as they do in Accelerate.
        """
        optimizers = self._ours()
        optimizers.join(self._wrapped)
        if not self._is_checked:
            optimizers.check_owned()
            self._is_checked = True
        if (adapter := optimizers.for_loss(loss)) is not None:
            batch, weight = self._batch, 1 if weight is None and "total" in options else weight
            if batch is None:
                batch = "weighted" if weight is not None or adapter.continues("weighted") else None
            if batch is None and self.gradient_accumulation_steps != 1:
                loss = loss / self.gradient_accumulation_steps
            adapter.backward_of(batch, loss, weight, summed, is_last=self.sync_gradients, **options)
        else:
            weight = checked_weight(1 if weight is None else weight)
            optimizers.check_plain(isinstance(weight, Tensor) or weight != 1)
            super().backward(loss, **options)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """For a recipe that does not clip. It only measures until the window is complete."""
        optimizers, parameters = self._ours(), _listed(parameters)
        if max_norm < math.inf:
            optimizers.check_clip(parameters, "accelerator.clip_grad_norm_")
        if not (self.sync_gradients or optimizers.is_single):
            raise RecipeError(
                "with several optimizers, clip_grad_norm_ needs the whole window. Call it under "
                "`if accelerator.sync_gradients`"
            )
        if self.sync_gradients:
            optimizers.complete_windows()
        limit = max_norm if self.sync_gradients else math.inf
        return optimizers.clip_norm(parameters, limit, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        """For a recipe that does not clip. It does nothing until the window is complete."""
        optimizers, parameters = self._ours(), _listed(parameters)
        optimizers.check_clip(parameters, "accelerator.clip_grad_value_")
        if self.sync_gradients:
            optimizers.complete_windows()
            optimizers.clip_value(parameters, clip_value)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Takes the loss scale off `.grad`. It does nothing until the window is complete."""
        if not self.sync_gradients:
            return
        chosen = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        tensors = None if optimizer is None else [t for each in chosen for t in tensors_of(each)]
        self._ours().unscale(tensors)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """As in Accelerate. It gathers the state of an optimizer with `shard_state=True`."""
        with ExitStack() as stack:
            for adapter in self._all().adapters:
                stack.enter_context(adapter.saving_whole())
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, hyperparameters: bool = True, **kwargs: Any) -> Any:
        """As in Accelerate. `strict=False` goes to the models and to gradweld's optimizers.

        `hyperparameters=False` keeps the recipes' values in place of the saved ones.
        """
        ours, strict = [a.optimizer for a in self._all().adapters], kwargs.get("strict", True)
        with _resuming.loading(ours, "accelerator.load_state(..., {})", strict, hyperparameters):
            result = super().load_state(*args, **kwargs)
        for scheduler in (each.scheduler for each in self._schedulers):
            optimizer = getattr(scheduler.optimizer, "optimizer", scheduler.optimizer)
            if optimizer in ours:
                _resuming.follow_groups(vars(scheduler), optimizer, hyperparameters)
        return result

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Logs `values`, and the report of the last step under `gradweld/`."""
        super().log({**self._all().scalars(), **values}, *args, **kwargs)

    def _all(self) -> Optimizers:
        return Optimizers(
            [each.adapter for each in self._optimizers if isinstance(each, _Prepared)],
            [each.optimizer for each in self._optimizers if not isinstance(each, _Prepared)],
        )

    def _ours(self) -> Optimizers:
        if not (optimizers := self._all()).adapters:
            raise RecipeError("this Accelerator has no optimizer yet. Pass it to prepare() first")
        return optimizers


class _Prepared(AcceleratedOptimizer):  # type: ignore[misc]
    """Accelerate's wrapper, which Trainer uses too, made aware of the optimizer's own skips."""

    _is_accelerate_prepared = True
    # On a GPU, learning of a skip waits for the step. Trainer asks even if nothing depends on it.
    reports_skips = True
    # A callback of Trainer looks at the gradient after the step.
    is_read_after_step = False

    def __init__(self, adapter: Adapter, scaler: Any) -> None:
        adapter.replace_scaler(scaler, "fp16 mixed precision")
        # The state follows its parameters by itself, without a trip through a checkpoint.
        super().__init__(adapter.optimizer, device_placement=False)
        self.adapter = adapter

    def step(self, closure: Any = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        with self.adapter.stepping(False, self.is_read_after_step) as before_step:
            if closure is None:
                before_step()
            super().step(closure)

    @property
    def step_was_skipped(self) -> bool:
        return self.reports_skips and not self.adapter.optimizer.report.updated

    def __repr__(self) -> str:
        return repr(self.optimizer)

    def __getattr__(self, name: str) -> Any:
        # torch's `register_..._hook` methods write to the attributes that start with `_optimizer_`.
        if name == "optimizer" or (name.startswith("_") and not name.startswith("_optimizer_")):
            raise AttributeError(name)
        return getattr(self.optimizer, name)


class _Other(AcceleratedOptimizer):  # type: ignore[misc]
    """An optimizer that is not gradweld's. It gets no scaler, as its gradients have no scale."""

    _is_accelerate_prepared = True

    def __init__(self, optimizer: Any, device_placement: bool, accelerator: Accelerator) -> None:
        super().__init__(optimizer, device_placement)
        self._accelerator = weakref.ref(accelerator)

    def step(self, closure: Any = None) -> None:
        if (accelerator := self._accelerator()) and accelerator.sync_gradients:
            accelerator._all().complete_windows()
        super().step(closure)


def _check_supported(accelerator: accelerate.Accelerator) -> None:
    kind = accelerator.distributed_type.value
    if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise RecipeError(f"{kind} runs the update itself, so gradweld cannot. Use DDP or FSDP2")
    if kind == "FSDP" and not getattr(accelerator, "is_fsdp2", False):
        raise RecipeError(
            "FSDP1 flattens parameters, so their shapes and names are lost. Set fsdp_version to 2"
        )
    layout = getattr(accelerator, "parallelism_config", None)
    if getattr(layout, "cp_enabled", False) or getattr(layout, "sp_enabled", False):
        raise RecipeError(
            "the adapters do not support context or sequence parallelism, which cuts a batch up "
            "after its items were counted"
        )


def _listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)
