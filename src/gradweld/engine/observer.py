"""One call of the step on its way through the engine, and those who watch it go by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gradweld.compiler.trace.frame import Variant
from gradweld.engine.report import Report
from gradweld.params.memory import Gradients
from gradweld.recipe.parameters import Parameter
from gradweld.runtime.consensus import RankStatus
from gradweld.runtime.execute.executor import Executor
from gradweld.runtime.scaling import GradientScale


@dataclass(slots=True)
class StepCall:
    variant: Variant
    scale: GradientScale
    # For all parameters, or for some from number `first` on. It is emptied after the write.
    gradients: Gradients
    first: int | None = None
    # This rank's side of the first message. None in one process.
    status: RankStatus | None = None
    # The call's own, once it is bound, and then one for each update that a backward pass made.
    executors: list[Executor] = field(default_factory=list)


@dataclass
class BegunStep:
    """The part of the coming step that a backward pass has made already."""

    variant: Variant
    scale: GradientScale
    executors: list[Executor] = field(default_factory=list)
    written: set[int] = field(default_factory=set)
    # The parameters whose gradient the guard threw away.
    dropped: set[int] = field(default_factory=set)

    @property
    def done(self) -> set[int]:
        """The parameters that `step()` must leave alone.

        Once any is written the call counts. An accumulator's earlier gradients for a dropped one
        are then due with the others.
        """
        return self.written or self.dropped


class Observer:
    """A feature that follows the step without changing it. A plain step has none.

    The methods stand in the order of their calls.
    """

    # Sparse gradients must reach `measured` in full, and not as their listed rows.
    needs_whole_gradients = False

    def check_parameters(self, parameters: Sequence[Parameter]) -> None:
        """Raises if the optimizer cannot take on these parameters."""

    def relisted(self) -> None:
        """The table lists other parameters, or lists them in another order."""

    def restarted(self) -> None:
        """The state is new: the optimizer has been built, or has loaded a checkpoint."""

    def passed(self, loss: torch.Tensor, weight: Any, summed: bool) -> None:
        """`opt.backward` has run."""

    def refreshed(self, advance: bool) -> None:
        """The table has taken in outside edits. With `advance`, a step is coming."""

    def checked(self, call: StepCall) -> None:
        """The window's gradients may be used."""

    def gathers(self, call: StepCall) -> bool:
        """Whether `measured` or `written` may take a collective. The step then waits to agree."""
        return False

    def measured(self, call: StepCall) -> None:
        """The norms are known, and nothing is written yet."""

    def written(self, call: StepCall, applied: bool | torch.Tensor) -> None:
        """`applied` says whether an update was made. It is a tensor if only a device knows."""

    def counted(self, report: Report, executors: Sequence[Executor]) -> None:
        """The outcome has reached the host, which on a GPU may be a step later."""

    def swapped(self) -> None:
        """`averaged()` has written the averaged weights into the model, or the live ones back."""
