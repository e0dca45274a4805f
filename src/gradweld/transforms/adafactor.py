"""Adafactor, whose state is one number per row and one per column."""

from typing import Annotated

from gradweld import ops
from gradweld.compiler.ir.program import WEIGHT_EPSILON
from gradweld.compiler.trace.frame import Frame, StateView
from gradweld.compiler.trace.value import Number, Value
from gradweld.recipe.arguments import NonNegative, Range
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.rules import Rule
from gradweld.recipe.stages import defines
from gradweld.recipe.state import State
from gradweld.recipe.transform import Arguments, refuse_complex
from gradweld.transforms.bounds import mean_square


class _Factored(Rule):
    def accept(self, arguments: Arguments, parameter: Parameter) -> None:
        refuse_complex(parameter)


class AdafactorAsInTorch(_Factored):
    """`eps[0]=None` is the machine epsilon of the weight's type, even if that has 16 bits."""

    def apply(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        first, second = arguments["eps"]
        eps = Value(WEIGHT_EPSILON) if first is None else first, second
        super().apply(frame, s, {**arguments, "eps": eps})


@defines(
    _Factored,
    {"variance": State(), "row_var": State(reduced=-1), "col_var": State(reduced=-2)},
    lr=1e-2,
)
def adafactor(
    g: Value,
    p: Value,
    s: StateView,
    lr: NonNegative,
    beta2_decay: Annotated[Number, Range(high=0, ends="(]")] = -0.8,
    eps: Annotated[tuple[Number | None, Number], Range(0, ends="[)")] = (None, 1e-3),
    d: Annotated[Number, Range(1, ends="[)")] = 1.0,
    *,
    maximize: bool = False,
) -> Value:
    """Adafactor (Shazeer and Stern, 2018), as in torch: `lr` caps a step relative to rms(p).

        u = g / sqrt(R * C / mean(R))
        p <- p - max(eps[1], rms(p)) * min(lr, 1 / sqrt(t)) * u / max(1, rms(u) / d)

    R and C are moving means of g^2 along a tensor's last two dimensions, in which update t has the
    share t^beta2_decay. Keeps them as `row_var` and `col_var`, or `variance` for a vector. Decay is
    decoupled.

    `eps[0]=None` is the machine epsilon of the arithmetic, which is fp32 for 16-bit weights.
    `gw.optim.Adafactor` takes that of the weight's own type, as torch does. A large convolution
    kernel runs in plain torch, which is slower.
    """
    tiny = ops.epsilon() if eps[0] is None else eps[0]
    share = s.step**beta2_decay
    if ops.ndim() < 2:
        s.variance = ops.lerp(s.variance, ops.bounded(g) ** 2, share)
        inverse_root = ops.rsqrt(s.variance)
    else:
        s.row_var = ops.lerp(s.row_var, mean_square(g, -1), share)
        s.col_var = ops.lerp(s.col_var, mean_square(g, -2), share)
        rows = ops.mean(s.row_var, over="axis", dim=-2)
        # Roots of the factors, since one for each element would outlast the memory traffic.
        inverse_root = ops.rsqrt(s.row_var / ops.maximum(rows, tiny)) * ops.rsqrt(s.col_var)
    update = ops.bounded(g) * ops.minimum(inverse_root, 1 / tiny)
    size = ops.maximum(eps[1], _rms(p)) * ops.minimum(lr, ops.rsqrt(s.step))
    return update * ((-size if maximize else size) / ops.maximum(1, _rms(update) / d))


def _rms(x: Value) -> Value:
    return ops.sqrt(ops.mean(x * x))
