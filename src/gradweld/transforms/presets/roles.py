"""Sorting a model's parameters by what they do. A layer is hidden unless there is a reason."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import nn

from gradweld.errors import RecipeError
from gradweld.recipe.arguments import nearest
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.selectors import ByName, Selector
from gradweld.transforms.presets import ends, fused
from gradweld.transforms.presets.structure import Layer, Node, commonest, read

# A very thin layer has at most so many inputs or outputs, and that many times more of the other.
_THIN, _RATIO = 16, 32


class Role(Enum):
    """A weight with several uses takes the role that comes first here."""

    # Heads, input projections, routers, and whatever else multiplies but does not suit Muon.
    OUTER = auto()
    EMBEDDING = auto()
    HIDDEN = auto()
    ADAPTER = auto()
    VECTOR = auto()


class Layout(NamedTuple):
    """The arguments of `gw.view`."""

    rows: fused.Rows = 1
    transposed: bool = False


@dataclass
class Sorted:
    # The commonest size of the hidden layers, or of all layers if none is hidden. At least 1.
    width: int
    # Every linear and convolutional layer, and stack of experts.
    layers: list[Layer]
    roles: dict[Parameter, Role] = field(default_factory=dict)
    # Of the hidden weights that are not one matrix with its outputs first.
    layouts: dict[Parameter, Layout] = field(default_factory=dict)
    # Of each layer's weight: the number of elements that one output sums over.
    inputs: dict[Parameter, int] = field(default_factory=dict)
    # The outer weights that are also looked up, as a head that is tied to an embedding is.
    tied: list[Parameter] = field(default_factory=list)
    # The weights and biases of the untied layers that write the output, and of their small heads.
    heads: list[Parameter] = field(default_factory=list)


def sort(model: nn.Module, parameters: list[Parameter], hidden: Selector | None) -> Sorted:
    """Frozen parameters are sorted too, so that they have the right rule once they are trained."""
    root = read(model)
    by_id = {id(parameter.tensor): parameter for parameter in parameters}
    owners = {layer: node for node in root.walk() for layer in node.layers}
    factors = {layer for node in root.walk() for layer in _loose_factors(node)}
    outer, heads = ends.find(root)
    if hidden is None:
        outer |= {layer for node in root.walk() for layer in (*_routers(node), *_thin(node))}
        chosen = set(root.all_layers) - outer | factors
    else:
        chosen = _selected(list(owners), hidden, by_id)

    width = commonest((layer.inputs, layer.outputs) for layer in chosen or owners)
    result = Sorted(max(width, 1), root.all_layers)
    tables = [table for node in root.walk() for table in node.tables]
    uses: list[tuple[torch.Tensor, Role]] = [(table, Role.EMBEDDING) for table in tables]
    for layer in owners:
        if layer not in chosen:
            # A plain matrix may be a head, so it too gets the lower rate.
            uses += [(tensor, Role.OUTER) for tensor in (layer.weight, *layer.adapters)]
        else:
            uses.append((layer.weight, Role.ADAPTER if layer in factors else Role.HIDDEN))
            uses += [(tensor, Role.ADAPTER) for tensor in layer.adapters]
    result.roles = roles = dict.fromkeys(parameters, Role.VECTOR)
    for tensor, role in sorted(uses, key=lambda use: -use[1].value):
        roles[by_id[id(tensor)]] = role

    for layer, node in owners.items():
        if roles[parameter := by_id[id(layer.weight)]] is Role.HIDDEN:
            if (layout := Layout(fused.rows(layer, node), layer.transposed)) != Layout():
                result.layouts[parameter] = layout
        inputs = layer.weight.shape[1:].numel() if layer.convolution else layer.inputs
        own = (by_id[id(tensor)] for tensor in (layer.weight, *layer.adapters))
        result.inputs |= {p: max(inputs, 1) for p in own}
    looked_up = set(map(id, tables))
    result.tied = [p for p in parameters if roles[p] is Role.OUTER and id(p.tensor) in looked_up]
    in_heads = {id(tensor) for layer in heads for tensor in (layer.weight, layer.bias)}
    result.heads = [p for p in parameters if id(p.tensor) in in_heads]
    return result


def _selected(layers: list[Layer], hidden: Selector, by_id: dict[int, Parameter]) -> set[Layer]:
    for leaf in hidden.leaves():
        if isinstance(leaf, ByName) and not any(map(leaf.matches, by_id.values())):
            hint = nearest(leaf.text, [parameter.name for parameter in by_id.values()])
            raise RecipeError(
                f"in hidden=, {leaf!r} matches no parameter. The nearest names are {hint}"
            )
    found = {
        layer
        for layer in layers
        if min(layer.inputs, layer.outputs) > 1 and not layer.is_depthwise
        if any(hidden.matches(by_id[id(tensor)]) for tensor in (layer.weight, *layer.adapters))
    }
    if not found:
        raise RecipeError(f"hidden={hidden!r} selects no layer's matrix")
    return found


def _thin(node: Node) -> Iterator[Layer]:
    """Depthwise kernels, and layers such as gates that are far narrower than their module."""
    width = commonest(node.shapes)
    for layer in node.layers:
        short, long = sorted((layer.inputs, layer.outputs))
        is_narrow = short <= _THIN and short < width and long >= _RATIO * short
        if layer.is_depthwise or short == 1 or is_narrow:
            yield layer


def _routers(node: Node) -> Iterator[Layer]:
    """The layers that are named so, or have one output for each of the experts beside them."""
    counts = {count for each in (node, *node.children) for count in _numbers_of_experts(each)}
    alone = [child.all_layers[0] for child in node.children if len(child.all_layers) == 1]
    for layer in node.layers + alone:
        # Shared experts may have outputs too.
        chooses = layer.outputs in (*counts, sum(counts)) and layer.outputs != layer.inputs
        is_named = any("router" in part for part in layer.path[-2:])
        if (chooses or is_named) and not (layer.is_stack or layer.convolution):
            yield layer


def _numbers_of_experts(node: Node) -> Iterator[int]:
    yield from (len(layer.weight) for layer in node.layers if layer.is_stack)
    if node.is_list and len({child.shapes for child in node.children}) == 1:
        yield len(node.children)
    elif isinstance(node.module, nn.ModuleList) and not node.children:
        yield len(node.layers)


def _loose_factors(node: Node) -> list[Layer]:
    """Low-rank pairs that were added to a module with frozen layers, not wrapped around one."""
    if all(layer.weight.requires_grad for layer in node.all_layers):
        return []
    plain = [layer for layer in node.layers if layer.is_guess and not layer.is_stack]
    ranks = Counter(min(layer.weight.shape) for layer in plain)
    thin = (x for x in plain if x.inputs != x.outputs and x.weight.requires_grad)
    return [layer for layer in thin if ranks[min(layer.weight.shape)] % 2 == 0]
