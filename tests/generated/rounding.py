"""Makes the torch back end round as the llvm one does, so that they can be compared bit for bit.

No tolerance would do: a sign, a top-k or a 16-bit store turns a last bit into a whole step.
"""

import functools
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

import gradweld as gw
from gradweld.compiler.ir import meaning
from gradweld.compiler.lower import reference


@contextmanager
def as_in_llvm(shake=0):
    """Only the order of fp64 sums still differs. `shake` moves each by that many roundings."""
    # torch's square root is not always the nearest number.
    ops = {"sqrt": lambda x: torch.as_tensor(np.sqrt(x.detach().numpy()))}
    if _llvm_fuses():
        ops |= {"add_product": _fused, "sub_product": lambda a, b, c: _fused(a, -b, c)}
    reduce = reference._reduce

    def shaken(op, x, *where):
        result = reduce(op, x, *where)
        if not shake or op == "max":
            return result
        return result + shake * 2.0**-52 * reduce(op, x.abs(), *where)

    with mock.patch.dict(meaning.TORCH, ops), mock.patch.object(reference, "_reduce", shaken):
        yield


@functools.cache
def _llvm_fuses():
    @gw.constraint
    def lost_bit(p, s):
        return 1 - p * p

    p = torch.nn.Parameter(torch.tensor([1 + 2.0**-12]))
    p.grad = torch.zeros_like(p)
    gw.Optimizer([p], [gw.sgd(), lost_bit()], backend="llvm").step()
    return p.item() != -(2.0**-11)


def _fused(a, b, c):
    """a + b * c with one rounding, by error-free sums and products (Boldo and Melquiond, 2008)."""
    plain = a + b * c
    if plain.dtype is torch.float32:
        exact = _sum_to_odd(a.double(), b.double() * c.double()).float()
    else:
        (b1, b2), (c1, c2), product = _halves(b), _halves(c), b * c
        lost = b1 * c1 - product + b1 * c2 + b2 * c1 + b2 * c2
        high, low = _sum_and_error(a, product)
        exact = high + _sum_to_odd(low, lost)
    return exact.where(exact.isfinite() & (exact != plain), plain)


def _halves(x):
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _sum_and_error(a, b):
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _sum_to_odd(a, b):
    """An inexact sum gets an odd last bit, so that rounding it again meets no false tie."""
    total, error = _sum_and_error(a, b)
    stays = (error == 0) | (total.view(torch.int64) & 1 == 1)
    return total.where(stays, total.nextafter(error * torch.inf))
