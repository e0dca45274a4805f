"""Finding the layers that read a model's input or write its output.

Without a forward pass, the evidence is the layers' sizes, order and names. A layer for which there
is none is not an end.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import nn

from gradweld.transforms.presets.structure import Layer, Node, commonest, is_embedding

Path = tuple[str, ...]
# How many modules have each class and sizes of layers.
Twins = Counter[tuple[type, object]]

_HEAD = re.compile(r"(\b|_)(head|pooler|classifier|predictions?|predictor|logits)(\b|_)")
# As a name at the top of a model: conv_in, img_in, proj_out.
_IN_OR_OUT = re.compile(r".*_(in|out)|.*patch_embed.*")
# The fewest layers of a whole block: two for the attention and two for the MLP.
_WHOLE_BLOCK = 4
# More linear layers in a row than this are a network of their own, and not a stem or a head.
_SMALL = 4
# A convolution with so few channels on one side meets an image, or a latent one.
_IMAGE = 4


class Ends(NamedTuple):
    # With the small stems and heads around the model's blocks.
    layers: set[Layer]
    # Those that write the output and are not tied to an embedding, with the rest of their heads.
    heads: list[Layer]


def find(root: Node) -> Ends:
    # On one channel, a first convolution has the shape of a depthwise one.
    layers = [layer for layer in root.all_layers if not layer.is_depthwise or layer.inputs == 1]
    tables = [table for node in root.walk() if is_embedding(node.module) for table in node.tables]
    twins: Twins = Counter((type(node.module), node.shapes) for node in root.walk())
    # In a block, sizes say nothing: a fused layer's outputs fit no other layer's inputs.
    enclosed = {layer for block in _blocks(root, twins) for layer in block.all_layers}
    around = {layer.path[:depth] for layer in enclosed for depth in range(len(layer.path))}

    def holder(layer: Layer) -> Path:
        """The innermost module that holds both the layer and a block."""
        paths = (layer.path[:depth] for depth in reversed(range(len(layer.path))))
        return next((path for path in paths if path in around), ())

    first, last = set(_readers(layers, tables)) - enclosed, set(_writers(layers, tables)) - enclosed
    found = first | last
    if enclosed:
        found |= {x for x in layers if x not in enclosed and _IN_OR_OUT.fullmatch(x.path[0])}
    # A backbone may end in a pooler, which is pretrained with it.
    own = (layer for layer in last if "pooler" not in layer.path or layer.inputs != layer.outputs)
    untied = {layer for layer in own if not any(layer.weight is table for table in tables)}
    heads = []
    runs = [list(run) for _, run in groupby(layers, enclosed.__contains__)]
    for run in (run for run in runs if run[0] not in enclosed):
        linear = [layer for layer in run if enclosed and not layer.convolution]
        is_small_end = len(linear) <= _SMALL and (run is runs[0] or run is runs[-1])
        for layer in linear:
            name = ".".join(layer.path)
            # A UNet may register its middle stage last.
            if (
                (is_small_end and not _is_listed(holder(layer)))
                or "embed" in name
                or _HEAD.search(name)
            ):
                found.add(layer)
        # BERT's pooler has another holder than its classifier: it is part of the pretrained model.
        holders = {holder(layer) for layer in run if layer in untied}
        joined = {x for x in found.intersection(linear) - first - last if holder(x) in holders}
        heads += [layer for layer in run if layer in untied or layer in joined]
    return Ends(found, heads)


def _readers(layers: list[Layer], tables: list[torch.Tensor]) -> Iterator[Layer]:
    """The layers whose inputs nothing in the model seems to write."""
    written = Counter([layer.outputs for layer in layers] + [table.shape[-1] for table in tables])
    if layers and not any(_fits(table.shape[-1], layers[0]) for table in tables):
        yield layers[0]
    for before, layer in pairwise(layers):
        is_unwritten = written[layer.inputs] == (layer.inputs == layer.outputs)
        if not layer.convolution:
            if is_unwritten and not _fits(before.outputs, layer):
                yield layer
        # Amid a network, a convolution may read a concatenation of any size.
        elif layer.inputs <= _IMAGE or (
            is_unwritten and not (before.convolution or _is_listed(layer.path))
        ):
            yield layer


def _writers(layers: list[Layer], tables: list[torch.Tensor]) -> Iterator[Layer]:
    """The layers whose outputs nothing in the model seems to read."""
    read = Counter(layer.inputs for layer in layers)
    vocabularies = {(table.shape[-1], len(table)) for table in tables}
    yield from layers[-1:]
    for layer, after in pairwise(layers):
        is_square = layer.inputs == layer.outputs
        is_unread = read[layer.outputs] == is_square and not _fits(layer.outputs, after)
        if not layer.convolution:
            if is_unread or ((layer.inputs, layer.outputs) in vocabularies and not is_square):
                yield layer
        elif layer.outputs <= _IMAGE or (is_unread and _HEAD.search(".".join(layer.path))):
            yield layer


def _fits(outputs: int, layer: Layer) -> bool:
    """Whether the layer can read these outputs: as they are, flattened, joined, gated or split."""
    return layer.inputs % max(outputs, 1) == 0 or outputs in (2 * layer.inputs, 3 * layer.inputs)


def _is_listed(path: Path) -> bool:
    return any(map(str.isdigit, path))


def _blocks(node: Node, twins: Twins, parent: Node | None = None) -> Iterator[Node]:
    """The outermost modules that plainly map hidden states to hidden states."""
    listed = parent is not None and parent.is_list
    has_twin = twins[type(node.module), node.shapes] > 1
    if parent is not None and listed and not node.is_list:
        # A hybrid model's blocks have one class, but not the same layers.
        has_twin |= sum(type(each.module) is type(node.module) for each in parent.children) > 1
    if _is_block(node, has_twin, listed):
        yield node
    else:
        for child in node.children:
            yield from _blocks(child, twins, node)


def _is_block(node: Node, has_twin: bool, listed: bool) -> bool:
    layers = [layer for layer in node.all_layers if not layer.is_depthwise]
    if isinstance(node.module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        return True
    if len(layers) < 2 or any(map(_is_list_of_blocks, node.walk())):
        return False
    # A model has an embedding of its width. So has each of DiT's blocks.
    width, embeddings = commonest(node.shapes), (n for n in node.walk() if is_embedding(n.module))
    if any(width == t.shape[-1] for n in embeddings for t in n.tables) and not (
        has_twin and listed
    ):
        return False
    ends = layers[-1:] if isinstance(node.module, nn.Sequential) else layers[1:]
    returns = any(layer.outputs == layers[0].inputs for layer in ends)
    # A whole model may keep its number of heads too, and its own layers have paths of one name.
    if (node.is_attention and min(len(x.path) for x in layers) > 1) or (returns and has_twin):
        return True
    has_attention = any(each.is_attention for each in node.walk())
    return listed and (has_attention or (returns and len(layers) >= _WHOLE_BLOCK))


def _is_list_of_blocks(node: Node) -> bool:
    """Lists of experts and of a block's halves have smaller members."""
    whole = [len(child.all_layers) >= _WHOLE_BLOCK for child in node.children if child.all_layers]
    return node.is_list and 2 * sum(whole) > len(whole)
