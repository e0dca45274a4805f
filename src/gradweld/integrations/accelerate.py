"""gradweld under Hugging Face Accelerate."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from gradweld.errors import RecipeError
from gradweld.integrations._adapter import Adapter, missing

try:
    import accelerate
    from accelerate.optimizer import AcceleratedOptimizer
except ModuleNotFoundError as error:
    raise missing("accelerate", error) from error

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator` for one `gw.Optimizer`, whose `backward` takes a weight.

    The prepared optimizer has the `gw.Optimizer`'s members, such as `report` and `averaged()`.
    A prepared scheduler waits out a skipped step, and `log` adds the report.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _check_supported(self)
        # Accelerate's own list has the models as they were before it wrapped them.
        self._wrapped: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """As in Accelerate. The optimizer learns of the replicas from the wrapped model."""
        wrapped: nn.Module = super().prepare_model(model, *args, **kwargs)
        self._wrapped.add(wrapped)
        return wrapped

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        """Takes one `gw.Optimizer`, whose loss scale replaces Accelerate's scaler."""
        if any(optimizer is not other for other in self._optimizers):
            raise RecipeError(
                "this Accelerator takes one optimizer, and has one. A recipe can give each part "
                "of the model its own rule"
            )
        if not isinstance(optimizer, _Prepared):
            optimizer = _Prepared(Adapter(optimizer, "the optimizer given to prepare()"), self)
        return super().prepare_optimizer(optimizer, device_placement)

    def backward(
        self, loss: Tensor, weight: float | Tensor = 1, summed: bool = False, **options: Any
    ) -> None:
        """As `gw.Optimizer.backward`: `loss` is the mean over `weight` items, or their sum."""
        adapter = self._adapter()
        adapter.join(self._wrapped)
        adapter.optimizer.backward(loss, weight, summed, **options)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """For a recipe that does not clip. It only measures until the window is complete."""
        if max_norm < math.inf:
            self._adapter().check_clip("accelerator.clip_grad_norm_")
        limit = max_norm if self.sync_gradients else math.inf
        return self._adapter().clip_norm(_listed(parameters), limit, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        """For a recipe that does not clip. It does nothing until the window is complete."""
        self._adapter().check_clip("accelerator.clip_grad_value_")
        if self.sync_gradients:
            self._adapter().clip_value(_listed(parameters), clip_value)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Refused, since it may be called in the middle of a window. Use `optimizer.unscale()`."""
        raise RecipeError(
            "the optimizer unscales inside its step, and .grad is in its own units until then. "
            "Call optimizer.unscale() once the window is complete, under `if sync_gradients`"
        )

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Logs `values`, and the report of the last step under `gradweld/`."""
        report = self._adapter().scalars() if self._optimizers else {}
        super().log({**report, **values}, *args, **kwargs)

    def _adapter(self) -> Adapter:
        if not self._optimizers:
            raise RecipeError("this Accelerator has no optimizer yet. Pass it to prepare() first")
        adapter: Adapter = self._optimizers[0].adapter
        return adapter


class _Prepared(AcceleratedOptimizer):  # type: ignore[misc]
    """Accelerate's wrapper, which Trainer uses too, made aware of the optimizer's own skips."""

    _is_accelerate_prepared = True

    def __init__(self, adapter: Adapter, accelerator: accelerate.Accelerator) -> None:
        adapter.replace_scaler(accelerator.scaler, "fp16 mixed precision")
        accelerator.scaler = None
        # The state follows its parameters by itself, without a trip through a checkpoint.
        super().__init__(adapter.optimizer, device_placement=False)
        self.adapter = adapter

    @property
    def step_was_skipped(self) -> bool:
        return not self.adapter.optimizer.report.updated

    def __getattr__(self, name: str) -> Any:
        # torch's `register_..._hook` methods write to the attributes that start with `_optimizer_`.
        if name == "optimizer" or (name.startswith("_") and not name.startswith("_optimizer_")):
            raise AttributeError(name)
        return getattr(self.optimizer, name)


def _check_supported(accelerator: accelerate.Accelerator) -> None:
    kind = accelerator.distributed_type.value
    if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise RecipeError(f"{kind} runs the update itself, so gradweld cannot. Use DDP")
    layout = accelerator.parallelism_config
    if layout is not None and (layout.cp_enabled or layout.sp_enabled):
        raise RecipeError(
            "the adapters do not support context or sequence parallelism, which cuts a batch up "
            "after its items were counted"
        )


def _listed(parameters: Tensor | Iterable[Tensor]) -> Iterable[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else parameters
