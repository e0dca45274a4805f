"""Long vectors with int8 state, in a distributed checkpoint.

Their shards hold whole blocks only on some numbers of ranks, and on the others the state is bf16.
So that any layout can load them, they are saved as plain values, beside their scales or zeros.
"""

from __future__ import annotations

from typing import Any

import torch

from gradweld.compiler.plan import codecs, formats
from gradweld.interop.tensors import dtensor
from gradweld.params import state_dtypes
from gradweld.params.param import TrainedParam


def widen(param: TrainedParam, state: dict[str, Any], is_template: bool) -> None:
    """A template asks only for the keys that the layout had in format 1."""
    if param.format is None or not state_dtypes.is_long_vector(param.tensor):
        return
    for key, spec in param.format.specs.items():
        scale_key = codecs.scale_key(key)
        if key in state and spec.dtype is torch.int8:
            values = state_dtypes.dequantized(*map(dtensor.local, (state[key], state[scale_key])))
            state[key] = dtensor.like(state[key], values)
        elif key in state and spec.dtype is torch.bfloat16 and not is_template:
            if key not in (rest for rest, _ in codecs.RESTS.values()):
                shape = formats.scales_shape(spec.placement.shape)
                state[scale_key] = torch.zeros(shape, device=param.format.device)


def restore_codes(state: dict[str, Any], are_codes: bool) -> None:
    """`are_codes` is for format 1, whose codes the widened template has taken as values."""
    for key in [key for key in state if codecs.scale_key(key) in state]:
        values, scales = state[key], state[codecs.scale_key(key)]
        if not (torch.is_tensor(values) and torch.is_tensor(scales) and values.is_floating_point()):
            continue
        if are_codes:
            state[key] = values.to(torch.int8)
        elif values.ndim == 1 and (scales := dtensor.whole(scales)).any():
            # The codes do not depend on the scales' last bits, which only the saved ones have.
            state[key] = state_dtypes.quantized(dtensor.whole(values))[0]
            state[codecs.scale_key(key)] = scales
