"""Finite gradients whose squares, or whose norm, are beyond their own type."""

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import randn


def by_unit(gradient):
    # The weights are zero, so the limit is ratio * eps.
    return gradient / gradient.norm(dim=1, keepdim=True) * 0.5


CLIPS = {
    "global": (lambda: gw.clip_norm(2.0), lambda g: g / g.norm() * 2),
    "per tensor": (lambda: gw.clip_norm(2.0, per="tensor"), lambda g: g / g.norm() * 2),
    "adaptive": (lambda: gw.adaptive_clip(0.5, eps=1.0), by_unit),
    "by value": (lambda: gw.clip_value(2.0), lambda g: g.clamp(-2, 2)),
}


def clipped(recipe, gradient, loss_scale=None, backend="auto"):
    """The gradient as the rule gets it: SGD's first momentum, which is fp32 for any weight."""
    p = nn.Parameter(torch.zeros_like(gradient))
    recipe = [recipe, gw.sgd(lr=1.0, momentum=0.9)]
    opt = gw.Optimizer([p], recipe, loss_scale=loss_scale, backend=backend)
    opt.scale(p.sum()).backward()
    p.grad.copy_(gradient)
    opt.step()
    assert opt.report.grad_norm == pytest.approx(gradient.double().norm() / (loss_scale or 1))
    assert p.isfinite().all()
    return opt.state[p]["momentum_buffer"].double()


@pytest.mark.parametrize("loss_scale", [None, 65536.0])
@pytest.mark.parametrize(
    ("kind", "size"),
    [(torch.float32, 3e38), (torch.bfloat16, 3e38), (torch.float16, 65504.0)],
    ids=["fp32", "bf16", "fp16"],
)
@pytest.mark.parametrize("clip", CLIPS)
def test_they_are_clipped_and_neither_zeroed_nor_skipped(clip, kind, size, loss_scale, backend):
    transform, reference = CLIPS[clip]
    gradient = (randn((3, 40), 0).tanh() * size).to(kind)

    found = clipped(transform(), gradient, loss_scale, backend)

    expected = reference(gradient.double() / (loss_scale or 1))
    assert (found - expected).norm() <= 1e-5 * expected.norm()
