"""Seeing a tensor as matrices, and the state that belongs to each of them."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gradweld.compiler.ir.call import Shaped, View
from gradweld.errors import RecipeError

Shape = tuple[int, ...]
# A stack with one entry for each matrix of a piece, or a list of such stacks.
Stacks = torch.Tensor | list[torch.Tensor]


class Piece(NamedTuple):
    """Matrices of one shape within a tensor."""

    matrices: int
    shape: Shape


@functools.lru_cache(maxsize=4096)
def pieces(view: View, shape: Shape) -> tuple[Piece, ...]:
    count, each = _stack_of(view, shape)
    if not _cuts(view, shape):
        return (Piece(count, each),)
    rows, columns = _blocks(view.rows, each[0], "rows"), _blocks(view.columns, each[1], "columns")
    count *= rows.blocks * columns.blocks
    return tuple(
        Piece(count, (rows.repeats * m, columns.repeats * n))
        for m in rows.sizes
        for n in columns.sizes
    )


def within(view: View, shape: Shape, region: tuple[slice, ...]) -> View | None:
    """The view of a block of a tensor, if the block holds only whole matrices."""
    sizes = [part.stop - part.start for part in region]
    # A view that cuts also flattens, and must go on doing so if the block needs no cut.
    view = view._replace(flatten=view.flatten or view.cuts)
    for dim in (dim for dim, size in enumerate(sizes) if 0 not in sizes and size < shape[dim]):
        axis = dim - (len(shape) - 2 if view.stacked else 0)
        if len(shape) < 2 or axis > 1 or (axis == 1 and not view.stacked and len(shape) > 2):
            return None
        if axis < 0:
            continue
        name = ("rows", "columns")[axis != view.transposed]
        if not isinstance(cut := getattr(view, name), int):
            return None
        if region[dim].start % (block := shape[dim] // cut) or sizes[dim] % block:
            return None
        view = view._replace(**{name: sizes[dim] // block})
    return view


def split(view: View, tensors: torch.Tensor) -> list[torch.Tensor]:
    """Each piece as one stack, from a stack of tensors."""
    found = pieces(view, tuple(tensors.shape[1:]))
    return [
        part.reshape(tensors.shape[0] * piece.matrices, *piece.shape)
        for part, piece in zip(_parts(view, tensors), found, strict=True)
    ]


def join(view: View, stacks: Sequence[torch.Tensor], out: torch.Tensor) -> torch.Tensor:
    """The inverse of `split`, into a contiguous tensor. A stack may be one that broadcasts."""
    found = pieces(view, tuple(out.shape[1:]))
    for part, piece, stack in zip(_parts(view, out), found, stacks, strict=True):
        if stack.shape[1:] != piece.shape:
            lacking = (1,) * (len(piece.shape) + 1 - stack.ndim)
            stack = stack.reshape(len(stack), *lacking, *stack.shape[1:]).expand(-1, *piece.shape)
        part.copy_(stack.reshape(part.shape))
    return out


def broadcasts(stack: Any, piece: Piece) -> bool:
    if not isinstance(stack, torch.Tensor) or stack.ndim > len(piece.shape) + 1:
        return False
    pairs = zip(stack.shape[:0:-1], piece.shape[::-1], strict=False)
    return all(own in (1, full) for own, full in pairs)


@functools.lru_cache(maxsize=4096)
def state_shapes(shaped: Shaped, matrix: Shape) -> Shape | list[Shape]:
    """The shape of the state for one matrix, or a list of shapes."""
    try:
        found = shaped.function(*matrix, **dict(shaped.options))
    except TypeError as error:
        raise RecipeError(f"the state's shape function cannot take {matrix}: {error}") from error
    for shape in found if isinstance(found, list) else [found]:
        if not isinstance(shape, tuple) or not all(_is_size(size) for size in shape):
            raise RecipeError(
                f"a state's shape is a tuple of sizes, or a list of such tuples; got {found!r}"
            )
    return found  # type: ignore[no-any-return]


def stored_shape(shaped: Shaped, shape: Shape) -> Shape:
    """State is one tensor: that of the one matrix, a stack of equal ones, or else a vector."""
    first, *others = found = pieces(shaped.view, shape)
    if not others and isinstance(each := state_shapes(shaped, first.shape), tuple):
        return (each or (1,)) if first.matrices == 1 else (first.matrices, *each)
    return (sum(p.matrices * math.prod(s) for p in found for s in _listed(shaped, p)),)


def unpack(shaped: Shaped, shape: Shape, states: torch.Tensor) -> list[Stacks]:
    """For each piece, its part of a stack of states. Those of a single state are views."""
    result: list[Stacks] = []
    count, length, start = states.shape[0], states.shape[1:].numel(), 0
    for piece in pieces(shaped.view, shape):
        stacks = []
        for each in _listed(shaped, piece):
            size = piece.matrices * math.prod(each)
            own = states if size == length else states.view(count, length)[:, start : start + size]
            stacks.append(own.reshape(count * piece.matrices, *each))
            start += size
        result.append(stacks if isinstance(state_shapes(shaped, piece.shape), list) else stacks[0])
    return result


def filled(shaped: Shaped, shape: Shape, start: Any) -> torch.Tensor:
    """State in which each matrix's tensors are `start(*their shape)`."""
    state = torch.empty(stored_shape(shaped, shape), dtype=torch.float64, device="cpu")
    for stacks in unpack(shaped, shape, state[None]):
        for stack in stacks if isinstance(stacks, list) else [stacks]:
            for each in stack:
                each.copy_(start(*each.shape))
    return state


