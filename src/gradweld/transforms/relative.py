"""Steps in proportion to the size that the weights had when training began."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import torch
from torch import nn

from gradweld import ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.interop.tensors import dtensor
from gradweld.recipe.arguments import Limit, Mark, Positive
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.stages import Update, defines
from gradweld.recipe.state import State
from gradweld.recipe.transform import Arguments

# The inputs from whose outputs the size of a quantised layer is estimated.
_PROBES = 32


class _Relative(Update):
    reads_other_weights = True

    def check(self, arguments: Arguments) -> None:
        like = arguments["like"] or {}
        if not isinstance(like, Mapping) or not all(
            isinstance(x, nn.Module) for x in like.values()
        ):
            raise RecipeError("like must map names of parameters to layers")

    def has_initial(self, arguments: Arguments) -> bool:
        return bool(arguments["like"])

    def initial(self, arguments: Arguments, parameter: Parameter, seed: int) -> Arguments:
        name = next((name for name in parameter.names if name in arguments["like"]), None)
        return {} if name is None else {"size": _root_mean_square(arguments["like"][name])}


@defines(_Relative, {"size": State((), start=-1)})
def relative(
    u: Value,
    g: Value,
    p: Value,
    s: StateView,
    floor: Positive = 0.01,
    ceiling: Limit = math.inf,
    *,
    like: Annotated[Mapping[str, nn.Module] | None, Mark.OBJECT] = None,
) -> Value:
    """Multiplies the step by the root mean square of the first weights, within floor and ceiling.

    Under Adam, the rate is then the share by which a step changes a weight. `like` maps names of
    parameters to layers whose weight gives the size instead, as a LoRA's base layer does.
    """
    s.size = ops.where(s.size < 0, ops.sqrt(ops.mean(p * p)), s.size)
    return u * ops.clamp(s.size, floor, ceiling)


@torch.no_grad()
def _root_mean_square(layer: Any) -> float:
    weight: Any = getattr(layer, "weight", None)
    if weight is not None and weight.is_meta:
        return 0.0
    is_plain = type(weight) in (torch.Tensor, nn.Parameter) or dtensor.is_distributed(weight)
    if is_plain and weight.dtype.is_floating_point and weight.dtype.itemsize > 1:
        # By rows, since one sum of so many squares would lose digits.
        rows = torch.linalg.vector_norm(
            weight.flatten(1), dim=1, dtype=torch.promote_types(weight.dtype, torch.float32)
        )
        return float(dtensor.whole(rows).norm()) / weight.numel() ** 0.5  # type: ignore[no-any-return]
    # A quantised layer shows its weights only through its outputs.
    held = [*layer.parameters(), *layer.buffers()]
    dtype = next((x.dtype for x in held if x.is_floating_point() and x.itemsize > 1), torch.float32)
    inputs = torch.randn(_PROBES, layer.in_features, generator=torch.Generator().manual_seed(0))
    inputs = inputs.to(held[0].device, dtype)
    outputs = (layer(inputs) - layer(torch.zeros_like(inputs))).float()
    return float((outputs.square().mean() / layer.in_features).sqrt())
