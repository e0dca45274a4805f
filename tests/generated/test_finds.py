"""What the generated tests found, each as a plain example."""

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import randn


def stepped(recipe, gradient, backend, **options):
    """The weight after one step from zero."""
    p = nn.Parameter(torch.zeros_like(gradient))
    p.grad = gradient
    gw.Optimizer([p], recipe, backend=backend, **options).step()
    return p.detach()


@pytest.mark.parametrize("over", ["unit", "tensor"])
def test_a_gradient_made_of_a_reduction_is_clipped_as_a_whole_tensor(over, backend, device):
    @gw.gradient
    def flatten(g, p, s):
        return gw.ops.mean(g, over)

    gradient = 5 + randn((4, 25), 0, device=device)

    p = stepped([flatten(), gw.clip_norm(1.0), gw.sgd(lr=1.0)], gradient, backend)

    assert p.norm().item() == pytest.approx(1)


def test_a_weight_made_of_a_number_is_constrained_as_a_whole_tensor(backend, device):
    @gw.constraint
    def fill(p, s):
        return 3

    p = stepped([gw.sgd(), fill(), gw.max_norm(1.0)], randn((4, 25), 0, device=device), backend)

    assert p.norm(dim=1).tolist() == pytest.approx([1] * 4)


def test_state_that_was_assigned_a_number_reads_as_a_whole_tensor(backend, device):
    @gw.rule(state=["ones"])
    def count(g, p, s):
        s.ones = 1
        return gw.ops.sum(s.ones)

    assert stepped([count(lr=1.0)], randn(7, 0, device=device), backend).tolist() == [-7] * 7
