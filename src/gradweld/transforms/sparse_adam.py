"""Adam for sparse gradients, which moves only the elements that a gradient lists."""

from gradweld import ops
from gradweld.compiler.ir.program import LISTED, TracedState
from gradweld.compiler.trace.frame import Frame, StateView, current
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import Betas, NonNegative
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.stages import RuleWithoutDecay, defines
from gradweld.recipe.transform import Arguments, refuse_complex


class _OnListed(RuleWithoutDecay):
    needs_sparse = True

    def check(self, arguments: Arguments) -> None:
        for key in (key for key in ("lr", "eps") if arguments[key] == 0):
            raise RecipeError(f"{key} must be above 0")

    def accept(self, arguments: Arguments, parameter: Parameter) -> None:
        refuse_complex(parameter)
        if parameter.tensor.is_sparse:
            raise RecipeError("the parameter itself must be dense, and only its gradient sparse")

    def suspend(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        s.listed = frame.notes["listed"] = s.listed | Value(LISTED)


@defines(_OnListed, "exp_avg", "exp_avg_sq", TracedState("listed", storage="mask"), lr=1e-3)
def sparse_adam(
    g: Value,
    p: Value,
    s: StateView,
    betas: Betas = (0.9, 0.999),
    eps: NonNegative = 1e-8,
    maximize: bool = False,
) -> Value:
    """torch's SparseAdam: Adam on the elements that a sparse gradient lists, even those of 0.

    The other weights and their moments stay as they are. eps is added before v is debiased.
    Keeps `exp_avg` and `exp_avg_sq`, and after `accumulate` the mask `listed`. It has no weight
    decay, and refuses dense gradients.
    """
    frame, listed = current(), Value(LISTED)
    if "listed" in frame.notes or not frame.variant.fresh:
        # The gradient comes from an accumulator.
        listed, s.listed = s.listed, False
    g = ops.bounded(-g if maximize else g)
    s.exp_avg = ops.where(listed, ops.lerp(s.exp_avg, g, 1 - betas[0]), s.exp_avg)
    s.exp_avg_sq = ops.where(listed, ops.lerp(s.exp_avg_sq, g * g, 1 - betas[1]), s.exp_avg_sq)
    gain = ops.sqrt(1 - betas[1] ** s.step) / (1 - betas[0] ** s.step)
    return ops.where(listed, s.exp_avg / (ops.sqrt(s.exp_avg_sq) + eps), 0) * gain
