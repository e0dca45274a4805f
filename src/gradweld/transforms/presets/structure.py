"""A model as a tree of modules and layers, read from types, names, shapes and attributes.

No weight's values are read, so sharded weights and the meta device give the same tree.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from gradweld.interop import torch_private
from gradweld.interop.torch_private import WRAPPER_SEGMENTS
from gradweld.recipe.parameters import REPLICATORS, is_convolution

_HEAD_COUNT = re.compile(r"(num_|n_?)?(attention_|attn_|q_)?heads?")
_ATTENTION = re.compile("attention|attn", re.IGNORECASE)


@dataclass(eq=False)
class Layer:
    """A weight that multiplies its inputs. It may be a stack of such matrices."""

    # The attributes that lead to it from the model.
    path: tuple[str, ...]
    weight: torch.Tensor
    # Features, or a convolution's channels.
    inputs: int
    outputs: int
    # It is stored with the inputs first.
    transposed: bool = False
    bias: torch.Tensor | None = None
    # Low-rank factors whose product is added to the weight.
    adapters: list[torch.Tensor] = field(default_factory=list)
    # A plain parameter that has the shape of a weight, but may be something else.
    is_guess: bool = False
    convolution: bool = False
    # The number of experts whose rows it holds one after another.
    experts: int = 1

    @property
    def name(self) -> str:
        return self.path[-1] if self.path else ""

    @property
    def is_stack(self) -> bool:
        return self.weight.ndim > 2 and not self.convolution

    @property
    def is_depthwise(self) -> bool:
        return self.convolution and self.weight.shape[1] == 1


@dataclass(eq=False)
class Node:
    """A module that is not itself a layer."""

    module: nn.Module
    layers: list[Layer] = field(default_factory=list)
    # Weights that are looked up or added: embeddings, class tokens and position biases.
    tables: list[torch.Tensor] = field(default_factory=list)
    children: list[Node] = field(default_factory=list)
    # The layers here and below, without guesses, in the order of their registration.
    all_layers: list[Layer] = field(default_factory=list)

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        return tuple((layer.inputs, layer.outputs) for layer in self.all_layers)

    @property
    def is_list(self) -> bool:
        return isinstance(self.module, nn.ModuleList | nn.ModuleDict | nn.Sequential)

    @property
    def is_attention(self) -> bool:
        return _is_attention(self.module)

    @property
    def heads(self) -> int | None:
        return _head_count(self.module) or _head_count(getattr(self.module, "config", None))


def read(module: nn.Module, path: tuple[str, ...] = (), width_around: int = 0) -> Node:
    """The tree below a module. `width_around` is the width of its parent."""
    node = Node(module := _unwrapped(module))
    if is_embedding(module):
        node.tables = _matrices(module)
        return node
    # The model itself may be one layer.
    if not path and (itself := _as_layer(path, module)):
        node.layers, node.all_layers = [itself], [itself]
        return node
    width = commonest(tensor.shape[-2:] for tensor in _matrices(module))
    _read_own(node, path, width_around or width)
    for name, wrapped in module.named_children():
        if layer := _as_layer((*path, name), child := _unwrapped(wrapped)):
            node.layers.append(layer)
            node.all_layers.append(layer)
        elif _matrices(child) and not is_norm(child):
            node.children.append(below := read(child, (*path, name), width))
            node.all_layers += below.all_layers
    return node


def commonest(shapes: Iterable[Iterable[int]]) -> int:
    """The size that most shapes have, which for a transformer's matrices is its width."""
    counts = Counter(size for shape in shapes for size in set(shape))
    return max(counts, key=lambda size: (counts[size], -size), default=0)


def number(owner: object, *names: str) -> int | None:
    """The first of these attributes that is a positive whole number."""
    values = (getattr(owner, name, None) for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)


def is_embedding(module: nn.Module) -> bool:
    named = "embedding" in type(module).__name__.lower() and _own_matrix(module) is not None
    return named or isinstance(module, nn.Embedding | nn.EmbeddingBag)


def is_norm(module: nn.Module) -> bool:
    name = type(module).__name__.lower()
    if "norm" not in name or isinstance(module, nn.Linear) or is_convolution(type(module)):
        return False
    # A wrapper such as PreNorm has children with matrices, and a norm layer has none.
    return not (is_embedding(module) or any(map(_matrices, module.children())))


def _unwrapped(module: nn.Module) -> nn.Module:
    """Without DDP, torch.compile and activation checkpointing around it."""
    for name, child in module.named_children():
        if name in WRAPPER_SEGMENTS or isinstance(module, REPLICATORS):
            return _unwrapped(child)
    return module


def _head_count(owner: object) -> int | None:
    return number(owner, *filter(_HEAD_COUNT.fullmatch, getattr(owner, "__dict__", ())))


def _is_attention(module: nn.Module) -> bool:
    return bool(_ATTENTION.search(type(module).__name__) or _head_count(module))


def _matrices(module: nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in module.parameters() if tensor.ndim > 1]


def _own_matrix(module: nn.Module) -> torch.Tensor | None:
    weight = torch_private.own_parameters(module).get("weight")
    return weight if weight is not None and weight.ndim == 2 else None


