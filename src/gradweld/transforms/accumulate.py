"""Accumulation across calls of `step()`."""

from gradweld.ir.program import CALL_WEIGHT, HELD, HELD_WEIGHT
from gradweld.recipe.arguments import Count
from gradweld.recipe.stages import Gradient, defines
from gradweld.trace.frame import StateView, current
from gradweld.trace.value import Value


class Accumulator(Gradient):
    exclusive = holds = True


@defines(Accumulator, "accumulated", HELD)
def accumulate(g: Value, p: Value, s: StateView, k: Count, average: bool = True) -> Value:
    """For loops that call `step()` after every micro-batch: updates on every k-th call.

    Transforms before it see each call. Those after it see the mean of the calls, by their
    weights, or their sum. A non-finite call is dropped and not counted. `flush()` applies a
    short last window. The buffer is at least fp32, and is saved in checkpoints.
    """
    frame, weight = current(), Value(CALL_WEIGHT)
    total = s.accumulated
    if frame.phase.fresh:
        total = total + (weight * g if average else g)
    if frame.phase.hold:
        s.accumulated, s.accumulated_calls = total, s.accumulated_calls + 1
        return total
    s.accumulated = s.accumulated_calls = 0
    weight = weight + Value(HELD_WEIGHT)
    frame.gate = weight > 0
    return total * (1 / weight) if average else total
