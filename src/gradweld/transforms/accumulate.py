"""Accumulation across calls of `step()`."""

import math

import torch

from gradweld import ops
from gradweld.ir.program import CALL_WEIGHT, EPSILON, HELD, HELD_WEIGHT
from gradweld.recipe.arguments import Count
from gradweld.recipe.stages import Gradient, defines
from gradweld.trace.frame import StateView, current
from gradweld.trace.value import Value

_FP32 = torch.finfo(torch.float32)


class Accumulator(Gradient):
    exclusive = holds = True


@defines(Accumulator, "accumulated", HELD)
def accumulate(g: Value, p: Value, s: StateView, k: Count, average: bool = True) -> Value:
    """For loops that call `step()` after every micro-batch: updates on every k-th call.

    Transforms before it see each call. Those after it see the mean of the calls, by their
    weights, or their sum. A non-finite call is dropped and not counted. `flush()` applies a
    short last window. The buffer is at least fp32, and is saved in checkpoints. A sum beyond its
    range stays at the largest number.
    """
    frame, weight = current(), Value(CALL_WEIGHT)
    total = s.accumulated
    if frame.phase.fresh:
        # Finite gradients have passed the guard, and a clip would make NaN of an infinite sum.
        largest = ops.where(Value(EPSILON) < _FP32.eps, math.inf, _FP32.max)
        total = ops.clamp(total + (weight * g if average else g), -largest, largest)
    if frame.phase.hold:
        s.accumulated, s.accumulated_calls = total, s.accumulated_calls + 1
        return total
    s.accumulated = s.accumulated_calls = 0
    weight = weight + Value(HELD_WEIGHT)
    frame.gate = weight > 0
    return total * (1 / weight) if average else total
