"""What the generated tests found, each as a plain example."""

import warnings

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

    assert p.double().norm().item() == pytest.approx(1)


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


def huge(device):
    return 3e38 * randn((8, 4096), 0, torch.float32, device).tanh()


@pytest.mark.parametrize(
    ("clip", "dims"),
    [
        (gw.clip_norm(1e-3), (0, 1)),
        (gw.clip_norm(1e-3, per="tensor"), (0, 1)),
        (gw.adaptive_clip(1.0, eps=1e-3), 1),
    ],
    ids=["global", "tensor", "unit"],
)
def test_a_clip_whose_factor_is_below_fp32_is_accurate(clip, dims, backend, device):
    gradient = huge(device)

    p = stepped([clip, gw.sgd(lr=1.0)], gradient, backend)

    expected = -1e-3 * gradient.double() / gradient.double().norm(dim=dims, keepdim=True)
    torch.testing.assert_close(p.double(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("weight", [1, 0.25])
def test_accumulated_gradients_beyond_fp32_are_clipped(weight, backend, device):
    p = nn.Parameter(torch.zeros(8, 4096, device=device))
    opt = gw.Optimizer([p], [gw.accumulate(2), gw.clip_norm(1.0), gw.sgd(lr=1.0)], backend=backend)

    for _ in range(2):
        opt.backward(p.sum(), weight)
        p.grad = huge(device)
        opt.step()
        opt.zero_grad()

    assert p.double().norm().item() == pytest.approx(1)
    assert torch.equal(p.sign(), -huge(device).sign())


def test_a_weighted_gradient_may_be_lazily_negated():
    a, b = (nn.Parameter(torch.zeros((), dtype=torch.float64)) for _ in range(2))
    opt = gw.Optimizer([a, b], [gw.sgd(lr=1.0)])

    opt.backward((torch.complex(a, b).conj() * (1 + 2j)).real)
    opt.step()

    assert (a.item(), b.item()) == (-1, -2)


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_scaled_gradient_without_a_weight_is_refused_by_the_next_backward(earlier):
    p = nn.Parameter(torch.zeros(3))
    opt = gw.Optimizer([p], [gw.sgd(lr=1.0)], loss_scale=8.0)
    for _ in range(earlier):
        opt.backward(p.sum(), 2)
    opt.scale(p.sum()).backward()

    with pytest.raises(gw.RecipeError, match=r"one opt\.backward call"):
        opt.backward(p.sum(), 3)


def test_clearing_gradients_after_a_scaled_pass_discards_their_weight():
    p = nn.Parameter(torch.zeros(3))
    opt = gw.Optimizer([p], [gw.sgd(lr=1.0)], loss_scale=8.0)
    opt.backward(p.sum(), 2)
    opt.scale(p.sum()).backward()
    p.grad = None

    opt.scale(p.sum()).backward()
    opt.add_weight(1)
    opt.step()

    assert p.tolist() == [-1] * 3


def test_zeroing_gradients_in_place_closes_the_window():
    model = nn.Linear(2, 1)
    opt = gw.Optimizer(model, [gw.accumulate(2), gw.sgd()])
    opt.backward(model.bias.sum(), 2)
    with pytest.warns(UserWarning, match="inside a window"):
        opt.state_dict()
    with pytest.raises(gw.RecipeError, match="would leave out"):
        opt.flush()

    model.zero_grad(set_to_none=False)
    with warnings.catch_warnings(action="error"):
        opt.state_dict()
        opt.flush()
    assert opt.report.updates == 0


def test_a_refusal_is_forgotten_once_the_gradients_are_cleared():
    p = nn.Parameter(torch.zeros(3))
    opt = gw.Optimizer([p], [gw.sgd(lr=1.0)], loss_scale=8.0)
    opt.scale(p.sum()).backward()
    with pytest.raises(gw.RecipeError):
        opt.backward(p.sum())
    p.grad = None

    opt.scale(p.sum()).backward()
    opt.add_weight(1)
    opt.step()

    assert p.tolist() == [-1] * 3


def test_int8_state_may_start_above_zero(backend, device):
    recipe = [gw.adagrad(lr=1.0, initial_accumulator_value=3.0)]

    p = stepped(recipe, torch.ones(7, 16, device=device), backend, state_dtype=torch.int8)

    assert p.flatten().tolist() == pytest.approx([-0.5] * 112)


@pytest.mark.parametrize("summed", [False, True])
def test_a_choice_between_a_number_and_units_has_the_shape_of_units(summed, backend, device):
    @gw.rule
    def warm(g, p, s):
        chosen = gw.ops.where(s.step == 1, gw.ops.amax(g), gw.ops.norm(g, "unit"))
        return gw.ops.sum(chosen) if summed else gw.ops.where(s.step == 1, 4, chosen) * g

    p = stepped([warm(lr=1.0)], torch.ones(4, 25, device=device), backend)

    assert p.unique().tolist() == [-4]
