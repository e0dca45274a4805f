"""For tables whose gradients are sparse: moving only the listed rows, and Adagrad by the row."""

from gradweld import ops
from gradweld.compiler.ir.program import LISTED
from gradweld.compiler.trace.frame import StateView, current
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import NonNegative
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.stages import Constraint, defines, rule
from gradweld.recipe.state import State
from gradweld.recipe.transform import Arguments, refuse_complex


class _Lazy(Constraint):
    exclusive = needs_sparse = comes_last = True

    def accept(self, arguments: Arguments, parameter: Parameter) -> None:
        refuse_complex(parameter)


@defines(_Lazy)
def lazy(p: Value, s: StateView) -> Value:
    """Moves only the rows that a sparse gradient lists, as torch's SparseAdam does, for any rule.

    The other rows keep their weights and their state: they neither coast nor decay. `step` counts
    every update, and an average still moves in all rows. It may stand anywhere in the recipe, and
    refuses dense gradients.
    """
    frame, listed = current(), Value(LISTED)
    if not frame.variant.fresh:
        raise RecipeError(
            "it cannot tell which rows an accumulate's earlier calls listed. Sum the micro-batches "
            "in .grad instead, with one opt.backward for each"
        )
    for state, new in list(frame.states.items()):
        kept, is_listed = range(frame.ndim) if state.extent is None else state.extent, listed
        if new.node is state.node or not (state.extent is None or 0 in kept):
            continue
        for dim in (dim for dim in range(frame.ndim) if dim not in kept):
            is_listed = ops.sum(ops.where(is_listed, 1.0, 0.0), over="axis", dim=dim) > 0
        frame.write(state, ops.where(is_listed, new, Value(state.node)))
    return ops.where(listed, p, frame.before)


@rule(state={"sum": State(reduced=1)}, lr=1e-2)
def rowwise_adagrad(g: Value, p: Value, s: StateView, eps: NonNegative = 1e-8) -> Value:
    """Adagrad with one number for each row, as FBGEMM has it for embedding tables.

    It keeps `sum`, to which it adds each row's mean of g^2, and moves by g / (sqrt(sum) + eps).
    Decay is decoupled. For a vector it is plain Adagrad.
    """
    if ops.ndim() > 2:
        raise RecipeError("it takes tables and vectors. Leave this tensor out with on=")
    s.sum = s.sum + (ops.mean(g * g, over="axis", dim=1) if ops.ndim() > 1 else g * g)
    return g * (1 / (ops.sqrt(s.sum) + eps))
