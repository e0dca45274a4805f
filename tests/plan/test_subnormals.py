"""Subnormal state is slow on many CPUs, so decay must stop short of it."""

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import make_parameters, set_gradients


def moments(opt, p):
    """As fp64, whatever they are stored in."""
    wide = gw.Optimizer({"p0": p}, [gw.adam()])
    wide.load_state_dict(opt.state_dict(), hyperparameters=False)
    return [wide.state[p][key].double() for key in ("exp_avg", "exp_avg_sq")]


@pytest.mark.parametrize(
    ("weights", "state"),
    [
        (torch.float32, None),
        (torch.float64, None),
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.int8),
    ],
)
def test_decay_stops_short_of_the_subnormals(backend, device, weights, state):
    model = make_parameters([(3, 70)], weights, device)
    (p,) = model.values()
    # Without eps, a second moment that reached 0 would make NaN of the weight.
    rule = gw.adam(betas=(0.03, 0.03), eps=0)
    opt = gw.Optimizer(model, [rule], state_dtype=state, backend=backend)
    set_gradients(model, 0)
    signs = p.grad.sign().double()
    opt.step()

    p.grad.zero_()
    for _ in range(220 if weights is torch.float64 else 40):
        opt.step()

    tiny = torch.finfo(weights).tiny
    first, second = moments(opt, p)
    for size in (first * signs, second):
        assert ((tiny <= size) & (size < 1e4 * tiny)).all()
    assert p.isfinite().all()


def test_zeros_and_normal_numbers_are_left_alone(backend, device):
    gradient = torch.tensor([0.0, 1e-35, -1e-35, 1e-40, -1e-40, torch.inf, torch.nan])
    p = nn.Parameter(torch.zeros(7, device=device))
    p.grad = gradient.to(device)
    opt = gw.Optimizer([p], [gw.sgd(lr=1.0, momentum=0.5)], nonfinite="ignore", backend=backend)

    opt.step()

    # The step itself uses the value as it was computed.
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(p.detach().cpu(), -gradient, **exact)
    gradient[3:5] = torch.tensor([1, -1]) * 2.0**-120
    torch.testing.assert_close(opt.state[p]["momentum_buffer"].cpu(), gradient, **exact)


@pytest.mark.parametrize(
    ("rule", "keys"),
    [
        (gw.soap(betas=(0.03, 0.03), every=100), ["rotated_avg", "rotated_sq", "factors"]),
        (gw.galore(betas=(0.03, 0.03)), ["projected_avg", "projected_sq"]),
        (gw.shampoo(factor_beta=0.03, every=100), ["factors"]),
    ],
    ids=["soap", "galore", "shampoo"],
)
def test_so_does_state_with_a_shape_of_its_own(rule, keys):
    model = make_parameters([(3, 4)], torch.float32)
    (p,) = model.values()
    opt = gw.Optimizer(model, [rule])
    set_gradients(model, 0)
    opt.step()

    p.grad.zero_()
    for _ in range(40):
        opt.step()

    tiny = torch.finfo(torch.float32).tiny
    for size in (opt.state[p][key].abs() for key in keys):
        assert ((tiny <= size) & (size < 1e4 * tiny)).all()
