"""The mean loss of a window, taken from `opt.backward` without waiting for a device."""

from __future__ import annotations

from typing import Any

import torch

from gradweld.engine.backward import scaled
from gradweld.engine.gradients.window import Window
from gradweld.interop import cuda
from gradweld.interop.tensors import dtensor


class WindowLoss:
    def __init__(self, window: Window) -> None:
        self._window = window
        # Each backward pass's loss times its weight.
        self._terms: list[torch.Tensor] = []
        self._calls = 0
        self._mean: cuda.Download | None = None

    def add(self, loss: torch.Tensor, weight: Any, summed: bool) -> None:
        """Call it once the window has counted the backward pass."""
        if self._window.calls == 1:
            self._terms, self._calls = [], 0
        self._calls += 1
        term = scaled(dtensor.local(loss.detach()).reshape(()), 1.0 if summed else weight)
        # The mean over no items is NaN.
        if isinstance(weight, torch.Tensor):
            self._terms.append(torch.where(weight.to(term.device) > 0, term, 0))
        elif weight:
            self._terms.append(term)

    def close(self) -> None:
        """Call it before the step's commands, whose outcome then arrives after the loss."""
        terms, self._terms, self._mean = self._terms, [], None
        if terms and self._calls == self._window.calls:
            total = torch.stack([term.to(terms[0].device) for term in terms]).sum()
            mean = total / self._window.weight
            self._mean = cuda.Download(mean if mean.is_cuda else mean.cpu())
            self._mean.start()

    def read(self) -> float | None:
        """None unless every backward pass of the step's window came from `opt.backward`."""
        mean, self._mean = self._mean, None
        return None if mean is None else float(mean.wait())
