"""Telling trained weights from freshly initialised ones, by their values.

Initialisers draw a matrix's elements independently, or make its rows orthogonal, and give all
gains one value or one distribution. Training correlates the rows, and moves each layer's gains its
own way. A few initialisers build structure into some layers, so one matrix never decides.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import torch
from torch import nn

from gradweld.errors import RecipeError
from gradweld.interop.tensors import dtensor
from gradweld.interop.tensors.checks import is_freed
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.transform import Precondition
from gradweld.transforms.presets.structure import Layer, is_norm

T = TypeVar("T")

# It reads this many matrices and gains, and a corner of each matrix, whatever the model's size.
_TENSORS, _ROWS, _COLUMNS = 64, 128, 512
# Fewer rows or elements than this show nothing.
_FEWEST = 16
# How far a statistic must lie from what chance gives, in standard deviations.
_SIGMAS = 8
# The share of matrices with correlated rows that decides alone, and the one that decides together
# with gains that are not all equal.
_MOST, _SOME = 2 / 3, 1 / 8

_ADVICE = (
    "A pretraining preset's rates would undo that. Use gw.presets.finetune(model, steps=...). To "
    "resume a run, load the optimizer's state first. To pretrain from these weights anyway, give "
    "the preset an lr_scale, such as lr_scale=1.0"
)


def precondition(
    model: nn.Module, parameters: Sequence[Parameter], layers: Sequence[Layer]
) -> Precondition:
    """That the weights are not trained yet. It holds only names, and reads no values."""
    names = {id(parameter.tensor): parameter.name for parameter in parameters}
    # Glow's ActNorm sets its gains from the first batch.
    norms = (m for m in model.modules() if is_norm(m) and "ActNorm" not in type(m).__name__)
    own = (pair for norm in norms for pair in norm.named_parameters(recurse=False))
    gains = [names[id(t)] for name, t in own if name in ("weight", "gamma", "scale", "g", "gain")]
    matrices, adapters = {}, []
    for layer in (layer for layer in layers if not layer.is_depthwise):
        parts = [layer.weight, *layer.adapters, *([] if layer.bias is None else [layer.bias])]
        matrices[names[id(layer.weight)]] = [names[id(tensor)] for tensor in parts]
        adapters += [names[id(tensor)] for tensor in layer.adapters]
    arguments = {"matrices": matrices, "gains": gains, "adapters": adapters}
    return Precondition("gradweld.presets:_refuse_trained", arguments)


def refuse_trained(
    tensors: Mapping[str, torch.Tensor],
    updated: Collection[str],
    *,
    matrices: Mapping[str, Sequence[str]],
    gains: Sequence[str],
    adapters: Sequence[str],
) -> None:
    """Raises if the layers that the preset updates are trained. Frozen layers do not count.

    `matrices` has the names of each layer's weight, adapters and bias, by the weight's name.
    """
    # Adapters change their frozen base, whose matrices may be quantised. Its gains can be read.
    adapts = any(name in updated for name in adapters)
    gains = [name for name in gains if name in tensors and (adapts or name in updated)]
    moving = [
        n for n, parts in matrices.items() if n in tensors and any(p in updated for p in parts)
    ]

    vectors = {name: _corner(tensors[name]).flatten() for name in _spread(gains)}
    uneven = {name: v for name, v in vectors.items() if len(v) >= _FEWEST and v.std() > 0}
    corners = {name: _corner(tensors[name]) for name in _spread(moving)}
    large = {name: corner for name, corner in corners.items() if min(corner.shape) >= _FEWEST}
    learnt = [name for name, corner in large.items() if _has_correlated_rows(corner)]
    if len(learnt) > max((_SOME if uneven else _MOST) * len(large), 1):
        evidence = (
            f"{len(learnt)} of {len(large)} sampled matrices, such as {learnt[0]}, have rows that "
            "are more alike than random ones"
        )
    elif pair := _unlike(uneven):
        evidence = f"the gains {pair[0]} and {pair[1]} have moved apart"
    else:
        return
    raise RecipeError(f"the model is trained already: {evidence}. {_ADVICE}")


def _spread(items: Sequence[T]) -> list[T]:
    count = min(len(items), _TENSORS)
    return [items[i * len(items) // count] for i in range(count)]


def _corner(tensor: torch.Tensor) -> torch.Tensor:
    """Of this rank's part, as a matrix on the host. It is empty if the values cannot be read."""
    part = dtensor.local(tensor).detach()
    is_plain = type(part) is torch.Tensor and part.layout is torch.strided and not part.is_meta
    if not (is_plain and part.is_floating_point() and part.numel()) or is_freed(part):
        return torch.empty(0, 0)
    if part.ndim < 2:
        return part.reshape(1, -1).cpu().double()
    # An expert is far larger than a convolution's kernel.
    if part.ndim == 3 and min(part.shape[1:]) >= _FEWEST:
        part = part[0]
    return part[:_ROWS, :_COLUMNS].flatten(1)[:, :_COLUMNS].cpu().double()


def _has_correlated_rows(matrix: torch.Tensor) -> bool:
    """Whether the rows' products are larger than they would be with random signs.

    The baseline keeps each element's size, so it holds for any scale, sparsity or distribution.
    """
    # Training makes no exact copies. Initialisers for upsampling do.
    matrix = torch.unique(torch.unique(matrix, dim=0), dim=1)
    if min(matrix.shape) < _FEWEST:
        return False
    rows = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    rows = nn.functional.normalize(rows - rows.mean(1, keepdim=True), dim=1)
    squares, length = (rows @ rows.T).square(), rows.shape[1]
    # Centring has taken one degree of freedom.
    expected = rows.square() @ rows.square().T * length / (length - 1)
    squares, expected = squares.triu(1), expected.triu(1)
    excess, deviation = (squares - expected).sum(), math.sqrt(2) * expected.norm()
    return bool(excess > max(_SIGMAS * deviation, 0.1 * expected.sum()))


def _unlike(gains: Mapping[str, torch.Tensor]) -> tuple[str, str] | None:
    """Two gains of one length whose means are too far apart to be drawn from one distribution."""
    by_length = defaultdict(list)
    for name, gain in gains.items():
        by_length[len(gain)].append((float(gain.mean()), float(gain.var()), name))
    for length, alike in by_length.items():
        (low, low_variance, first), (high, high_variance, second) = min(alike), max(alike)
        if high - low > _SIGMAS * math.sqrt((low_variance + high_variance) / length):
            return first, second
    return None
