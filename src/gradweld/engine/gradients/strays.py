"""Noticing backward passes that reach an optimizer's parameters and are not the optimizer's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, strided

from gradweld.engine.gradients.sweeps import holds_anything
from gradweld.interop.autograd import TensorHooks

# How many of the witness's values are read after each pass, on the CPU.
_PROBE = 4096


class Strays:
    """Hooks one parameter, the witness. Its gradient tells whether all were cleared before a pass.

    Afterwards, gradients that were cleared and filled again look just like edited ones.
    """

    def __init__(self) -> None:
        self._before = TensorHooks(self._before_adding)
        self._after = TensorHooks(self._after_adding, accumulated=True)
        self._witness: Tensor | None = None
        self.stop()

    def stop(self) -> None:
        self.is_watching = self.seen = self._was_nonzero = False
        # Whether the witness had a gradient before each stray pass. A tensor is read only on
        # demand, since in a GAN such passes are the rule and must not wait for the device.
        self._held: Any = None
        self._always_held: Any = True

    def watch(self, leaves: Sequence[Tensor], everywhere: bool) -> None:
        """With `everywhere`, it also sees a pass that reaches the other leaves only."""
        self.is_watching = True
        for witness in reversed(leaves):
            if witness.grad is not None:
                break
        else:
            return
        if witness is not self._witness or everywhere:
            self._witness = witness
            self._before.move_to([witness])
            self._after.move_to(leaves if everywhere else [witness])
        self._was_nonzero = self._starts_nonzero()

    def found_them_cleared(self) -> bool:
        return self.seen and not self._always_held

    def may_be_zeroed(self) -> bool:
        """`grad.data.zero_()` leaves no trace but the values, which cost no wait on the CPU."""
        return self._was_nonzero and not self._starts_nonzero()

    def _starts_nonzero(self) -> bool:
        gradient: Any = getattr(self._witness, "grad", None)
        if type(gradient) is not Tensor or not gradient.is_cpu or gradient.layout is not strided:
            return False
        return bool((gradient.flatten()[:_PROBE] if gradient.numel() > _PROBE else gradient).any())

    def _before_adding(self, _: Tensor) -> None:
        """`torch.autograd.grad` comes here too, but never to `_after_adding`."""
        if self.is_watching and self._witness is not None:
            self._held = self._witness.grad is not None and holds_anything(self._witness.grad)

    def _after_adding(self, leaf: Tensor) -> None:
        if self.is_watching:
            self.seen = True
            # FSDP2 calls only this hook. Then the gradients are taken to have been cleared.
            if leaf is self._witness:
                self._always_held &= False if self._held is None else self._held