def _listed(shaped: Shaped, piece: Piece) -> list[Shape]:
    found = state_shapes(shaped, piece.shape)
    return found if isinstance(found, list) else [found]


def _is_size(size: Any) -> bool:
    return isinstance(size, numbers.Integral) and int(size) >= 0


class _Blocks(NamedTuple):
    """An axis as (blocks, repeats, sum of sizes). Each size of each block gives one matrix."""

    blocks: int
    repeats: int
    sizes: tuple[int, ...]


def _blocks(cut: int | tuple[int, ...], length: int, axis: str) -> _Blocks:
    if length % (cut if isinstance(cut, int) else sum(cut)):
        raise RecipeError(f"its {length} {axis} do not divide into {axis}={cut}")
    if isinstance(cut, int):
        return _Blocks(cut, 1, (length // cut,))
    return _Blocks(1, length // sum(cut), cut)


def _cuts(view: View, shape: Shape) -> bool:
    return len(shape) > 1 and view.cuts


def _stack_of(view: View, shape: Shape) -> tuple[int, Shape]:
    """The number of matrices and their shape, before any are cut."""
    count, each = 1, shape
    if len(shape) > 2 and view.stacked:
        count, each = math.prod(shape[:-2]), shape[-2:]
    elif len(shape) > 2 and (view.flatten or _cuts(view, shape)):
        each = shape[0], math.prod(shape[1:])
    return count, each[::-1] if view.transposed else each


def _parts(view: View, tensors: torch.Tensor) -> list[torch.Tensor]:
    """Each piece's elements in order. They are views, if the stack is contiguous."""
    if not _cuts(view, shape := tuple(tensors.shape[1:])):
        return [tensors]
    tensors = tensors.contiguous()
    start = tensors.storage_offset()
    found = _cut(view, tensors.shape[0], shape)
    return [tensors.as_strided(sizes, strides, start + at) for sizes, strides, at in found]


@functools.lru_cache(maxsize=4096)
def _cut(view: View, tensors: int, shape: Shape) -> list[tuple[Any, Any, Any]]:
    """The sizes, the strides and the offset of each piece in a contiguous stack."""
    count, each = _stack_of(view, shape)
    x = torch.empty(count * tensors, *each[:: -1 if view.transposed else 1], device="meta")
    x = x.mT if view.transposed else x
    rows, columns = _blocks(view.rows, each[0], "rows"), _blocks(view.columns, each[1], "columns")
    x = torch.unflatten(x, 2, (*columns[:2], sum(columns.sizes)))
    x = torch.unflatten(x, 1, (*rows[:2], sum(rows.sizes))).permute(0, 1, 4, 2, 3, 5, 6)
    bands = torch.split(x, list(rows.sizes), 4)
    parts = (part for band in bands for part in torch.split(band, list(columns.sizes), 6))
    return [(part.shape, part.stride(), part.storage_offset()) for part in parts]
