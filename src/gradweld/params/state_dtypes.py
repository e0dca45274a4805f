"""In which type each state is stored, and converting between the types."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from gradweld.compiler import views
from gradweld.compiler.ir import meaning
from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.node import BLOCK, ELEMENT, SCALAR
from gradweld.compiler.ir.program import TracedState
from gradweld.compiler.lower import reference
from gradweld.compiler.plan import codecs, formats, kernel
from gradweld.compiler.plan.passes import real_type
from gradweld.interop.tensors import layout
from gradweld.params.param import StateSpec, TrainedParam
from gradweld.params.placement import Placement
from gradweld.params.settings import Settings

# With shorter rows the scales would cost more than a quarter of a byte for each element.
_SHORTEST_ROW = 16
# Vectors below this are a negligible part of any model, and rarely shard into whole blocks.
_SHORTEST_VECTOR = 4096


def specs(
    param: TrainedParam,
    strides: layout.Strides,
    states: Sequence[TracedState],
    settings: Settings,
) -> dict[str, StateSpec]:
    """The transforms' states, the scales of int8 ones, and the state that exact rounding adds."""
    weight, placement = param.tensor, param.placement
    full = real_type(weight.dtype.to_real())
    narrow = torch.bfloat16 if weight.dtype in codecs.NARROW else full
    moments = narrow if settings.state_dtype == "match" else settings.state_dtype or full
    if weight.is_complex() or any(state.storage == "cancels" for state in states):
        moments = full
    elif moments is torch.int8 and not _fits_blocks(weight, placement):
        moments = torch.bfloat16
    types = {"moment": moments, "cancels": full, "full": full, "mask": torch.bool}

    def contiguous(key: str, extent: ir.Extent, dtype: torch.dtype, part: Placement) -> StateSpec:
        return StateSpec(key, extent, dtype, part, layout.contiguous(part.sizes))

    result = []
    for key, extent, storage, _, _, shaped, *_ in states:
        dtype = torch.float64 if extent == SCALAR else types[storage]
        if extent is not None:
            shape = placement.kept(extent).shape if extent else ()
            shape = shape if shaped is None else views.stored_shape(shaped, placement.shape)
            part = Placement(shape, (0,) * len(shape), shape, 1, placement.counted)
            if shaped is not None and param.mesh is not None and placement.parts > 1:
                rank, ranks = param.mesh.get_local_rank(), param.mesh.size()
                part = Placement.rows(shape, rank, ranks, placement.counted)
            result.append(contiguous(key, extent, dtype, part))
            continue
        result.append(StateSpec(key, ELEMENT, dtype, placement, strides))
        if dtype is torch.int8:
            scales = _scales_placement(placement)
            result.append(contiguous(codecs.scale_key(key), ELEMENT, torch.float32, scales))
    if settings.rounding == "exact" and weight.dtype in codecs.NARROW:
        key, dtype = codecs.RESTS[weight.dtype]
        result.append(StateSpec(key, ELEMENT, dtype, placement, strides))
    return {spec.key: spec for spec in result}


def is_long_vector(weight: torch.Tensor) -> bool:
    return weight.ndim == 1 and len(weight) >= _SHORTEST_VECTOR


def _fits_blocks(weight: torch.Tensor, placement: Placement) -> bool:
    shape, parts = placement.shape, placement.parts
    length = formats.rows_of(shape)[1]
    if length < (_SHORTEST_ROW if len(shape) > 1 else _SHORTEST_VECTOR) or not math.prod(shape):
        return False
    cut = {p.dim for p in getattr(weight, "placements", ()) if not p.is_replicate()}
    by_rows = cut <= {0} and len(shape) > 1
    # The scales must shard as the tensor does, or a checkpoint could not be sharded anew.
    return parts == 1 or by_rows or (len(shape) <= 2 and length % (BLOCK * parts) == 0)


def _scales_placement(codes: Placement) -> Placement:
    shape = formats.scales_shape(codes.shape)
    if len(codes.shape) > 2:
        first, stop = 0, shape[1]
    else:
        first, stop = codes.offsets[-1] // BLOCK, -(-codes.region[-1].stop // BLOCK)
    rows = slice(len(shape) - 1)
    offsets, sizes = (*codes.offsets[rows], first), (*codes.sizes[rows], stop - first)
    return codes._replace(shape=shape, offsets=offsets, sizes=sizes)


def dequantized(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    streams = {"x": codes, codecs.scale_key("x"): scales.to(codes.device)}
    value = codecs.decoded(ir.load("x"), {name: t.dtype for name, t in streams.items()})
    return _evaluate(streams, results=[value])[0]


def quantized(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The nearest codes, and their scales."""
    codes = torch.empty_like(values, dtype=torch.int8)
    scales = values.new_empty(formats.scales_shape(tuple(values.shape)), dtype=torch.float32)
    streams = {"x": values.float(), "y": codes, codecs.scale_key("y"): scales}
    stores = zip(list(streams)[1:], formats.quantize(ir.load("x"), None), strict=True)
    _evaluate(streams, stores=list(stores))
    return codes, scales


def _evaluate(streams: dict[Any, torch.Tensor], **work: Any) -> list[torch.Tensor]:
    sweep = kernel.build(torch.float32, {name: t.dtype for name, t in streams.items()}, **work)
    x = streams["x"]
    operands = reference.Operands(
        streams=[streams[name] for name in sweep.streams],
        scalars=torch.tensor([*map(_constant, sweep.scalars)], dtype=torch.float64, device="cpu"),
        units=(),
        shape=tuple(x.shape),
        region=tuple(slice(0, size) for size in x.shape),
        device=x.device,
    )
    return reference.run(sweep.kernel, operands)[1]


def _constant(node: ir.Node) -> torch.Tensor:
    """A kernel leaves all arithmetic on numbers alone to its caller, even that on constants."""
    if node.op == "const":
        return torch.tensor(node.attr, dtype=torch.float64, device="cpu")
    return meaning.on_tensors(node.op, [*map(_constant, node.args)], torch.float64)
