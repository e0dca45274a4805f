"""What all the adapters need of the optimizer, and the only place where they reach inside it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradweld import averaging
from gradweld.engine import Engine
from gradweld.errors import RecipeError
from gradweld.optimizer import Optimizer
from gradweld.params.table import ParamTable
from gradweld.recipe.directives import Freeze
from gradweld.transforms.gradient import adaptive_clip, clip_norm, clip_value

_SCALER_DEFAULTS = {
    "scale": 2.0**16,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
}


def missing(host: str, error: ModuleNotFoundError) -> ModuleNotFoundError:
    packages = "transformers accelerate" if host == "transformers" else host
    return ModuleNotFoundError(
        f"gradweld.integrations.{host} needs {error.name}. Run: pip install --upgrade {packages}",
        name=error.name,
    )


class Adapter:
    """A `gw.Optimizer` as its host sees it: which jobs the recipe does, and the rest done right."""

    def __init__(self, optimizer: object, where: str) -> None:
        if not isinstance(optimizer, Optimizer):
            raise RecipeError(f"{where} must be a gw.Optimizer; got {type(optimizer).__name__}")
        self.optimizer = optimizer
        self._joined: list[nn.Module] | None = None

    # Not attributes: a copy of the adapter must reach them through the optimizer's copy.

    @property
    def _engine(self) -> Engine:
        return self.optimizer._engine

    @property
    def _table(self) -> ParamTable:
        return self.optimizer._engine.table

    @property
    def clips(self) -> bool:
        transforms = self._table.recipe.transforms.values()
        return any(t.definition in (clip_norm, clip_value, adaptive_clip) for t in transforms)

    @property
    def averages(self) -> bool:
        return any(t.definition.view for t in self._table.recipe.transforms.values())

    @property
    def stops_gradients(self) -> bool:
        return any(isinstance(e, Freeze) and e.stop_gradient for e in self._table.recipe.entries)

    def schedules(self, name: str) -> bool:
        return any(name in group.scheduled for group in self._table.groups)

    def scalars(self) -> dict[str, float]:
        return {f"gradweld/{key}": value for key, value in self.optimizer.report.scalars().items()}

    def join(self, models: Iterable[nn.Module]) -> None:
        """Finds the replicas from the host's wrappers, which the optimizer was not built with."""
        if (models := list(models)) == self._joined:
            return
        own = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
        ours = [model for model in models if not own.isdisjoint(map(id, model.parameters()))]
        self._engine.outcomes.settle()
        self._table.join(nn.ModuleList(ours))
        self._engine.attach_hooks()
        self._joined = models

    def replace_scaler(self, scaler: Any, setting: str) -> None:
        """Raises unless the host's GradScaler can be dropped for the optimizer's loss scale."""
        if scaler is None or not scaler.is_enabled():
            return
        if self._table.settings.loss_scale is None:
            raise RecipeError(
                f"{setting} brings a GradScaler, which cannot unscale a weighted window. Give the "
                'optimizer loss_scale="dynamic", and it takes the scaler\'s place'
            )
        state = scaler.state_dict()
        if custom := {key: state[key] for key, v in _SCALER_DEFAULTS.items() if state[key] != v}:
            raise RecipeError(
                f"the optimizer has a loss scale, and so has a GradScaler with {custom}. Remove "
                "the scaler's settings, and write them as loss_scale=gw.DynamicScale(...)"
            )

    def check_clip(self, setting: str) -> None:
        if self.clips:
            raise RecipeError(f"the recipe clips, and {setting} would clip again. Remove one")
        if self._table.settings.update_in_backward:
            raise RecipeError(
                f"update_in_backward=True leaves no gradient for {setting} to clip. Turn that off"
            )

    def clip_norm(self, parameters: Iterable[Tensor], limit: float, order: float = 2) -> Tensor:
        """torch's `clip_grad_norm_`, of the gradient that the window stands for."""
        parameters = [p for p in parameters if p.grad is not None]
        with self._editing() as unit:
            gradients = [p.grad for p in parameters if p.grad is not None]
            norm = nn.utils.get_total_norm(gradients, order) / unit
            if limit < math.inf:
                nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        return norm

    def clip_value(self, parameters: Iterable[Tensor], limit: float) -> None:
        """torch's `clip_grad_value_`, of the gradient that the window stands for."""
        with self._editing() as unit:
            for gradient in (p.grad for p in parameters if p.grad is not None):
                # An overflow must stay one, for the guard and the loss scale to see it.
                clipped = gradient.clamp(-limit * unit, limit * unit)
                gradient.copy_(clipped.where(gradient.isfinite(), gradient))

    @contextmanager
    def _editing(self) -> Iterator[float]:
        """Lets `.grad` change inside a window, and gives its ratio to the true gradient."""
        window, topology, scale = (
            self._engine.window,
            self._table.topology,
            self._engine.loss_scale(),
        )
        if window.is_true:
            with torch.no_grad():
                yield 1.0
            return
        window.expect_backward(scale, weighted=True)
        if self._table.settings.average:
            total = topology.group.reduce(np.array([float(window.weight or 0)]))
            unit = float(total[0]) / topology.group.size
        else:
            unit = 1 / (topology.replicas or 1)
        with torch.no_grad():
            yield scale * (unit or 1)
        # To the window, the edit was one more backward pass, over no items.
        window.declare(0.0)

    @contextmanager
    def averaged(self, wanted: bool) -> Iterator[None]:
        """`Optimizer.averaged()`, if there is an average. Hosts nest their calls, so this may."""
        if not wanted or not self.averages or self._engine.swapped:
            yield
            return
        with ExitStack() as stack:
            # State that is first allocated in inference mode could not be trained on afterwards.
            with torch.inference_mode(False):
                stack.enter_context(self.optimizer.averaged())
            yield

    def averaged_entries(self, model: nn.Module) -> dict[str, Tensor]:
        """The entries of an unsharded model's state dict that have an average."""
        values = averaging.averages(self._engine)
        state = model.state_dict(keep_vars=True)
        return {k: values[p] for k, p in state.items() if isinstance(p, Tensor) and p in values}
