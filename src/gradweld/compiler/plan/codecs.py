"""Precision as a codec on load and store, so that transforms see only fp32 or fp64."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir import noise
from gradweld.compiler.ir.node import Node
from gradweld.compiler.ir.program import WEIGHT, WEIGHT_EPSILON, Program
from gradweld.compiler.plan import formats

NARROW = (torch.bfloat16, torch.float16)

# The state that `rounding="exact"` keeps beside a 16-bit weight: its key and its dtype.
# The low half is raw bits. It is typed as bf16 because collectives cannot gather int16.
RESTS = {
    torch.bfloat16: ("weight_low", torch.bfloat16),
    torch.float16: ("weight_fp32", torch.float32),
}


def scale_key(key: str) -> str:
    """The state that holds the block scales of an int8 state."""
    return f"{key}:scale"


def coded(program: Program, dtypes: Mapping[str, torch.dtype], stochastic: bool) -> Program:
    """A 16-bit weight is exact if its rest is among `dtypes`; else `stochastic` decides."""
    program = program.rewritten(lambda node: _decoded(node, dtypes))
    stores: list[tuple[str, Node]] = []
    draws = _draws()
    for name, value in program.stores:
        dtype, rest = dtypes[name], _rest_of(name, dtypes)
        if dtype in NARROW or dtype is torch.int8:
            # A codec works on bits, which only kernels have, so it needs a value for each element.
            value = ir.spread(value)
        if name != WEIGHT and dtype.is_floating_point and _reads(value, name):
            value = formats.floored(value, dtype)
        if rest is not None:
            stores += zip((name, rest), formats.split(value, dtype), strict=True)
        elif dtype in NARROW:
            draw = next(draws) if stochastic or name != WEIGHT else None
            stores.append((name, formats.encode(value, dtype, draw)))
        elif dtype is torch.int8:
            stores += zip(
                (name, scale_key(name)), formats.quantize(value, next(draws)), strict=True
            )
        else:
            stores.append((name, value))
    return replace(program, stores=tuple(stores))


def decoded(node: Node, dtypes: Mapping[str, torch.dtype]) -> Node:
    return ir.rewrite([node], lambda each: _decoded(each, dtypes))[node]


def _decoded(node: Node, dtypes: Mapping[str, torch.dtype]) -> Node:
    if node is WEIGHT_EPSILON:
        return ir.const(torch.finfo(dtypes[WEIGHT]).eps)
    if node.op not in ("load", "result"):
        return node
    if node.op == "result" and node.attr.dtype in NARROW and dtypes[WEIGHT] is torch.float64:
        return ir.make("result", node.args, node.attr._replace(dtype=None), "real", node.extent)
    dtype = dtypes[node.attr] if node.op == "load" else node.attr.dtype
    raw = ir.make(node.op, node.args, node.attr, "bits", node.extent)
    if dtype is torch.int8:
        return formats.dequantize(raw, ir.load(scale_key(node.attr)))
    if dtype not in NARROW:
        return node
    rest = _rest_of(node.attr, dtypes)
    if rest is None:
        return formats.decode(raw, dtype)
    return formats.join(raw, dtype, ir.load(rest, "real" if dtype is torch.float16 else "bits"))


def _reads(value: Node, stream: str) -> bool:
    return any(node.op == "load" and node.attr == stream for node in ir.walk([value]))


def _rest_of(name: object, dtypes: Mapping[str, torch.dtype]) -> str | None:
    if name != WEIGHT or dtypes[WEIGHT] not in NARROW:
        return None
    rest = RESTS[dtypes[WEIGHT]][0]
    return rest if rest in dtypes else None


def is_blocked(name: object) -> bool:
    """Whether a stream has one entry for each block, and not for each element."""
    return isinstance(name, str) and name.endswith(":scale")


def _draws() -> Iterator[Node]:
    """16 fresh random bits for each store that rounds. One hash serves two."""
    return itertools.chain.from_iterable(map(_halves, itertools.count(noise.REGROWTH + 1)))


def _halves(lane: int) -> tuple[Node, Node]:
    bits = noise.bits(lane)
    high, low = ir.const(16, "bits"), ir.const(0xFFFF, "bits")
    return ir.apply("shr", bits, high), ir.apply("and", bits, low)
