"""Counter-based noise: a hash of an element's position and two keys, with no generator."""

import hashlib
from typing import Any

import numpy as np
import numpy.typing as npt

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.node import ELEMENT, Node

INDEX = ir.make("index", (), None, "bits", ELEMENT)
# The lane of random regrowth. Rounding uses those after it.
REGROWTH = 0
# The first of the lanes that transforms draw from.
DRAWN = 1024
_GOLDEN = 0x9E3779B97F4A7C15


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


def seeds(identities: npt.NDArray[np.uint64], lane: int) -> npt.NDArray[np.int64]:
    """What `keys` takes for `bits(lane)`."""
    return (identities + np.uint64((lane + 1) * _GOLDEN % 2**64)).view(np.int64)


def keys(seeds: Any, updates: Any) -> Any:
    """SplitMix64. The two halves of each result are a parameter's two keys, the low one first.

    Both arguments hold int64, in numpy or in torch, where no unsigned type can do this.
    """
    x = seeds + updates * _signed(_GOLDEN << 16)
    x = _fold_64(x, 30) * _signed(0xBF58476D1CE4E5B9)
    x = _fold_64(x, 27) * _signed(0x94D049BB133111EB)
    return _fold_64(x, 31)


def _fold_64(x: Any, shift: int) -> Any:
    return x ^ ((x >> shift) & ((1 << 64 - shift) - 1))


def _signed(x: int) -> int:
    return (x + 2**63) % 2**64 - 2**63
