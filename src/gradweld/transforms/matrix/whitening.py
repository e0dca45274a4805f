"""Whitening a matrix's inputs by the statistics of its gradient (arXiv 2603.09697)."""

from typing import Annotated, Any

import torch

from gradweld import linalg, ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Number, Value
from gradweld.recipe.arguments import Count, Positive, Range
from gradweld.recipe.selectors import matrices
from gradweld.recipe.stages import rule
from gradweld.recipe.state import State
from gradweld.transforms.bounds import IN_MATRIX
from gradweld.transforms.graft import Direction
from gradweld.transforms.matrix import factors

Tensors = list[torch.Tensor]
Decay = Annotated[Number, Range(0, 1, "[)")]


def _over_inputs(m: int, n: int, *, whiten_max_dim: int) -> list[tuple[int, int]]:
    return [(n, n)] * (n <= whiten_max_dim)


STATE = {"input_factor": State(_over_inputs), "whitener": State(_over_inputs, start=torch.eye)}


@rule(state=STATE, on=matrices)
def whitened(
    g: Value,
    p: Value,
    s: StateView,
    inner: Direction,
    *,
    whiten: Annotated[Number, Range(0, 0.5, "[]")] = 0.25,
    whiten_beta: Decay = 0.9,
    whiten_eps: Positive = 0.03,
    whiten_every: Count = 5,
    whiten_max_dim: Count = 4096,
) -> Value:
    """Runs a rule on whitened inputs: with D its direction for GP, steps along DP at D's norm.

    Write `gw.whitened(gw.adamw(lr=1e-2))`. It suits an output layer, whose inputs are far from
    white. It has the `whiten` arguments of `gw.muon`, and the inner rule's keep their names.
    """
    g = ops.bounded(g, IN_MATRIX)
    found = whitener(g, s, whiten, whiten_beta, whiten_eps, whiten_every)
    direction = inner(ops.call(times, g, found, batched=True))
    return ops.call(times_at_norm, direction, found, batched=True)  # type: ignore[no-any-return]


def whitener(g: Value, s: StateView, exponent: Any, beta: Any, eps: Any, every: Any) -> Any:
    """P, in a list that is empty for a matrix with too many inputs."""
    if s.due(every):
        s.input_factor = ops.call(_with_gradient, s.input_factor, g, beta, batched=True)
        s.whitener = ops.call(
            _powers, s.input_factor, exponent, eps, otherwise=s.whitener, batched=True
        )
    return s.whitener


def times(x: torch.Tensor, whitener: Tensors) -> torch.Tensor:
    return x @ whitener[0] if whitener else x


def times_at_norm(x: torch.Tensor, whitener: Tensors) -> torch.Tensor:
    if not whitener:
        return x
    result = (x := x.to(whitener[0].dtype)) @ whitener[0]
    wanted, own = (torch.linalg.matrix_norm(each, keepdim=True) for each in (x, result))
    return result.mul_(wanted / own.clamp(min=torch.finfo(own.dtype).tiny))


def _with_gradient(old: Tensors, g: torch.Tensor, beta: float) -> Tensors:
    """Each gradient counts alike, so that one spike does not fill the factor."""
    return [factors.averaged(each, factors.unit_mean(factors.gram(g, 2)), beta) for each in old]


def _powers(given: Tensors, exponent: float, eps: float) -> Tensors:
    return [linalg.power(factors.unit_mean(factor), -exponent, eps=eps) for factor in given]
