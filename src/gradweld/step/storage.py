"""In which type each state is stored, and converting between the types."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gradweld.ir import meaning
from gradweld.ir import node as ir
from gradweld.ir.node import BLOCK, SCALAR
from gradweld.ir.program import State
from gradweld.launch.item import Item
from gradweld.lower import reference
from gradweld.plan import codecs, formats, kernel
from gradweld.plan.passes import real_type
from gradweld.step.settings import Settings

# With shorter rows the scales would cost more than a quarter of a byte for each element.
_SHORTEST_ROW = 16
# Vectors below this are a negligible part of any model, and rarely shard into whole blocks.
_SHORTEST_VECTOR = 4096


class Stored(NamedTuple):
    """A state of one parameter, as it lies in memory."""

    state: State
    dtype: torch.dtype


def stored(item: Item, states: Sequence[State], settings: Settings) -> list[Stored]:
    """The transforms' states, and the one that exact rounding adds. Scales go with their state."""
    weight = item.tensor.dtype
    full = real_type(weight)
    moments = settings.state_dtype or full
    if any(state.storage == "cancels" for state in states):
        moments = full
    elif moments is torch.int8 and not _fits_blocks(item):
        moments = torch.bfloat16
    types = {"moment": moments, "cancels": full, "full": full, "mask": torch.bool}
    result = [Stored(s, torch.float64 if s.extent == SCALAR else types[s.storage]) for s in states]
    if settings.rounding == "exact" and weight in codecs.NARROW:
        key, dtype = codecs.RESTS[weight]
        result.append(Stored(State(key), dtype))
    return result


def _fits_blocks(item: Item) -> bool:
    shape = tuple(item.tensor.shape)
    length = formats.rows_of(shape)[1]
    if length < (_SHORTEST_ROW if len(shape) > 1 else _SHORTEST_VECTOR) or not math.prod(shape):
        return False
    cut = {p.dim for p in getattr(item.tensor, "placements", ()) if not p.is_replicate()}
    by_rows = cut <= {0} and len(shape) > 1
    # The scales must shard as the tensor does, or a checkpoint could not be sharded anew.
    return item.parts == 1 or by_rows or (len(shape) <= 2 and length % (BLOCK * item.parts) == 0)


def scales_region(item: Item) -> tuple[slice, ...]:
    """Where this rank's scales lie among those of the whole tensor."""
    shape = formats.scales_shape(tuple(item.tensor.shape))
    if len(item.region) > 2:
        return item.region[0], slice(0, shape[1])
    last = item.region[-1]
    return *item.region[:-1], slice(last.start // BLOCK, -(-last.stop // BLOCK))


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
