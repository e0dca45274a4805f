"""Adam for sparse gradients, which moves only the elements that a gradient lists."""

from gradweld import ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Value
from gradweld.recipe.arguments import Betas, Positive
from gradweld.recipe.stages import rule


@rule(state=["exp_avg", "exp_avg_sq"], lr=1e-3, weight_decay=None, sparse=True)
def sparse_adam(
    g: Value,
    p: Value,
    s: StateView,
    betas: Betas = (0.9, 0.999),
    eps: Positive = 1e-8,
    maximize: bool = False,
) -> Value:
    """torch's SparseAdam: Adam on the elements that a sparse gradient lists, even those of 0.

        p <- p - lr * m / (sqrt(v) + eps) * sqrt(1 - betas[1]^t) / (1 - betas[0]^t)

    The other weights and their moments stay as they are. eps is added before v is debiased.
    Keeps `exp_avg` and `exp_avg_sq`, and after `accumulate` the mask `listed`. It has no weight
    decay, and refuses dense gradients.
    """
    g, listed = ops.bounded(-g if maximize else g), ops.listed()
    s.exp_avg = ops.where(listed, ops.lerp(s.exp_avg, g, 1 - betas[0]), s.exp_avg)
    s.exp_avg_sq = ops.where(listed, ops.lerp(s.exp_avg_sq, g * g, 1 - betas[1]), s.exp_avg_sq)
    gain = ops.sqrt(1 - betas[1] ** s.step) / (1 - betas[0] ** s.step)
    return ops.where(listed, s.exp_avg / (ops.sqrt(s.exp_avg_sq) + eps), 0) * gain
