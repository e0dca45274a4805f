"""A model as a tree of modules and layers, read from types, shapes and attributes.

No weight's values are read, so sharded weights and the meta device give the same tree.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from gradweld.interop import torch_private
from gradweld.interop.torch_private import WRAPPER_SEGMENTS
from gradweld.recipe.parameters import REPLICATORS, is_convolution

_HEAD_COUNT = re.compile(r"(num_|n_?)?(attention_|attn_|q_)?heads?")
_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


@dataclass(eq=False)
class Layer:
    """A weight that multiplies its inputs. It may be a stack of such matrices."""

    # Its attribute in the module above.
    name: str
    weight: torch.Tensor
    inputs: int
    outputs: int
    # It is stored with the inputs first.
    transposed: bool = False
    # Low-rank factors whose product is added to the weight.
    adapters: list[torch.Tensor] = field(default_factory=list)
    # A plain parameter, whose use no module type tells.
    bare: bool = False
    convolution: bool = False

    @property
    def is_stack(self) -> bool:
        return self.weight.ndim > 2 and not self.convolution


@dataclass(eq=False)
class Container:
    """A module that is not itself a layer."""

    module: nn.Module
    layers: list[Layer] = field(default_factory=list)
    # Weights that are looked up or added: embeddings, class tokens and position biases.
    tables: list[torch.Tensor] = field(default_factory=list)
    children: list[Container] = field(default_factory=list)
    # Its own layers and those below it, in the order of their registration.
    all_layers: list[Layer] = field(default_factory=list)

    def walk(self) -> Iterator[Container]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def is_container(self) -> bool:
        return isinstance(self.module, nn.ModuleList | nn.ModuleDict | nn.Sequential)

    @cached_property
    def is_attention(self) -> bool:
        return _is_attention(self.module)

    @property
    def heads(self) -> int | None:
        return _head_count(self.module) or _head_count(getattr(self.module, "config", None))


def read(module: nn.Module, width_around: int = 0) -> Container:
    """The tree below a module. `width_around` is the width of its parent."""
    node = Container(module := _unwrapped(module))
    width = commonest(tensor.shape[-2:] for tensor in _matrices(module))
    # The model itself may be one layer.
    if not width_around and (itself := _as_layer("", module)):
        node.layers, node.all_layers = [itself], [itself]
        return node
    _read_own(node, width_around or width)
    for name, wrapped in module.named_children():
        if isinstance(child := _unwrapped(wrapped), _EMBEDDINGS):
            node.tables += _matrices(child)
        elif layer := _as_layer(name, child):
            node.layers.append(layer)
            node.all_layers.append(layer)
        elif _matrices(child) and not _is_norm(child):
            node.children.append(below := read(child, width))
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


def _is_norm(module: nn.Module) -> bool:
    # A wrapper such as PreNorm has children, and a norm layer has none.
    return "norm" in type(module).__name__.lower() and not any(module.children())


def _matrices(module: nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in module.parameters() if tensor.ndim > 1]


def _as_layer(name: str, module: nn.Module) -> Layer | None:
    matrices = _matrices(module)
    if not matrices:
        return None
    weight = max(matrices, key=torch.Tensor.numel)
    if is_convolution(type(module)):
        return Layer(name, weight, weight.shape[1], weight.shape[0], convolution=True)

    # A module that wraps one layer has it as a child. peft says which.
    base = torch_private.children(module).get("base_layer")
    children = list(module.children()) if base is None else [base]
    for child in map(_unwrapped, children):
        if not (_is_dense(child) and (layer := _as_layer(name, child))):
            continue
        own = set(map(id, _matrices(child)))
        others = [tensor for tensor in matrices if id(tensor) not in own]
        if base is not None or _are_factors(others, layer, module):
            layer.adapters += others
            return layer

    if _is_dense(module):
        weight = next(
            (t for t in matrices if t is torch_private.own_parameters(module).get("weight")), weight
        )
        # transformers' Conv1D has `nf` outputs, and stores them last.
        transposed = number(module, "nf") is not None
        outputs, inputs = weight.shape[-2:][::-1] if transposed else weight.shape[-2:]
        # A quantised weight is packed into another shape.
        inputs = number(module, "in_features") or inputs
        outputs = number(module, "out_features") or outputs
        others = [t for t in matrices if t is not weight and t.numel() > max(t.shape)]
        return Layer(name, weight, inputs, outputs, transposed, others)
    return None


def _is_dense(module: nn.Module) -> bool:
    """Whether it is a linear layer, of torch's or another class, and not a wrapper of one."""
    if isinstance(module, _EMBEDDINGS) or is_convolution(type(module)) or _is_norm(module):
        return False
    weight = torch_private.own_parameters(module).get("weight")
    return isinstance(module, nn.Linear) or (weight is not None and weight.ndim == 2)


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


def _read_own(node: Container, width: int) -> None:
    """Sorts the module's plain parameters into layers and tables. Biases are neither."""
    own = {n: t for n, t in node.module.named_parameters(recurse=False) if t.ndim > 1}
    if isinstance(node.module, _EMBEDDINGS):
        node.tables += own.values()
        return
    known = isinstance(node.module, nn.MultiheadAttention)
    counts = {len(t) for t in own.values() if t.ndim == 3 and len(t) > 1}
    found = {}
    for name, tensor in own.items():
        if tensor.ndim == 2 and len(tensor) in counts and "bias" in name:
            continue
        # A leading axis of 1 is there to broadcast over the batch.
        broadcasts = len(tensor) == 1 or tensor.numel() == max(tensor.shape)
        if not broadcasts and (known or width in tensor.shape[-2:]):
            found[name] = tensor
        else:
            node.tables.append(tensor)
    # A router may stand beside the experts, and be stored another way round.
    for stacked in False, True:
        group = {name: t for name, t in found.items() if (t.ndim > 2) == stacked}
        transposed = not known and _inputs_come_first(node.module, list(group.values()), width)
        for name, tensor in group.items():
            outputs, inputs = tensor.shape[-2:][::-1] if transposed else tensor.shape[-2:]
            node.layers.append(Layer(name, tensor, inputs, outputs, transposed, bare=not known))
    node.all_layers += node.layers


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
