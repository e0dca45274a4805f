"""Counter-based noise: a hash of an element's position and two keys, with no generator."""

import hashlib

import numpy as np
import numpy.typing as npt

from gradweld.ir import node as ir
from gradweld.ir.node import ELEMENT, Node

INDEX = ir.make("index", (), None, "bits", ELEMENT)
# The lane of random regrowth. Rounding uses those after it.
REGROWTH = 0
# The first of the lanes that transforms draw from.
DRAWN = 1024


def bits(lane: int) -> Node:
    """32 random bits for each element. Different lanes are independent."""
    first, second = (ir.given("noise", lane, half, kind="bits") for half in (0, 1))
    # Three multiplies: with two, elements a few thousand apart correlate by up to 5%.
    x = ir.apply("add", _times(INDEX, 0x9E3779B1 - 2**32), first)
    # With the first key alone, two steps would draw the same noise at shifted positions.
    x = _times(ir.apply("xor", _fold(x, 16), second), 0x21F0AAAD)
    return _times(_fold(x, 15), 0x735A2D97)


def _fold(x: Node, shift: int) -> Node:
    return ir.apply("xor", x, ir.apply("shr", x, ir.const(shift, "bits")))


def _times(x: Node, multiplier: int) -> Node:
    return ir.apply("mul", x, ir.const(multiplier, "bits"))


def identity(seed: int, name: str) -> int:
    """64 bits that stand for a parameter under a seed."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=8).digest())


def keys(identities: npt.NDArray[np.uint64], update: int, lane: int) -> npt.NDArray[np.int32]:
    """The two keys of `bits(lane)` for each parameter, side by side, by SplitMix64."""
    x = identities + np.uint64(((update << 16) + lane + 1) * 0x9E3779B97F4A7C15 % 2**64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: npt.NDArray[np.uint64] = (x ^ (x >> np.uint64(31))).astype("<u8", copy=False)
    return mixed.view("<i4")