def _as_layer(path: tuple[str, ...], module: nn.Module) -> Layer | None:
    if not (matrices := _matrices(module)):
        return None
    # A module that wraps one layer has it as a child. peft says which.
    base = torch_private.children(module).get("base_layer")
    for child in map(_unwrapped, module.children() if base is None else [base]):
        if _is_layer(child) and (layer := _as_layer(path, child)):
            own = set(map(id, _matrices(child)))
            others = [tensor for tensor in matrices if id(tensor) not in own]
            if base is not None or _are_factors(others, layer, module):
                layer.adapters += others
                return layer
    if not _is_layer(module):
        return None

    # Under weight_norm and its kin, the weight has another name.
    if (weight := _own_matrix(module)) is None:
        weight = max(matrices, key=torch.Tensor.numel)
    # transformers' Conv1D has `nf` outputs, and stores them last.
    transposed = number(module, "nf") is not None
    outputs, inputs = weight.shape[:2][::-1] if transposed else weight.shape[:2]
    # The attributes come first, since a quantised weight is packed into another shape.
    inputs = number(module, "in_features", "in_channels") or inputs
    outputs = number(module, "out_features", "out_channels") or outputs
    bias = torch_private.own_parameters(module).get("bias")
    others = [t for t in matrices if t is not weight and t is not bias and t.numel() > max(t.shape)]
    convolution = is_convolution(type(module))
    return Layer(path, weight, inputs, outputs, transposed, bias, others, convolution=convolution)


def _is_layer(module: nn.Module) -> bool:
    """Whether it is a convolution, or a linear layer of torch's or another class."""
    if isinstance(module, nn.Linear) or is_convolution(type(module)):
        return True
    return _own_matrix(module) is not None and not (is_embedding(module) or is_norm(module))


def _are_factors(tensors: list[torch.Tensor], base: Layer, owner: nn.Module) -> bool:
    """Whether they pair up into products of the base's shape, as LoRA's A and B do."""
    pairs, odd = divmod(len(tensors), 2)
    if odd or not pairs or any(tensor.ndim != 2 for tensor in tensors):
        return False
    ranks = Counter(size for tensor in tensors for size in tensor.shape)
    ranks.subtract([base.inputs, base.outputs] * pairs)
    if any(count < 0 or count % 2 for count in ranks.values()):
        return False
    # Grouped keys and values beside the queries have the shapes of factors.
    if _is_attention(owner):
        return False
    # Three square layers pair up as well, so the rank must be low or only the factors trained.
    low = max(+ranks) < min(base.inputs, base.outputs)
    return low or (not base.weight.requires_grad and all(t.requires_grad for t in tensors))


def _read_own(node: Node, path: tuple[str, ...], width: int) -> None:
    """Sorts the module's plain parameters into layers and tables."""
    module = node.module
    # Mamba's A_log holds rates of decay, and is trained as gains are.
    own = {n: t for n, t in module.named_parameters(recurse=False) if t.ndim > 1 and n != "A_log"}
    # A leading axis of 1 is there to broadcast over the batch.
    wide = {n: t for n, t in own.items() if len(t) > 1 and t.numel() > max(t.shape)}
    stacks = {
        n: t for n, t in own.items() if t.ndim == 3 and min(t.shape[1:]) > 1 and "bias" not in n
    }
    counts = [len(tensor) for tensor in stacks.values()]
    is_torch_attention = isinstance(module, nn.MultiheadAttention)
    known = stacks if _are_weights(module, [*stacks.values()]) else {}
    known = wide if is_torch_attention else known
    # DBRX joins its experts into one matrix.
    if (experts := number(module, "moe_num_experts")) and "Expert" in type(module).__name__:
        joined = {n: t for n, t in wide.items() if t.ndim == 2 and len(t) % experts == 0}
        for name, tensor in joined.items():
            sizes = own.pop(name).shape[1], len(tensor) // experts
            node.layers.append(Layer((*path, name), tensor, *sizes, experts=experts))
    found = {}
    for name, tensor in own.items():
        if tensor.ndim == 2 and len(tensor) in counts and "bias" in name:
            continue
        if name in known or (name in wide and width in tensor.shape[-2:]):
            found[name] = tensor
        else:
            node.tables.append(tensor)
    # A router may stand beside the experts, and be stored another way round.
    for stacked in False, True:
        group = {name: t for name, t in found.items() if (t.ndim > 2) == stacked}
        transposed = not is_torch_attention and _inputs_come_first(module, [*group.values()], width)
        for name, tensor in group.items():
            outputs, inputs = tensor.shape[-2:][::-1] if transposed else tensor.shape[-2:]
            layer = Layer((*path, name), tensor, inputs, outputs, transposed)
            layer.is_guess = name not in known
            node.layers.append(layer)
    node.all_layers += [layer for layer in node.layers if not layer.is_guess]


def _are_weights(module: nn.Module, stacks: list[torch.Tensor]) -> bool:
    """Whether a module's plain parameters of three dimensions are stacks, as of experts."""
    if re.search("expert|moe|linear", type(module).__name__, re.IGNORECASE):
        return True
    # This is likelier one matrix of (width, heads, size of a head) than so many small ones.
    if _is_attention(module) and any(len(t) > max(t.shape[1:]) for t in stacks):
        return False
    return len(stacks) > 1 and len(set(map(len, stacks))) == 1 and len(stacks[0]) > 1


def _inputs_come_first(module: nn.Module, weights: list[torch.Tensor], width: int) -> bool:
    # transformers' experts say so, though a class that predates the attribute does not.
    if isinstance(said := getattr(module, "is_transposed", None), bool):
        return said
    if len(weights) < 2:
        return False
    # The first weight reads the width and the last one writes it. A square one tells nothing.
    first, last = weights[0].shape[-2:], weights[-1].shape[-2:]
    if first[0] != first[1]:
        return first[0] == width
    return last[0] != last[1] and last[1] == width
