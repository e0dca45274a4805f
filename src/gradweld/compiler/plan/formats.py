"""Narrow number formats, as expressions between fp32 values and their stored bits.

Being IR, they are written once for all back ends. `noise` is 16 random bits in the low half of an
integer; None asks for the nearest value, with ties to even.
"""

from __future__ import annotations

import math

import torch

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.node import Node

_LEVELS = 127
# The least size of state that is not 0: 64 times the least normal number. See `floored`.
FLOORS = _FLOOR, _FLOOR_FP64 = 2.0**-120, 2.0**-1016
# The least scale of an int8 block, which puts its least code at the floor.
_LEAST_SCALE = _FLOOR * _LEVELS**4


def _op(op: str, *args: Node | float) -> Node:
    """Python numbers take the kind of the last node among the arguments."""
    kind = next(arg.kind for arg in reversed(args) if isinstance(arg, Node))
    return ir.apply(op, *(a if isinstance(a, Node) else ir.const(a, kind) for a in args))


def _unless_nan(x: Node, bits: Node, nan: int) -> Node:
    # Rounding would carry a NaN's payload into its exponent or its sign.
    return _op("where", _op("ne", x, x), nan, bits)


def _rounded(bits: Node, dropped: int, noise: Node | None) -> Node:
    """`bits` without its lowest `dropped`. A carry into the exponent is the right result."""
    if noise is None:
        nudge = _op("add", _op("and", _op("shr", bits, dropped), 1), 2 ** (dropped - 1) - 1)
    else:
        nudge = noise if dropped == 16 else _op("shr", noise, 16 - dropped)
    return _op("shr", _op("add", bits, nudge), dropped)


def floor_of(dtype: torch.dtype) -> float:
    return _FLOOR_FP64 if dtype is torch.float64 else _FLOOR


def floored(x: Node, dtype: torch.dtype) -> Node:
    """Keeps decaying state out of the subnormal numbers, which slow many CPUs severalfold.

    Left alone it would stick among them for ever. At 0 it would turn m / sqrt(v) into NaN.
    """
    floor = floor_of(dtype)
    raised = _op("where", _op("lt", x, floor), floor, x)
    lowered = _op("where", _op("lt", -floor, x), -floor, x)
    return _op("where", _op("lt", 0.0, x), raised, _op("where", _op("lt", x, 0.0), lowered, x))


def decode(raw: Node, dtype: torch.dtype) -> Node:
    if dtype is torch.bfloat16:
        return _op("as_real", _op("shl", raw, 16))
    size = _op("and", raw, 0x7FFF)
    bias = _op("where", _op("lt", size, 0x7C00), ir.const(0x38000000, "bits"), 0x70000000)
    normal = _op("add", _op("shl", size, 13), bias)
    small = _op("as_bits", _op("mul", _op("to_real", size), 2.0**-24))
    sign = _op("shl", _op("and", raw, 0x8000), 16)
    return _op("as_real", _op("or", _op("where", _op("lt", size, 0x400), small, normal), sign))


def encode(x: Node, dtype: torch.dtype, noise: Node | None) -> Node:
    bits = _op("as_bits", x)
    if dtype is torch.bfloat16:
        return _unless_nan(x, _rounded(bits, 16, noise), 0x7FC0)
    size = _op("abs", x)
    normal = _rounded(_op("sub", _op("as_bits", size), 0x38000000), 13, noise)
    normal = _op("where", _op("lt", size, 65536.0), normal, 0x7C00)
    # fp16's subnormals are the multiples of 2^-24, which is also fp32's spacing above one half.
    if noise is None:
        small = _op("sub", _op("as_bits", _op("add", size, 0.5)), 0x3F000000)
    else:
        small = _rounded(
            _op("to_bits", _op("mul", _op("minimum", size, 2.0**-14), 2.0**40)), 16, noise
        )
    unsigned = _op("where", _op("lt", size, 2.0**-14), small, normal)
    return _unless_nan(x, _op("or", unsigned, _op("and", _op("shr", bits, 16), 0x8000)), 0x7E00)


