"""Figures for each parameter, taken inside the passes that run anyway."""

import inspect
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from gradweld import ops
from gradweld.compiler.ir import node as ir
from gradweld.compiler.trace.frame import Frame, StateView, current
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import Count, Mark, Range
from gradweld.recipe.stages import Gradient, defines
from gradweld.recipe.transform import Arguments, Transform


@dataclass(frozen=True, repr=False)
class _Sinks:
    """Where the stats go."""

    each: tuple[Any, ...]

    def __call__(self, stats: Any) -> None:
        for sink in self.each:
            if hasattr(sink, "add_scalar"):
                stats.write(sink)
            else:
                sink(stats)

    def __deepcopy__(self, memo: Any) -> Self:
        # A writer holds a file and a thread, so the copies of an optimizer must share it.
        return self

    def __repr__(self) -> str:
        names = (s.__name__ if inspect.isroutine(s) else type(s).__name__ for s in self.each)
        return f"[{', '.join(names)}]"


class _Monitor(Gradient):
    records = True

    def __call__(self, *args: Any, **kwargs: Any) -> Transform:
        transform = super().__call__(*args, **kwargs)
        if (to := transform.arguments["to"]) is None:
            return transform
        sinks = _Sinks(tuple(to) if isinstance(to, list | tuple) else (to,))
        for sink in sinks.each:
            if not (callable(sink) or hasattr(sink, "add_scalar")):
                raise RecipeError(
                    f"monitor: to= takes a SummaryWriter or a function of the stats; got {sink!r}"
                )
        return replace(transform, arguments={**transform.arguments, "to": sinks})

    def as_given(self, arguments: Arguments) -> Arguments:
        return {**arguments, "to": arguments["to"] and arguments["to"].each}

    def finish(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        size = ops.norm(frame.before)
        frame.output("weight_norm", size)
        frame.output("update_ratio", ops.norm(frame.p - frame.before) / size)


@defines(_Monitor)
def monitor(
    g: Value,
    p: Value,
    s: StateView,
    to: Annotated[Any, Mark.OBJECT] = None,
    every: Count = 1,
    histograms: Annotated[int, Range(0, ends="[)")] = 0,
) -> Value:
    """Measures each parameter's gradient, as it stands here, and its weight and update.

    At either end of a recipe, it sees the gradient before the recipe's clips. A clip in your loop
    has acted by then.

    `opt.stats` has the last step's figures, `gw.plot(opt)` draws the run, and `opt.diagnose()` says
    what looks wrong. `to` is TensorBoard's `SummaryWriter`, a function of the stats, or a list of
    these. It gets every `every`-th update, and each skip. `histograms=n` takes histograms on every
    n-th update, in a pass of their own, and sends that update too.

    The figures come from the passes that the step makes anyway, and do not change the update. A
    recipe may have one monitor. Among the gradient transforms it sees the gradient at its place, so
    put it after `accumulate` to see the mean.

    - `grad_norm`, `grad_max`: the gradient's L2 norm and largest absolute value, without the loss
      scale.
    - `nonfinite`: how many of its elements are inf or NaN.
    - `weight_norm`: the weight's L2 norm before the update.
    - `update_ratio`: the norm of the change over `weight_norm`, with decay and constraints, before
      any rounding to 16 bits. It is inf when a weight leaves zero.

    A figure that was not measured is NaN: all of them for a parameter without a gradient, and the
    last two in a skipped step.

    Histograms have 64 bins, and cost a copy of each tensor to the host. Their gradient is that
    call's `.grad`, unscaled and before any transform. With `update_in_backward=True` only the
    weights have them.

    A deep copy of the optimizer sends to the same place. An optimizer that holds a writer cannot be
    pickled, but its `state_dict()` can.
    """
    # With the factor outside, the guard's pass takes these, so a skipped step has them too.
    core, factor = ir.split_factor(g.node)
    size = abs(Value(core))
    frame = current()
    frame.output("grad_norm", ops.norm(g))
    frame.output(
        "grad_max", ops.maximum(ops.amax(size), 0) * (1 if factor is None else abs(Value(factor)))
    )
    frame.output("nonfinite", ops.sum(~ops.isfinite(Value(core))))
    return g
