"""What the last step did."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """What the last `step()` or `flush()` did."""

    updated: bool = False
    """The weights changed. Not so after a skip, or if the window weighed 0 or was only held."""
    skipped: bool = False
    """A gradient was not finite, or a skip of the recipe has fired, so nothing changed."""
    culprit: str | None = None
    """The last parameter in the model's order with such a gradient, from which it spread.

    After a skip of the recipe, it is the one with the largest gradient.
    """
    grad_norm: float | None = None
    """The norm of this call's gradient, unscaled and before any transform.

    None if neither the guard nor a clip measured it.
    """
    weight: float | None = None
    """The window's weight over all replicas. None if none was declared."""
    loss_scale: float = 1.0
    """The factor that this step's gradients carried."""
    updates: int = 0
    """The updates so far."""
    skips: int = 0
    """The skipped steps so far."""
    skipped_by: str | None = None
    """The name of the recipe's skip that has left this step out, such as "skip_spikes"."""
    estimated_lr: float | None = None
    """What the first rule that estimates its own rate now multiplies `lr` by, as Prodigy's d."""

    def __repr__(self) -> str:
        """The fields, without the last two while they are None."""
        unused = ("skipped_by", None), ("estimated_lr", None)
        shown = (pair for pair in vars(self).items() if pair not in unused)
        return f"Report({', '.join(f'{key}={value!r}' for key, value in shown)})"

    def scalars(self) -> dict[str, float]:
        """The numbers, for a logger."""
        keys = ("grad_norm", "weight", "loss_scale", "updates", "skips", "estimated_lr")
        return {key: float(value) for key in keys if (value := getattr(self, key)) is not None}
