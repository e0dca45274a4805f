"""Muon against torch's, which takes only matrices."""

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import (
    assert_same_change,
    flat,
    make_parameters,
    randn,
    set_gradients,
    through_disk,
)

SHAPES = [(6, 11), (11, 6), (8, 8), (1, 5)]


def drive(weights, opt, steps):
    for step in steps:
        set_gradients(weights, step)
        opt.step()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.05, "momentum": 0.7, "weight_decay": 0.3},
        {"nesterov": False, "weight_decay": 0},
        {"adjust_lr_fn": "original"},
        {"adjust_lr_fn": "match_rms_adamw"},
        {"ns_steps": 2, "ns_coefficients": (2.0, -1.5, 0.5)},
        {"eps": 4.0},
    ],
    ids=str,
)
def test_options_and_defaults_are_torchs(options, backend, device):
    weights, reference = (make_parameters(SHAPES, device=device) for _ in range(2))
    start = flat(weights)

    drive(weights, gw.Optimizer(weights, [gw.muon(**options)], backend=backend), range(6))
    drive(reference, torch.optim.Muon(reference.values(), **options), range(6))

    assert_same_change(weights, reference, start)


@pytest.mark.parametrize("nesterov", [False, True])
def test_it_is_torchs_in_fp32(nesterov, backend, device):
    # Whole gradients and a momentum of 3/4 keep the buffer exact. Otherwise its last bit could
    # tip the rounding to bf16 that both do, on some processors and not on others.
    options = {"lr": 0.1, "momentum": 0.75, "nesterov": nesterov}
    weights, reference = (make_parameters(SHAPES, torch.float32, device) for _ in range(2))
    start = flat(weights)

    for ps, opt in [
        (weights, gw.Optimizer(weights, [gw.muon(**options)], backend=backend)),
        (reference, torch.optim.Muon(reference.values(), **options)),
    ]:
        for step in range(6):
            set_gradients(ps, step)
            for p in ps.values():
                p.grad.mul_(4).round_()
            opt.step()

    assert_same_change(weights, reference, start)


def experts():
    return nn.ParameterDict({"weight": nn.Parameter(randn((3, 7, 4), 0))})


def flattened(tensor):
    return [tensor.flatten(1)]


@pytest.mark.parametrize(
    ("make", "stacked", "matrices"),
    [
        (lambda: nn.Conv2d(2, 4, 3, bias=False), None, flattened),
        (
            lambda: nn.Conv2d(2, 20, 2, bias=False).to(memory_format=torch.channels_last),
            None,
            flattened,
        ),
        (lambda: nn.Conv1d(3, 5, 4, bias=False), None, flattened),
        (experts, None, list),
        (experts, False, flattened),
        (lambda: nn.Conv2d(2, 3, (5, 3), bias=False), True, lambda t: list(t.flatten(0, 1))),
    ],
    ids=["conv2d", "channels last", "conv1d", "experts", "flattened experts", "two stacked dims"],
)
def test_a_larger_tensor_is_one_matrix_or_a_stack(make, stacked, matrices, backend, device):
    module = make().to(device, torch.float64)
    reference = [nn.Parameter(m.clone()) for m in matrices(module.weight.detach())]
    start = flat(module)
    opt = gw.Optimizer(module, [gw.muon(lr=0.05, stacked=stacked)], backend=backend)
    torch_opt = torch.optim.Muon(reference, lr=0.05)

    for step in range(4):
        set_gradients(module, step)
        for p, gradient in zip(reference, matrices(module.weight.grad), strict=True):
            p.grad = gradient.clone()
        opt.step()
        torch_opt.step()

    assert_same_change(module, reference, start)


def test_a_zero_gradient_leaves_only_the_decay(backend, device):
    weights = make_parameters([(4, 6)], device=device)
    start = flat(weights)
    weights["p0"].grad = torch.zeros_like(weights["p0"])

    gw.Optimizer(weights, [gw.muon(lr=0.5)], backend=backend).step()

    assert_same_change(weights, [0.95 * start], start)


@pytest.mark.parametrize("first", ["torch", "gradweld"])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_run_moves_between_the_two_and_back(first, steps):
    weights, reference = make_parameters(SHAPES), make_parameters(SHAPES)
    start = flat(weights)
    makers = [
        lambda: torch.optim.Muon(weights.values(), lr=0.05),
        lambda: gw.Optimizer(weights, [gw.muon(lr=0.05)]),
    ]
    one, other = makers if first == "torch" else reversed(makers)

    opt = one()
    drive(weights, opt, range(steps))
    for make, leg in [(other, range(steps, 6)), (one, range(6, 9))]:
        saved, opt = through_disk(opt.state_dict()), make()
        opt.load_state_dict(saved)
        drive(weights, opt, leg)
    drive(reference, torch.optim.Muon(reference.values(), lr=0.05), range(9))

    assert_same_change(weights, reference, start)
