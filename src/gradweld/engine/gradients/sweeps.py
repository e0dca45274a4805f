"""Reading or rewriting many gradients at once, whatever their layout, device and aliasing."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradweld.interop import torch_private
from gradweld.interop.tensors import dtensor
from gradweld.interop.tensors.checks import is_freed

# A tensor where only a device knows the value, since reading it would wait.
Number: TypeAlias = Any

gradient_of = operator.attrgetter("grad")


def multiply(leaves: Iterable[Tensor], factor: Number) -> None:
    """Multiplies the gradients of these leaves, of which no two may overlap. See `separate`."""
    if isinstance(factor, float) and factor == 1:
        return
    in_place = []
    for leaf in leaves:
        if (gradient := leaf.grad) is None:
            continue
        if is_rewritable(gradient):
            in_place.append(gradient)
        else:
            with torch.enable_grad():
                leaf.grad = gradient * beside(factor, gradient)
    multiply_in_place(in_place, factor)


def multiply_in_place(tensors: Sequence[Tensor], factor: Number) -> None:
    parts = dtensor.locals_of(tensors)
    if not isinstance(factor, Tensor):
        if parts:
            torch_private.foreach("mul_")(parts, factor)
        return
    for (device, dtype), alike in _by_kind(parts).items():
        if dtype.itemsize >= 4:
            torch_private.foreach("mul_")(alike, factor.to(device, dtype.to_real()))
            continue
        # CUDA would round a factor without dimensions to 16 bits before it multiplies.
        wide = factor.to(device, torch.float32).reshape(1)
        for part in alike:
            part[None].mul_(wide)


def is_rewritable(gradient: Tensor) -> bool:
    """False for a part of a graph, and for a sparse gradient, whose values may be shared."""
    return gradient.layout is torch.strided and not gradient.requires_grad


def beside(factor: Number, tensor: Tensor) -> Number:
    return factor.to(tensor.device) if isinstance(factor, Tensor) else factor


def separate(leaves: Iterable[Tensor]) -> None:
    """Copies each gradient that shares elements with another, as autograd leaves for `a + b`.

    A second pass would add to the shared elements twice, and a sweep would multiply them twice.
    """
    spans = [
        (gradient.data_ptr(), gradient.nbytes, id(leaf), leaf)
        for leaf in leaves
        if type(gradient := leaf.grad) is Tensor and gradient.layout is torch.strided
    ]
    end = 0
    for start, size, _, leaf in sorted(spans):
        if 0 < start < end and size:
            with torch.enable_grad():
                leaf.grad = leaf.grad.clone()  # type: ignore[union-attr]
        else:
            end = max(end, start + size)


def sizes(gradients: Sequence[Tensor]) -> Tensor:
    """The 1-norm of this rank's part of each gradient, which is finite if all its values are."""
    parts = [_values(gradient) for gradient in gradients]
    found: dict[int, Tensor] = {}
    for (_, dtype), alike in _by_kind(parts).items():
        norms = torch_private.foreach("norm")(alike, 1, torch.promote_types(dtype, torch.float32))
        found.update(zip(map(id, alike), norms, strict=True))
    return torch.stack([found[id(part)].to(parts[0].device) for part in parts])


def is_clear(gradient: Tensor | None) -> bool:
    """Whether it is None or all zeros. For a tensor on a device this waits."""
    if gradient is None:
        return True
    return not is_freed(dtensor.local(gradient)) and not holds_anything(gradient)


def holds_anything(gradient: Tensor) -> Tensor:
    return _values(gradient).any()


def _values(gradient: Tensor) -> Tensor:
    part = dtensor.local(gradient).detach()
    if part.layout is torch.strided:
        return part
    return torch_private.uncoalesced_values(part) if part.is_sparse else part.values()


def _by_kind(tensors: Iterable[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
    kinds = defaultdict(list)
    for tensor in tensors:
        kinds[tensor.device, tensor.dtype].append(tensor)
    return kinds
