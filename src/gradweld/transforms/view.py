"""Saying which matrices a stored tensor holds."""

import numbers
from typing import Annotated, Any, Literal

from gradweld.compiler import views
from gradweld.compiler.ir.call import View
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import Mark
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.selectors import matrices
from gradweld.recipe.stages import Gradient, defines
from gradweld.recipe.transform import Arguments

Cut = Annotated[int | tuple[int, ...], Mark.AS_GIVEN]


class _View(Gradient):
    gives_view = True

    def check(self, arguments: Arguments) -> None:
        for axis in "rows", "columns":
            cut: Any = arguments[axis]
            sizes = cut if isinstance(cut, tuple) and cut else (cut,)
            if not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes):
                raise RecipeError(
                    f"{axis} is a number of equal blocks, or the sizes of unequal ones; got {cut!r}"
                )

    def accept(self, arguments: Arguments, parameter: Parameter) -> None:
        shape = tuple(parameter.tensor.shape)
        stacked = parameter.is_stack if arguments["stacked"] is None else arguments["stacked"]
        views.pieces(View(**{**arguments, "stacked": stacked}), shape)


@defines(_View, on=matrices)
def view(
    g: Value,
    p: Value,
    s: StateView,
    *,
    rows: Cut = 1,
    columns: Cut = 1,
    transposed: bool = False,
    stacked: Literal[True, False, None] = None,
) -> Value:
    """Says that a stored tensor is several matrices, each of which a matrix rule treats alone.

    `rows=3` is three equal blocks of rows, as in a fused QKV weight, and `rows=(q, k, v)` gives
    unequal ones. If those sizes add up to a part of the rows, the pattern repeats, and each kind of
    row forms one matrix. `columns` cuts the inputs likewise. `transposed=True` says that the inputs
    come first, and applies before any cut. `stacked` says whether the leading dimensions count
    matrices, such as experts.

    It may stand anywhere in the recipe, and a later view replaces an earlier one. Vectors and
    elementwise rules ignore it.

    - Fused query, key and value of one size: `rows=3`. The heads of one of them: `rows=heads`.
    - The same under grouped queries: `rows=(q_rows, k_rows, v_rows)`. If they are interleaved by
      group, give the sizes of one group.
    - The heads of an output projection: `columns=heads`.
    - A `Conv1D` weight of transformers: `transposed=True`.

    Without a view, a tensor of more than two dimensions that is no stack is (outputs, rest) for
    `muon` and `galore`, while `soap` and `shampoo` give each axis a factor. A checkpoint is refused
    under another view than it was saved with.
    """
    return g
