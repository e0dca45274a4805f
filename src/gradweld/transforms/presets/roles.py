"""Sorting a transformer's parameters by what they do."""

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
from gradweld.transforms.presets import fused
from gradweld.transforms.presets.structure import Container, Layer, commonest, read

# The fewest layers of a whole block: two for the attention and two for the MLP.
_WHOLE_BLOCK = 4
_PASS_HIDDEN = "Pass hidden= with a selector of all hidden matrices, such as hidden='layers.*'"


class Role(Enum):
    """A weight with several uses takes the role that comes first here."""

    # Heads, input projections, routers: layers that are not between two hidden states.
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
    width: int
    roles: dict[Parameter, Role] = field(default_factory=dict)
    # Of the hidden weights that are not one matrix with its outputs first.
    layouts: dict[Parameter, Layout] = field(default_factory=dict)
    # The outer weights that are also looked up, as a head that is tied to an embedding is.
    tied: list[Parameter] = field(default_factory=list)


def sort(model: nn.Module, parameters: list[Parameter], hidden: Selector | None) -> Sorted:
    """Frozen parameters are sorted too, so that they have the right rule once they are trained."""
    root = read(model)
    by_id = {id(parameter.tensor): parameter for parameter in parameters}
    owners = {layer: node for node in root.walk() for layer in node.layers}
    if hidden is None:
        chosen = _hidden_layers(root, by_id)
    else:
        _check_patterns(hidden, parameters)
        chosen = {layer for layer in owners if _is_selected(layer, hidden, by_id)}
    chosen = {layer for layer in chosen if min(layer.inputs, layer.outputs) > 1}
    if not chosen and hidden is None:
        raise RecipeError(f"presets.transformer: found no transformer blocks. {_PASS_HIDDEN}")
    if not chosen:
        raise RecipeError(f"presets.transformer: hidden={hidden!r} selects no layer's matrix")

    result = Sorted(commonest((layer.inputs, layer.outputs) for layer in chosen))
    uses: list[tuple[torch.Tensor, Role]] = [
        (table, Role.EMBEDDING) for node in root.walk() for table in node.tables
    ]
    factors = {layer for node in root.walk() for layer in _bare_factors(node)}
    for layer, node in owners.items():
        if layer not in chosen:
            # Outside the blocks a plain matrix may be a head, so it gets the lower rate.
            uses += [(tensor, Role.OUTER) for tensor in (layer.weight, *layer.adapters)]
        elif layer in factors:
            uses.append((layer.weight, Role.ADAPTER))
        else:
            uses += [(layer.weight, Role.HIDDEN), *((t, Role.ADAPTER) for t in layer.adapters)]
            layout = Layout(fused.rows(layer, node), layer.transposed)
            if layout != Layout():
                result.layouts[by_id[id(layer.weight)]] = layout

    result.roles = dict.fromkeys(parameters, Role.VECTOR)
    for tensor, role in sorted(uses, key=lambda use: -use[1].value):
        result.roles[by_id[id(tensor)]] = role
    tables = {id(tensor) for tensor, role in uses if role is Role.EMBEDDING}
    result.tied = [
        p for p in parameters if result.roles[p] is Role.OUTER and id(p.tensor) in tables
    ]
    result.layouts = {
        parameter: layout
        for parameter, layout in result.layouts.items()
        if result.roles[parameter] is Role.HIDDEN
    }
    return result


def _check_patterns(hidden: Selector, parameters: list[Parameter]) -> None:
    for leaf in hidden.leaves():
        if isinstance(leaf, ByName) and not any(map(leaf.matches, parameters)):
            hint = nearest(leaf.text, [parameter.name for parameter in parameters])
            raise RecipeError(
                f"presets.transformer: in hidden=, {leaf!r} matches no parameter. The nearest "
                f"names are {hint}"
            )


def _is_selected(layer: Layer, hidden: Selector, by_id: dict[int, Parameter]) -> bool:
    return any(hidden.matches(by_id[id(tensor)]) for tensor in (layer.weight, *layer.adapters))


def _hidden_layers(root: Container, by_id: dict[int, Parameter]) -> set[Layer]:
    found = set()
    for block in _blocks(root):
        width = commonest((layer.inputs, layer.outputs) for layer in block.all_layers)
        routers = set(_routers(block, width))
        for node in block.walk():
            for layer in (layer for layer in node.layers if layer not in routers):
                if _is_unclear(layer, node, width):
                    raise RecipeError(
                        f"presets.transformer: cannot tell whether {by_id[id(layer.weight)].name}, "
                        f"of shape {tuple(layer.weight.shape)}, is a hidden matrix. "
                        f"{_PASS_HIDDEN}"
                    )
                found.add(layer)
    return found


