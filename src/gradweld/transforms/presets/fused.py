"""Finding the layers that compute several projections at once, from the layers beside them."""

import re

from gradweld.transforms.presets.structure import Layer, Node, number

Rows = int | tuple[int, ...]

# Shapes cannot show the order of the rows. Under Megatron's names, which GPT-NeoX, BLOOM and Falcon
# took over, the queries, key and value of each group of heads lie together.
_INTERLEAVED = ("query_key_value", "linear_qkv")
# These names say that a layer is one projection, whatever its size: to_q, o_proj, q_b_proj.
_SINGLE = re.compile(r"(to_|w_?)?(q|k|v|o|query|key|value)(_proj)?|.+_b_proj")


def rows(layer: Layer, node: Node) -> Rows:
    """The layer's blocks of outputs, as `gw.view` takes them. 1 if it is one matrix."""
    others = [other for other in node.layers if other is not layer and not other.convolution]
    said_qkv = "qkv" in layer.name.lower()
    if layer.experts > 1 or layer.convolution or _SINGLE.fullmatch(layer.name):
        return layer.experts
    # Outputs that another layer reads as they are have not been split.
    if not said_qkv and any(other.inputs == layer.outputs for other in others):
        return 1
    # What the layers read that lead back to this one's inputs.
    inner = [other.inputs for other in others if other.outputs == layer.inputs]
    halved = layer.outputs / 2 in inner
    if node.is_attention and not layer.is_stack:
        queries = _queries(layer, node, inner)
        # A block may hold its attention and its gated MLP side by side.
        if said_qkv or not halved or layer.outputs == 2 * queries:
            return _attention_rows(layer, node, others, queries)
    if halved and not said_qkv:
        return (1, 1) if getattr(node.module, "is_concatenated", True) is False else 2
    return 3 if layer.outputs == 3 * layer.inputs and layer.inputs in inner else 1


def _queries(layer: Layer, node: Node, inner: list[int]) -> int:
    """The size of all query heads together."""
    size = number(node.module, "head_dim", "head_size")
    if node.heads and size:
        return node.heads * size
    return inner[0] if len(inner) == 1 else layer.inputs


def _attention_rows(layer: Layer, node: Node, others: list[Layer], queries: int) -> Rows:
    # Grouped keys and values have layers of their own, so these are queries, perhaps with a gate.
    narrow = [o.outputs for o in others if o.inputs == layer.inputs and o.outputs < queries]
    if len(set(narrow)) < len(narrow):
        return 1
    # One layer between the width and the queries is the output. A second makes the queries, so
    # this one has at most the keys and values.
    if sum({o.inputs, o.outputs} == {layer.inputs, queries} for o in others) > 1:
        return 2 if layer.outputs == 2 * queries else 1
    if "kv" in layer.name.lower().replace("qkv", ""):
        return 2 if layer.outputs == 2 * queries else 1
    keys, odd = divmod(layer.outputs - queries, 2)
    if odd or keys <= 0 or queries % keys:
        return 1
    size = queries // (node.heads or 1)
    # GPT-BigCode interleaves where it does not share one key among all heads.
    by_head = getattr(node.module, "multi_query", None) is False
    if (by_head or layer.name in _INTERLEAVED) and keys > size and keys % size == 0:
        return (queries * size // keys, size, size)
    # CodeGen keeps the blocks of each of its former shards together.
    if (shards := number(node.module, "mp_num")) and keys == queries and keys % shards == 0:
        return (keys // shards,) * 3
    return 3 if keys == queries else (queries, keys, keys)
