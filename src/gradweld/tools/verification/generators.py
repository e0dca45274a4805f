"""The random generators that a training loop may draw from, on all of its devices."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch


def devices(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    """The accelerators that a model with these tensors may compute on."""
    found = {tensor.device: None for tensor in tensors if tensor.device.type not in ("cpu", "meta")}
    # Under FSDP2's CPU offload no tensor is there. Other GPUs would each cost a context.
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        found.setdefault(torch.device("cuda", torch.cuda.current_device()))
    return list(found)


def states(accelerators: Sequence[torch.device]) -> list[torch.Tensor]:
    """Those of torch's generators: the CPU's, and then each accelerator's."""
    others = (torch.get_device_module(device).get_rng_state(device) for device in accelerators)
    return [torch.get_rng_state(), *others]


@contextmanager
def kept(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    accelerators = devices(tensors)
    python, numpy, (on_cpu, *others) = (
        random.getstate(),
        np.random.get_state(),
        states(accelerators),
    )
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(on_cpu)
        for device, state in zip(accelerators, others, strict=True):
            torch.get_device_module(device).set_rng_state(state, device)