def join(raw: Node, dtype: torch.dtype, rest: Node) -> Node:
    """The fp32 weight, from the 16-bit one and what `split` kept beside it.

    The 16-bit weight decides: if the user has changed it, `rest` moves it by less than half a step.
    """
    seen = decode(raw, dtype)
    if dtype is torch.float16:
        return _op("where", _op("eq", decode(encode(rest, dtype, None), dtype), seen), rest, seen)
    # Stale bits make a NaN of a new infinity, and a NaN or a speck of a new zero, which a rule may
    # divide by. One comparison drops both, and with them only values that bf16 shows as zero.
    joined = _op("as_real", _op("add", _op("shl", raw, 16), rest))
    return _op("where", _op("le", 2.0**-134, _op("abs", joined)), joined, seen)


def split(x: Node, dtype: torch.dtype) -> tuple[Node, Node]:
    """The nearest 16-bit weight, and the rest: fp32's low half for bf16, all of x for fp16."""
    if dtype is torch.float16:
        return encode(x, dtype, None), x
    # Ties go away from zero, so that the low half, read as signed, is the exact remainder.
    bits = _op("as_bits", x)
    return _unless_nan(x, _rounded(bits, 16, ir.const(0x8000, "bits")), 0x7FC0), bits


def dequantize(code: Node, scale: Node) -> Node:
    """scale * sign(code) * (code / 127)^4. The power spreads 127 levels over eight decades."""
    level = _op("to_real", code)
    signed = _op("mul", _op("mul", level, level), _op("mul", level, _op("abs", level)))
    return _op("mul", signed, _op("mul", scale, _LEVELS**-4.0))


def quantize(x: Node, noise: Node | None) -> tuple[Node, Node]:
    """The int8 code and the block's scale. Rounding is unbiased in x itself, not in its root."""
    size, top = _op("abs", x), float(_LEVELS**4)
    scale = _op("maximum", _op("block_max", size), _LEAST_SCALE)
    power = _op("mul", size, _op("div", top, scale))
    # This also catches a NaN, which the scale carries.
    power = _op("where", _op("lt", power, top), power, top)
    # Only 0 becomes 0: a second moment that vanished would make a huge step of a small gradient.
    power = _op("where", _op("lt", power, 1.0), 1.0, power)
    draw = ir.const(0.5) if noise is None else _op("mul", _op("to_real", noise), 2.0**-16)
    # The draw puts a threshold between each two levels, and the code counts those below `power`.
    # Only the nearest needs a comparison, and a rough root finds it.
    nearest = _op("to_bits", _op("add", _op("sub", 0.5, draw), _fourth_root(power)))
    level = _op("to_real", nearest)
    low, high = _fourth(level), _fourth(_op("add", level, 1.0))
    above = _op("lt", _op("add", low, _op("mul", _op("sub", high, low), draw)), power)
    code = _op("where", above, _op("add", nearest, 1), nearest)
    negative = _op("where", _op("lt", x, 0.0), _op("sub", 0, code), 0)
    return _op("where", _op("lt", 0.0, x), code, negative), scale


def _fourth_root(x: Node) -> Node:
    """Within 0.03%, for x of 1 or more. Two square roots would take longer than all the rest."""
    # A float's bits are nearly its logarithm, so this is roughly x^(-1/4).
    inverse = _op("as_real", _op("sub", 0x4F518000, _op("shr", _op("as_bits", x), 2)))
    root = _op("mul", _op("mul", x, inverse), _op("mul", inverse, inverse))
    error = _op("mul", root, inverse)
    # A parabola through error^(-3/4), for errors from 0.77 to 0.98.
    slope = _op("add", -2.6212, _op("mul", error, 0.9519))
    return _op("mul", root, _op("add", 2.6701, _op("mul", error, slope)))


def _fourth(x: Node) -> Node:
    square = _op("mul", x, x)
    return _op("mul", square, square)


def rows_of(shape: tuple[int, ...]) -> tuple[int, int]:
    """A tensor as (rows, length). No block spans two rows, so shards by row keep their blocks."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    rows, length = rows_of(shape)
    blocks = -(-length // ir.BLOCK)
    return (rows, blocks) if len(shape) > 1 else (blocks,)