def _blocks(root: Container) -> list[Container]:
    listed = list(_listed_blocks(root))
    # A block that stands alone is known by its class.
    classes = {type(block.module) for block in listed if not block.is_container} - {nn.Module}
    known: tuple[type, ...] = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, *classes)
    others = (node for node in root.walk() if node not in listed)
    return listed + [n for n in others if isinstance(n.module, known) and _is_block(n, True)]


def _listed_blocks(node: Container) -> Iterator[Container]:
    """The outermost blocks that are in a container, or have a sibling of the same shapes."""
    alike = Counter(map(_shapes, node.children))
    for child in node.children:
        repeated = alike[_shapes(child)] > 1
        if (node.is_container or repeated) and _is_block(child, repeated):
            yield child
        else:
            yield from _listed_blocks(child)


def _shapes(node: Container) -> tuple[tuple[int, int], ...]:
    return tuple((layer.inputs, layer.outputs) for layer in node.all_layers)


def _is_block(node: Container, repeated: bool) -> bool:
    """Whether it maps hidden states to hidden states, and is not a model with blocks of its own."""
    if not _is_like_block(node, repeated) or any(map(_is_list_of_blocks, node.walk())):
        return False
    # An embedding of another size is a position bias, as in T5's first block.
    width = commonest(_shapes(node))
    modules = node.module.modules()
    return not any(isinstance(m, nn.Embedding) and m.embedding_dim == width for m in modules)


def _is_like_block(node: Container, repeated: bool) -> bool:
    layers = node.all_layers
    if len(layers) < 2:
        return False
    # Without attention, it must be told from a head of several layers.
    returns = layers[0].inputs == layers[-1].outputs and (repeated or len(layers) >= _WHOLE_BLOCK)
    return returns or any(each.is_attention for each in node.walk())


def _is_list_of_blocks(node: Container) -> bool:
    """Lists of experts and of a block's halves have smaller members."""
    whole = (len(c.all_layers) >= _WHOLE_BLOCK and _is_like_block(c, False) for c in node.children)
    return node.is_container and bool(node.children) and all(whole)


def _routers(block: Container, width: int) -> Iterator[Layer]:
    """The layers with one output for each of the experts beside them."""
    for node in block.walk():
        counts = {count for each in (node, *node.children) for count in _numbers_of_experts(each)}
        alone = [child.all_layers[0] for child in node.children if len(child.all_layers) == 1]
        for layer in node.layers + alone:
            sizes = [(layer.inputs, layer.outputs), (layer.outputs, layer.inputs)][: 1 + layer.bare]
            if not layer.is_stack and any(n == width and m in counts for n, m in sizes):
                yield layer


def _numbers_of_experts(node: Container) -> Iterator[int]:
    yield from (len(layer.weight) for layer in node.layers if layer.is_stack)
    if node.is_container and len(set(map(_shapes, node.children))) == 1:
        yield len(node.children)
    elif isinstance(node.module, nn.ModuleList) and not node.children:
        yield len(node.layers)


def _bare_factors(node: Container) -> list[Layer]:
    """Low-rank pairs that were added to a module with frozen layers, not wrapped around one."""
    bare = [layer for layer in node.layers if layer.bare and not layer.is_stack]
    if all(layer.weight.requires_grad for layer in node.all_layers if layer not in bare):
        return []
    ranks = Counter(min(layer.weight.shape) for layer in bare)
    thin = (layer for layer in bare if layer.inputs != layer.outputs)
    return [layer for layer in thin if ranks[min(layer.weight.shape)] % 2 == 0]


def _is_unclear(layer: Layer, node: Container, width: int) -> bool:
    if not (layer.bare and layer.weight.requires_grad):
        return False
    if layer.is_stack:
        # This is likelier one matrix of (width, heads, size of a head) than so many small ones.
        return node.is_attention and len(layer.weight) > max(layer.inputs, layer.outputs)
    # A thin matrix may be a projection or a few learnt tokens, unless another layer has its size.
    size = min(layer.inputs, layer.outputs)
    others = (other for other in node.layers if other is not layer)
    return size < width and not any(size in (other.inputs, other.outputs) for other in others)
