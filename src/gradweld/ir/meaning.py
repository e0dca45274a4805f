"""What each elementwise op means, on numpy arrays and on torch tensors."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Table = dict[str, Callable[..., Any]]

_SHARED: Table = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": operator.abs,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": operator.lshift,
    # A logical shift, by at least one place: Python's own would copy the sign bit.
    "shr": lambda x, n: (x >> n) & (0x7FFFFFFF >> (n - 1)),
    "add_product": lambda a, b, c: a + b * c,
    "sub_product": lambda a, b, c: a - b * c,
}
_SAME_NAME = ("sqrt", "exp", "log", "tanh", "floor")

NUMPY: Table = {
    **_SHARED,
    **{name: getattr(np, name) for name in _SAME_NAME},
    # On single numbers these skip numpy's machinery for arrays, which is slow when it is cold.
    "pow": operator.pow,
    "where": lambda c, a, b: np.where(c, a, b) if c.ndim or a.ndim or b.ndim else a if c else b,
    "minimum": lambda a, b: np.minimum(a, b) if a.ndim or b.ndim else a if a < b or a != a else b,
    "maximum": lambda a, b: np.maximum(a, b) if a.ndim or b.ndim else a if a > b or a != a else b,
    "to_real": lambda x: x.astype(np.float64),
}

TORCH: Table = {
    **_SHARED,
    **{name: getattr(torch, name) for name in _SAME_NAME},
    **{name: getattr(torch, name) for name in ("pow", "where", "minimum", "maximum")},
    "to_real": lambda x: x,
    "to_bits": lambda x: x.to(torch.int32),
    "as_bits": lambda x: x.float().view(torch.int32),
    "as_real": lambda x: x.view(torch.float32),
}


def on_tensors(op: str, args: list[torch.Tensor], real: torch.dtype) -> torch.Tensor:
    result: torch.Tensor = TORCH[op](*args)
    return result.to(real) if op in ("to_real", "as_real") else result
