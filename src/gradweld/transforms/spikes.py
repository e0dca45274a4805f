"""Guards against gradients that are finite, but far larger than the recent ones."""

from collections.abc import Sequence
from typing import Annotated, Any

from gradweld import ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Value
from gradweld.recipe.arguments import Fraction, Limit, NonNegative, Positive, Range
from gradweld.recipe.stages import gradient, skip
from gradweld.recipe.state import State


@skip(state={"norms": State(lambda *, window: (window,)), "count": State(())})
def skip_spikes(
    g: Value,
    p: Value,
    s: Any,
    sigmas: Positive = 6,
    window: Annotated[int, Range(4, 1024, "[]")] = 128,
) -> Value:
    """Skips a step whose gradient norm is over `sigmas` deviations above the last `window` ones.

    It starts once it has seen half a window. A skipped norm enters the window too, so a lasting
    change is soon accepted. Put it before any clip, which would hide the spike.

    Put it before `accumulate` too. No weight, moment, average or schedule moves in a skipped step.
    `report.skipped_by` then names this skip, and `report.culprit` the parameter with the largest
    gradient. The loss scale stays, and more than `max_skips` in a row raise.
    """
    norm, count = ops.norm(g, over="global"), s.count
    mean = _sum(s.norms) / ops.maximum(count, 1)
    variance = (_sum([x * x for x in s.norms]) - count * mean * mean) / ops.maximum(count - 1, 1)
    # The floor is for norms that differ by rounding alone.
    margin = ops.maximum(sigmas * ops.sqrt(ops.maximum(variance, 0)), 1e-6 * mean)
    is_known: Value = count >= max(window // 2 - 1, 2)
    s.norms, s.count = [*s.norms[1:], norm], ops.minimum(count + 1, window)
    return is_known & (norm > mean + margin)


def _sum(values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return _sum(values[:half]) + _sum(values[half:]) if half else values[0]


@gradient(state={"usual_norm": State(())})
def clip_history(
    g: Value,
    p: Value,
    s: StateView,
    ratio: Positive = 1.05,
    decay: Fraction = 0.98,
    warmup: NonNegative = 100,
    max_norm: Limit = 1.0,
) -> Value:
    """AdaGC (arXiv 2502.11034): limits each tensor's gradient norm to `ratio` times its usual one.

    That is a moving average of its clipped norms, with this `decay`. For the first `warmup`
    updates, the limit is `max_norm` and the usual norm is the least one seen. A gradient of 0 does
    not count. No global norm is needed, so this clip also serves `update_in_backward`.
    """
    norm, usual = ops.norm(g), s.usual_norm
    is_early = (s.step <= warmup) | (usual == 0)
    limit = ops.where(is_early, max_norm, ratio * usual)
    clipped = ops.minimum(norm, limit)
    least = ops.where(usual > 0, ops.minimum(usual, clipped), clipped)
    moved = ops.where(is_early, least, ops.lerp(clipped, usual, decay))
    s.usual_norm = ops.where(norm > 0, moved, usual)
    return g * ops.where(norm > limit, limit / norm, 1)
