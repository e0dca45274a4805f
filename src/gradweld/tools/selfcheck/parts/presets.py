"""Both presets beside the torch back end on the same gradients. A wait for a GPU is an error."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

import gradweld as gw
from gradweld.interop import cuda
from gradweld.tools.selfcheck import machine, model
from gradweld.tools.selfcheck.parts import Checks, Figures

_STEPS = 12
# These build the program, or renew the whitening with a decomposition.
_MAY_WAIT = 0, 1, 10


def checks(device: torch.device) -> Checks:
    # Muon's products are in 16 bits, and so are the weights that are rounded at random.
    return {
        "pretrain": partial(_check, device, gw.presets.pretrain, torch.float32, False, 5e-2),
        "finetune": partial(_check, device, gw.presets.finetune, torch.float32, False, 1e-3),
        "finetune in bf16, low_memory": partial(
            _check, device, gw.presets.finetune, torch.bfloat16, True, 5e-2
        ),
    }


def _check(
    device: torch.device, preset: Any, dtype: torch.dtype, low_memory: bool, limit: float
) -> Figures:
    ours, theirs = model.make(device, dtype), model.make(device, dtype)
    recipe = preset(ours, steps=_STEPS, low_memory=low_memory)
    opt = gw.Optimizer(ours, recipe, seed=0)
    reference = gw.Optimizer(theirs, recipe, seed=0, backend="torch")
    start, losses = model.weights(ours), []
    for step in range(_STEPS):
        opt.zero_grad()
        losses.append(ours(model.batch(step, device)))
        losses[-1].backward()
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = own.grad
        must_not_wait = machine.backend(device) == "triton" and step not in _MAY_WAIT
        with cuda.waiting_raises() if must_not_wait else nullcontext():
            opt.step()
        reference.step()
    error = model.error(model.weights(ours), model.weights(theirs), start)
    first, last = losses[0].item(), losses[-1].item()
    return {"error": error, "limit": limit, "first loss": first, "last loss": last}
