"""Finding the clips in a recipe, and running a trainer's clip on a window's gradients."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from gradweld import compat
from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.program import GRADIENT, WEIGHT
from gradweld.compiler.trace.frame import Variant
from gradweld.engine.gradients.sweeps import multiply
from gradweld.interop.tensors import dtensor
from gradweld.recipe import chain
from gradweld.recipe.resolve import Recipe
from gradweld.recipe.transform import Stage, Transform
from gradweld.transforms import gradient
from gradweld.transforms.rules import sgd

_CLIPS = (gradient.clip_norm, gradient.clip_value, gradient.adaptive_clip, compat.tf_clip_norm)


def is_clip(transform: Transform) -> bool:
    """Whether it is a built-in clip, or a rule that clips, as neon's can."""
    limits = (transform.arguments.get(name) for name in ("clip_norm", "clip_value"))
    return transform.definition in _CLIPS or any(limits)


def is_own_norm_clip(transform: Transform) -> bool:
    """Whether it is a gradient transform whose result depends on a norm of the gradient."""
    definition = transform.definition
    if definition.stage is not Stage.GRADIENT or definition.records or definition.holds:
        return False
    recipe = Recipe([transform, sgd(lr=1.0)])
    links = ((i, chain.form_of(t.definition, t.arguments)) for i, t in recipe.transforms.items())
    programs = chain.trace(recipe, chain.Signature(tuple(links), 2, frozenset()), Variant(), "")
    weights = [node for program in programs for key, node in program.stores if key == WEIGHT]
    return ir.load(GRADIENT) in ir.walk(node for node in ir.walk(weights) if node.op == "sumsq")


def clip_norm(parameters: Iterable[Tensor], limit: float, order: float, unit: Any) -> Tensor:
    """torch's `clip_grad_norm_`, where `.grad` is `unit` times the true gradient."""
    parameters = list(parameters)
    # torch cannot take one norm over plain tensors and DTensors, or over several meshes.
    by_mesh = defaultdict(list)
    for grad in (p.grad for p in parameters if p.grad is not None):
        by_mesh[getattr(grad, "device_mesh", None)].append(grad)
    norms = [dtensor.whole(nn.utils.get_total_norm(part, order)) for part in by_mesh.values()]
    total = norms[0] if len(norms) == 1 else nn.utils.get_total_norm(norms, order)
    norm: Tensor = total / unit
    if limit < math.inf:
        sharded = [p for p in parameters if dtensor.is_distributed(p)]
        multiply(sharded, (limit / (norm + 1e-6)).clamp(max=1.0))
        plain = [p for p in parameters if not dtensor.is_distributed(p)]
        nn.utils.clip_grads_with_norm_(plain, limit, norm)
    return norm


def clip_value(parameters: Iterable[Tensor], limit: float, unit: Any) -> None:
    """torch's `clip_grad_value_`, where `.grad` is `unit` times the true gradient."""
    for grad in (dtensor.local(p.grad) for p in parameters if p.grad is not None):
        # An overflow must stay one, for the guard and the loss scale to see it.
        grad.copy_(grad.clamp(-limit * unit, limit * unit).where(grad.isfinite(), grad))
