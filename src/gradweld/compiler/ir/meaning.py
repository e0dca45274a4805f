"""What each elementwise op means, on torch tensors."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_SAME_NAME = ("sqrt", "exp", "log", "tanh", "floor", "pow", "where", "minimum", "maximum")

TORCH: dict[str, Callable[..., Any]] = {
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
    # One rounding where the processor has it, as in the kernels and in torch's own `lerp`.
    "add_product": torch.addcmul,
    "sub_product": partial(torch.addcmul, value=-1),
    **{name: getattr(torch, name) for name in _SAME_NAME},
    # For arithmetic on the results of calls. Elsewhere the guard lowers it.
    "bounded": lambda x, limit: x if x.dtype is torch.float64 else x.clamp(-limit, limit),
    "to_real": lambda x: x,
    "to_bits": lambda x: x.to(torch.int32),
    "as_bits": lambda x: x.float().view(torch.int32),
    "as_real": lambda x: x.view(torch.float32),
}


def on_tensors(op: str, args: list[torch.Tensor], real: torch.dtype) -> torch.Tensor:
    result: torch.Tensor = TORCH[op](*args)
    return result.to(real) if op in ("to_real", "as_real") else result
