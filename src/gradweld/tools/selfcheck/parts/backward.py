"""`update_in_backward=True`, beside torch's AdamW after the backward pass."""

from functools import partial

import torch

import gradweld as gw
from gradweld.tools.selfcheck import model
from gradweld.tools.selfcheck.parts import Checks, Figures


def checks(device: torch.device) -> Checks:
    return {"AdamW in the backward pass": partial(_check, device)}


def _check(device: torch.device) -> Figures:
    ours, theirs = model.make(device), model.make(device)
    # With a smaller eps, Adam would magnify the last bits of tiny gradients.
    opt = gw.Optimizer(ours, [gw.adamw(lr=1e-2, eps=1e-5)], update_in_backward=True)
    reference, start = torch.optim.AdamW(theirs.parameters(), 1e-2, eps=1e-5), model.weights(ours)
    for step in range(5):
        for net, each in (ours, opt), (theirs, reference):
            each.zero_grad()
            net(model.batch(step, device)).backward()
            if net is ours and any(p.grad is not None for p in net.parameters()):
                raise AssertionError("the backward pass has left a gradient")
            each.step()
    return {"error": model.error(model.weights(ours), model.weights(theirs), start), "limit": 1e-3}
