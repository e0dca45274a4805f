"""What the IR knows of work on whole matrices, which runs in torch between the kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class View(NamedTuple):
    """How a stored tensor divides into matrices. The default leaves it as it is."""

    # All dimensions but the last two count the matrices of a stack.
    stacked: bool = False
    # Any other tensor of more than two dimensions becomes (outputs, rest).
    flatten: bool = False
    transposed: bool = False
    # A number of equal blocks, or the sizes of unequal ones. Sizes may repeat down the axis.
    rows: int | tuple[int, ...] = 1
    columns: int | tuple[int, ...] = 1

    @property
    def cuts(self) -> bool:
        """Whether it transposes the matrices or divides them into blocks."""
        return (self.transposed, self.rows, self.columns) != (False, 1, 1)

    def regroups(self, ndim: int) -> bool:
        """Whether a reduction over each matrix differs from one over the stored tensor."""
        return self.cuts or (self.stacked and ndim > 2)


class Shaped(NamedTuple):
    """The shape of state that does not have its parameter's: `function(*matrix, **options)`."""

    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]
    view: View


@dataclass(frozen=True)
class Placeholder:
    """Stands for one of a `call` node's arguments, by its number."""

    number: int


class TracedCall(NamedTuple):
    """A torch function that runs on each matrix of a view."""

    function: Callable[..., Any]
    # What it is called with: constants, `Placeholder`s, and tuples of these.
    arguments: tuple[Any, ...]
    results: int
    view: View
    # The function takes a stack of matrices, and not one.
    batched: bool = False
    # For each result, the `Placeholder` to keep if the function fails.
    otherwise: tuple[Placeholder, ...] = ()
    # The function is called once for all parameters, with a list of `Task`s, and gives a dict of
    # results by parameter.
    joint: bool = False
    # Tells apart constants that compare as equal, such as 1, 1.0 and True.
    text: str = ""
    # For a call on all members of a tuple: its transform's position, and its number in that.
    together: tuple[int, int] | None = None
    # The places of such a call's arguments that are weights, and that are state with a shape.
    weights: frozenset[int] = frozenset()
    states: frozenset[int] = frozenset()

    @property
    def name(self) -> str:
        function = getattr(self.function, "func", self.function)
        return str(getattr(function, "__name__", type(function).__name__)).strip("_")


class Task(NamedTuple):
    """One parameter in a joint call."""

    # Its `TrainedParam`.
    param: Any
    # None if it takes no part in this step.
    arguments: tuple[Any, ...] | None


class CallResult(NamedTuple):
    """One result of a call."""

    number: int
    # The type in which kernels read it. None is that of the arithmetic.
    dtype: torch.dtype | None = None
