"""Finding the layers that read a model's input or write its output.

Without a forward pass, the evidence is the layers' sizes, order and names. A layer for which there
is none is not an end.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from os.path import commonprefix
from typing import NamedTuple

from torch import nn

from gradweld.transforms.presets.structure import Layer, Node, commonest, is_embedding

_INPUT_NAME = re.compile("embed")
_OUTPUT_NAME = re.compile(r"(\b|_)(head|pooler|classifier|predictions?|predictor|logits)(\b|_)")
# The fewest layers of a whole block: two for the attention and two for the MLP.
_WHOLE_BLOCK = 4
# More linear layers in a row than this are a network of their own, and not a stem or a head.
_SMALL = 4
# A convolution with more channels than this, on the side that nothing fits, meets a concatenation.
_FEW_CHANNELS = 16


class Ends(NamedTuple):
    # With the small stems and heads around the model's blocks.
    layers: set[Layer]
    # Those that write the output and are not tied to an embedding, with the rest of their heads.
    heads: list[Layer]


def find(root: Node) -> Ends:
    layers = [
        layer for layer in root.all_layers if not layer.is_depthwise or _is_first(root, layer)
    ]
    tables = [table for node in root.walk() if is_embedding(node.module) for table in node.tables]
    twins = Counter((type(node.module), node.shapes) for node in root.walk())
    # In a block, sizes say nothing: a fused layer's outputs fit no other layer's inputs.
    enclosed = {layer for block in _blocks(root, twins) for layer in block.all_layers}
    written = Counter([layer.outputs for layer in layers] + [table.shape[-1] for table in tables])
    read = Counter(layer.inputs for layer in layers)
    vocabularies = {(table.shape[-1], len(table)) for table in tables}

    first, last = set(), set()
    for before, layer, after in zip([None, *layers], layers, [*layers[1:], None], strict=False):
        if layer in enclosed:
            continue
        is_square = layer.inputs == layer.outputs
        if before is None:
            reads_input = not any(_fits(table.shape[-1], layer) for table in tables)
        elif layer.convolution:
            reads_input = layer.inputs <= _FEW_CHANNELS and not written[layer.inputs]
        else:
            reads_input = written[layer.inputs] == is_square and not _fits(before.outputs, layer)
        if reads_input:
            first.add(layer)
        if after is None or ((layer.inputs, layer.outputs) in vocabularies and not is_square):
            last.add(layer)
        elif read[layer.outputs] == is_square and not _fits(layer.outputs, after):
            if not layer.convolution or layer.outputs <= _FEW_CHANNELS or _is_head(layer):
                last.add(layer)

    found, heads = first | last, []
    untied = {layer for layer in last if not any(layer.weight is table for table in tables)}
    runs = [list(run) for _, run in groupby(layers, enclosed.__contains__)]
    for run in (run for run in runs if run[0] not in enclosed):
        linear = [layer for layer in run if enclosed and not layer.convolution]
        is_small_end = len(linear) <= _SMALL and (run is runs[0] or run is runs[-1])
        found.update(x for x in linear if is_small_end or _is_head(x) or _is_stem(x))
        holders = {_holder(layer, enclosed) for layer in run if layer in untied}
        joined = {
            x for x in linear if x in found - first - last and _holder(x, enclosed) in holders
        }
        heads += [layer for layer in run if layer in untied or layer in joined]
    return Ends(found, heads)


def _is_first(root: Node, layer: Layer) -> bool:
    """A first convolution on one channel has the shape of a depthwise one."""
    return layer is root.all_layers[0] and layer.inputs == 1


def _fits(outputs: int, layer: Layer) -> bool:
    """Whether the layer can read these outputs: as they are, flattened, joined, gated or split."""
    return layer.inputs % outputs == 0 or outputs in (2 * layer.inputs, 3 * layer.inputs)


def _is_head(layer: Layer) -> bool:
    return bool(_OUTPUT_NAME.search(".".join(layer.path)))


def _is_stem(layer: Layer) -> bool:
    return bool(_INPUT_NAME.search(".".join(layer.path)))


def _holder(layer: Layer, enclosed: set[Layer]) -> int:
    """The depth of the innermost module that holds both the layer and a block.

    BERT's pooler lies deeper than its classifier, since it belongs to the pretrained model.
    """
    return max((len(commonprefix([layer.path, other.path])) for other in enclosed), default=0)


def _blocks(
    node: Node, twins: Counter[tuple[type, object]], listed: bool = False
) -> Iterator[Node]:
    """The outermost modules that plainly map hidden states to hidden states."""
    if _is_block(node, twins[type(node.module), node.shapes] > 1, listed):
        yield node
    else:
        for child in node.children:
            yield from _blocks(child, twins, node.is_list)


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
    if (node.is_attention and len(layers[0].path) > 1) or (returns and has_twin):
        return True
    has_attention = any(each.is_attention for each in node.walk())
    return listed and (has_attention or (returns and len(layers) >= _WHOLE_BLOCK))


def _is_list_of_blocks(node: Node) -> bool:
    """Lists of experts and of a block's halves have smaller members."""
    whole = [len(child.all_layers) >= _WHOLE_BLOCK for child in node.children if child.all_layers]
    return node.is_list and 2 * sum(whole) > len(whole)
