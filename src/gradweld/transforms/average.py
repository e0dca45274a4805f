"""Averages of the weights, for evaluation, for export and for a teacher."""

from typing import Annotated, Any, Literal

from torch import nn

from gradweld import ops
from gradweld.compiler.ir.node import SCALAR
from gradweld.compiler.ir.program import UPDATES, TracedState
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Number, Value
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import Fraction, Mark, Range
from gradweld.recipe.stages import Average, defines
from gradweld.recipe.transform import Arguments

# From the mean of all updates with equal shares, whose width is the root of 1/12, down.
WIDTHS = Range(0, 0.2886, "(]")

Teacher = Annotated[nn.Module | None, Mark.OBJECT]


class _Exponential(Average):
    def check(self, arguments: Arguments) -> None:
        super().check(arguments)
        if arguments["start"] == "teacher" and (arguments["into"] is None or arguments["debias"]):
            raise RecipeError('start="teacher" needs into=, and has no share under debias=True')

    def debiases(self, arguments: Arguments) -> bool:
        return _debiases(arguments["debias"], arguments["start"], arguments["into"])

    def rate(self, arguments: Arguments, updates: Any) -> Any:
        return 1 - arguments["decay"]


class PowerAverage(Average):
    def check(self, arguments: Arguments) -> None:
        super().check(arguments)
        if not isinstance(arguments["width"], float):
            raise RecipeError("width must be a plain number, since it describes the whole run")

    def rate(self, arguments: Arguments, updates: Any) -> Any:
        return _power_rate(arguments["width"], updates)


@defines(
    _Exponential, "ema", *(TracedState(f"ema_{key}", SCALAR) for key in ("step", "mass", "total"))
)
def ema(
    before: Value,
    p: Value,
    s: StateView,
    decay: Fraction,
    start: Literal["weights", "zero", "teacher", None] = None,
    debias: Literal[True, False, None] = None,
    *,
    name: str | None = None,
    buffers: Literal[True, False, None] = None,
    into: Teacher = None,
) -> None:
    """An exponential moving average of the weights.

        e <- decay * e + (1 - decay) * p

    It moves on every applied update, also for a parameter without a gradient, such as an idle
    expert. A parameter that never needed a gradient has no average until it gets one. The average
    is fp32, or fp64 for fp64 weights.

    Args:
        start: Where it starts: at the "weights" just before the first update, at "zero", or at the
            "teacher".
        debias: Makes it a weighted mean of the updated weights alone, in which the start has no
            share. That is the default, unless there is a `start` or a teacher.
        name: Tells several averages apart, as in `opt.averaged(name)`. Entries with one name and
            different `on=` make one average, for example with a decay for each layer.
        buffers: By default, buffers whose names start with `running_` are averaged too, if `on=`
            selects them or the layer before them. True averages all floating-point buffers that it
            selects and copies the others, as torch's `AveragedModel(use_buffers=True)` does. False
            averages none.
        into: A teacher: another module with the model's names and shapes, whose parameters hold the
            average. It starts from its own values. If those differ from the model's, say which is
            meant with `start`.
    """
    is_first, rate = s.ema_step == 0, 1 - decay
    moves = ops.floor(s.ema_step)
    if debias and into is None:
        s.ema_mass = ops.lerp(s.ema_mass, 1, rate)
    elif debias:
        # A teacher must hold the mean itself, and not a sum that is still to be divided.
        s.ema_total = ops.lerp(s.ema_total, 1, rate)
        rate = ops.where(s.ema_total > 0, rate / s.ema_total, 1)
    elif _debiases(debias, start, into):
        # The counter's fraction is half the share that the start would still have. A counter of
        # its own would keep distributed checkpoints without it from loading.
        left = decay * ops.where(is_first, 1, 2 * (s.ema_step - moves))
        moves, rate = moves + left / 2, ops.where(left < 1, rate / (1 - left), 1)
    elif start in ("weights", "zero") or into is None:
        s.ema = ops.where(is_first, 0 if start == "zero" else before, s.ema)
    s.ema_step = moves + 1
    s.ema = ops.lerp(s.ema, p, rate)


def _debiases(debias: bool | None, start: str | None, into: Any) -> bool:
    return start is None and into is None if debias is None else debias


@defines(PowerAverage, "ema", TracedState("ema_step", SCALAR))
def power_ema(
    before: Value,
    p: Value,
    s: StateView,
    width: Annotated[float, WIDTHS],
    *,
    name: str | None = None,
    buffers: Literal[True, False, None] = None,
    into: Teacher = None,
) -> None:
    """An average whose memory grows with the run (Karras et al., 2024).

    It is `ema` with the decay (1 - 1/t)^(gamma + 1) on update t. `width` sets gamma: it is the
    standard deviation of the updates' ages in the average, as a share of the run so far. From
    snapshots of two such averages, `gw.posthoc.mix` makes one of any other width.

    The average therefore lengthens as the run goes on. Widths go up to 0.2886, which gives all
    updates equal shares. The other arguments are those of `ema`.
    """
    s.ema_step += 1
    start = ops.where(s.ema_step == 1, before, s.ema)
    s.ema = ops.lerp(start, p, _power_rate(width, Value(UPDATES)))


@power_ema.evaluated_as
@ema.evaluated_as
def _(p: Value, s: StateView, into: Any, debias: Any = None, **_: Any) -> Value:
    if debias and into is None:
        return ops.where(s.ema_mass > 0, s.ema / s.ema_mass, p)
    return ops.where(s.ema_step > 0, s.ema, p)


def exponent(width: Any) -> Any:
    """The largest root gamma of (gamma + 2)^2 (gamma + 3) = (gamma + 1) / width^2."""
    # Newton's method, from above. Unlike a library's solver, it also runs on traced values.
    gamma, slope = 1 / width - 2, 1 / (width * width)
    for _ in range(8):
        error = (gamma + 2) * (gamma + 2) * (gamma + 3) - (gamma + 1) * slope
        gamma = gamma - error / ((gamma + 2) * (3 * gamma + 8) - slope)
    return gamma


def _power_rate(width: Number, updates: Any) -> Any:
    return 1 - (updates / (updates + 1)) ** (exponent(width) + 1)
