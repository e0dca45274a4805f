"""The built-in transforms against torch.optim and torch.nn.utils."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.lr_scheduler import CosineAnnealingLR

import gradweld as gw
from tests.models import assert_same_change, flat, train, twins

RULES = {
    "sgd": (gw.sgd, torch.optim.SGD),
    "adam": (gw.adam, torch.optim.Adam),
    "adamw": (gw.adamw, torch.optim.AdamW),
}


@pytest.mark.slow_in_torch
@pytest.mark.parametrize("clip", [None, 0.9], ids=["unclipped", "clipped"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01}),
        ("adam", {"lr": 0.005, "weight_decay": 0.01}),
        ("adamw", {"lr": 0.005, "weight_decay": 0.1}),
    ],
    ids=["sgd", "adam", "adamw"],
)
def test_a_hundred_scheduled_steps(name, options, clip, backend, dtype, device):
    rule, torch_rule = RULES[name]
    model, reference = twins(dtype, device)
    start = flat(model)
    opt = gw.Optimizer(
        model, [[gw.clip_norm(clip)] if clip else [], rule(**options)], backend=backend
    )
    torch_opt = torch_rule(reference.parameters(), **options)
    norms = []

    train(model, opt, 100, after_step=CosineAnnealingLR(opt, 100).step)
    train(
        reference,
        torch_opt,
        100,
        before_step=clip and (lambda: norms.append(clip_grad_norm_(reference.parameters(), clip))),
        after_step=CosineAnnealingLR(torch_opt, 100).step,
    )

    assert_same_change(model, reference, start)
    assert not clip or max(norms) > clip


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {}),
        ("sgd", {"momentum": 0.9, "dampening": 0.4}),
        ("sgd", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("sgd", {"maximize": True, "weight_decay": 0.1}),
        ("adam", {}),
        ("adam", {"betas": (0.3, 0.6), "eps": 1e-3, "amsgrad": True}),
        ("adam", {"maximize": True, "weight_decay": 0.1}),
        ("adam", {"decoupled_weight_decay": True, "weight_decay": 0.1}),
        ("adamw", {}),
        ("adamw", {"betas": (0.0, 0.0), "eps": 1e-3}),
        ("adamw", {"betas": (0.8, 0.6), "amsgrad": True, "maximize": True}),
    ],
    ids=str,
)
def test_options_and_defaults_are_torchs(name, options, backend, device):
    rule, torch_rule = RULES[name]
    model, reference = twins(device=device)
    start = flat(model)
    opt = gw.Optimizer(model, [rule(**options)], backend=backend)
    torch_opt = torch_rule(reference.parameters(), **options)

    train(model, opt, 6)
    train(reference, torch_opt, 6)

    assert_same_change(model, reference, start)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        for key, value in torch_opt.state[theirs].items():
            torch.testing.assert_close(opt.state[ours][key].to(value), value)


def scale_by_hand(parameters, factor):
    for p in parameters:
        p.grad *= factor


GRADIENT_TRANSFORMS = {
    "scale_grad": (
        [gw.scale_grad(-0.5, on="head.*")],
        lambda m: scale_by_hand(m.head.parameters(), -0.5),
    ),
    "clip_value": ([gw.clip_value(0.02)], lambda m: clip_grad_value_(m.parameters(), 0.02)),
    "idle clip_norm": ([gw.clip_norm(1e3)], lambda m: None),
    "clip_norm per tensor": (
        [gw.clip_norm(0.3, per="tensor")],
        lambda m: [clip_grad_norm_(p, 0.3) for p in m.parameters()],
    ),
    "each clip_norm spans its own parameters": (
        [gw.clip_norm(0.1, on="conv.*"), gw.clip_norm(0.2, on="head.*")],
        lambda m: [
            clip_grad_norm_(m.conv.parameters(), 0.1),
            clip_grad_norm_(m.head.parameters(), 0.2),
        ],
    ),
    "value, then norm": (
        [gw.clip_value(0.05), gw.clip_norm(0.3)],
        lambda m: [clip_grad_value_(m.parameters(), 0.05), clip_grad_norm_(m.parameters(), 0.3)],
    ),
    "norm, then value": (
        [gw.clip_norm(0.3), gw.clip_value(0.01)],
        lambda m: [clip_grad_norm_(m.parameters(), 0.3), clip_grad_value_(m.parameters(), 0.01)],
    ),
    "a part, then the whole": (
        [gw.clip_norm(0.1, on="head.*"), gw.clip_norm(0.3)],
        lambda m: [clip_grad_norm_(m.head.parameters(), 0.1), clip_grad_norm_(m.parameters(), 0.3)],
    ),
}


@pytest.mark.parametrize("case", GRADIENT_TRANSFORMS)
def test_gradient_transforms(case, backend, device):
    transforms, by_hand = GRADIENT_TRANSFORMS[case]
    model, reference = twins(device=device)
    start = flat(model)

    train(model, gw.Optimizer(model, [transforms, gw.sgd(lr=0.1)], backend=backend), 3)
    torch_opt = torch.optim.SGD(reference.parameters(), lr=0.1)
    train(reference, torch_opt, 3, before_step=lambda: by_hand(reference))

    assert_same_change(model, reference, start)


def test_a_parameter_without_a_gradient_sits_the_step_out(backend, device):
    def run(model, opt):
        absent = iter([model.conv.weight, model.head.bias, model.head.bias, model.norm.weight] * 2)
        train(model, opt, 8, before_step=lambda: setattr(next(absent), "grad", None))

    model, reference = twins(device=device)
    start = flat(model)

    run(model, gw.Optimizer(model, [gw.adamw(lr=0.01, weight_decay=0.5)], backend=backend))
    run(reference, torch.optim.AdamW(reference.parameters(), lr=0.01, weight_decay=0.5))

    assert_same_change(model, reference, start)


def test_sparse_gradients_give_the_dense_result(backend, device):
    table = torch.nn.Embedding(10, 4, sparse=True, dtype=torch.float64, device=device)
    dense = torch.nn.Embedding.from_pretrained(table.weight.detach().clone(), freeze=False)
    start = flat(table)
    opt = gw.Optimizer(table, [gw.clip_norm(1.0), gw.adamw(lr=0.1)], backend=backend)
    torch_opt = torch.optim.AdamW(dense.parameters(), lr=0.1)

    for rows in torch.tensor([[1, 1, 4], [0, 4, 9], [2, 2, 2]], device=device):
        opt.backward(table(rows).square().mean(), weight=3)
        opt.step()
        assert table.weight.grad.is_sparse
        opt.zero_grad()
        dense(rows).square().mean().backward()
        clip_grad_norm_(dense.parameters(), 1.0)
        torch_opt.step()
        torch_opt.zero_grad()

    assert_same_change(table, dense, start)
