"""The mean loss of a window, taken from `opt.backward` without waiting for a device."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from gradweld.engine.gradients.weights import scaled
from gradweld.engine.gradients.window import Window
from gradweld.interop import cuda
from gradweld.interop.tensors import dtensor


class WindowLoss:
    def __init__(self, window: Window) -> None:
        self._window = window
        # Each backward pass's loss times its weight.
        self._terms: list[torch.Tensor] = []
        # The gradients that those belong to.
        self._sums: Any = lambda: None
        self._mean: cuda.Download | None = None

    def add(self, loss: torch.Tensor, weight: Any, summed: bool) -> None:
        """Call it once the window has counted the backward pass."""
        sums = self._window.sums
        assert sums is not None
        if sums is not self._sums():
            self._terms, self._sums = [], weakref.ref(sums)
        term = scaled(dtensor.local(loss.detach()).reshape(()), 1.0 if summed else weight)
        # The mean over no items is NaN.
        if isinstance(weight, torch.Tensor):
            self._terms.append(torch.where(weight.to(term.device) > 0, term, 0))
        elif weight:
            self._terms.append(term)

    def close(self) -> None:
        """Call it before the step's commands, whose outcome then arrives after the loss."""
        terms, self._terms, self._mean = self._terms, [], None
        sums = self._window.sums
        if terms and sums is not None and sums is self._sums() and not sums.has_scaled_pass:
            total = torch.stack([term.to(terms[0].device) for term in terms]).sum()
            mean = total / self._window.weight
            self._mean = cuda.Download(mean if mean.is_cuda else mean.cpu())
            self._mean.start()

    def read(self) -> float | None:
        """None unless every backward pass of the step's window came from `opt.backward`."""
        mean, self._mean = self._mean, None
        return None if mean is None else float(mean.wait())
