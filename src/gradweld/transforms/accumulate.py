"""Accumulation across calls of `step()`."""

import math

import torch

from gradweld import ops
from gradweld.compiler.ir.node import SCALAR
from gradweld.compiler.ir.program import CALL_WEIGHT, EPSILON, HELD_WEIGHT, TracedState
from gradweld.compiler.trace.frame import StateView, current
from gradweld.compiler.trace.value import Value
from gradweld.recipe.arguments import Count
from gradweld.recipe.stages import Gradient, defines

_FP32 = torch.finfo(torch.float32)


class Accumulator(Gradient):
    exclusive = holds = True


@defines(Accumulator, "accumulated", TracedState("accumulated_calls", SCALAR))
def accumulate(g: Value, p: Value, s: StateView, k: Count, average: bool = True) -> Value:
    """Accumulates gradients over k calls of `step()`, and updates on every k-th call.

    It is for loops that call `step()` after every micro-batch. Transforms before it see each
    call's gradient. Those after it see the weighted mean of the k gradients, or their sum with
    `average=False`. A non-finite call is dropped and not counted. `flush()` applies a last window
    of fewer than k calls. The buffer is at least fp32 and is saved in checkpoints. A sum that
    would overflow stays at the largest finite number.

    Each call counts by its window's weight, or as 1 if none was declared. `zero_grad()` never
    touches the buffer. A recipe has one `accumulate` at most.
    """
    frame, weight = current(), Value(CALL_WEIGHT)
    total = s.accumulated
    if frame.variant.fresh:
        # Finite gradients have passed the guard, and a clip would make NaN of an infinite sum.
        largest = ops.where(Value(EPSILON) < _FP32.eps, math.inf, _FP32.max)
        share = weight * g if average else ops.where(weight > 0, g, 0)
        total = ops.clamp(total + share, -largest, largest)
    else:
        # A parameter without a gradient in this call is updated if it had one in an earlier call.
        frame.active &= s.accumulated_calls > 0
    if frame.variant.hold:
        s.accumulated, s.accumulated_calls = total, s.accumulated_calls + 1
        return total
    s.accumulated = s.accumulated_calls = 0
    weight = weight + Value(HELD_WEIGHT)
    frame.gate = weight > 0
    return total * (1 / weight) if average else total
