"""Whole runs with 16-bit weights and gradients."""

import copy

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import (
    assert_identical,
    assert_same_change,
    flat,
    make_net,
    make_parameters,
    randn,
    through_disk,
)
from tests.plan.probes import drive, master

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.mark.parametrize(
    "keywords",
    [{}, {"rounding": "exact"}, {"state_dtype": torch.bfloat16}, {"state_dtype": torch.int8}],
    ids=str,
)
@pytest.mark.slow_in_torch
def test_at_a_fine_tuning_rate_weights_move_as_in_fp32(keywords, backend, device):
    start = (0.02 * randn((128, 128), 0)).to(device, torch.bfloat16)
    p, wide, stuck = (nn.Parameter(t) for t in (start.clone(), start.float(), start.clone()))
    opt = gw.Optimizer([p], [gw.adamw(lr=1e-5)], backend=backend, **keywords)
    torchs = torch.optim.AdamW([wide, stuck], lr=1e-5)
    p.grad = randn(p.shape, 1, torch.bfloat16, device)
    wide.grad, stuck.grad = p.grad.float(), p.grad

    for _ in range(300):
        opt.step()
        torchs.step()

    def movement(weight):
        return ((start.float() - weight.float()) * p.grad.sign()).mean().item()

    assert (stuck == start).float().mean() > 0.8
    assert movement(p) == pytest.approx(movement(wide), rel=0.01)


def test_dtypes_mix_in_one_optimizer(backend, device):
    start = randn((5, 67), 0, torch.bfloat16, device)
    weights = [nn.Parameter(start.to(dtype, copy=True)) for dtype in DTYPES]
    reference = [nn.Parameter(p.detach().double().clone()) for p in weights]
    before = flat(weights)
    recipe = [gw.clip_norm(0.5), gw.sgd(lr=1.0, momentum=0.9)]
    opt = gw.Optimizer(weights, recipe, rounding="exact", backend=backend)
    torchs = torch.optim.SGD(reference, lr=1.0, momentum=0.9)

    for _ in range(4):
        for p, q in zip(weights, reference, strict=True):
            p.grad = torch.randn_like(p)
            q.grad = p.grad.double().clone()
        norm = nn.utils.clip_grad_norm_(reference, 0.5)
        opt.step()
        torchs.step()
        assert opt.report.grad_norm == pytest.approx(norm.item(), rel=1e-6)

    found = [master(p, opt.state[p]) if p.itemsize == 2 else p for p in weights]
    assert_same_change(found, reference, before, 1e-5)
    moments = [opt.state[p]["momentum_buffer"].dtype for p in weights]
    assert moments == [torch.float32] * 3 + [torch.float64]


@pytest.mark.parametrize(
    ("weight", "gradient"),
    [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16), (torch.float32, torch.half)],
    ids=str,
)
def test_a_gradient_may_have_another_dtype_than_its_weight(weight, gradient, backend, device):
    p = nn.Parameter(randn((5, 67), 0, weight, device))
    p.grad_dtype = gradient
    p.grad = randn(p.shape, 1, gradient, device)
    expected = (p.detach().float() - p.grad.float() / 4).to(weight)

    gw.Optimizer([p], [gw.sgd(lr=0.25)], rounding="nearest", backend=backend).step()

    assert_identical(p.detach(), expected)


def test_the_norm_and_the_unscaling_of_fp16_gradients_are_fp32(backend, device):
    p = nn.Parameter(torch.zeros(1000, dtype=torch.float16, device=device))
    opt = gw.Optimizer([p], [gw.sgd(lr=2.0**20)], loss_scale=2.0**15, backend=backend)

    # The true gradient is below fp16's least value.
    opt.backward(p.float().sum() * 2.0**-30)
    opt.step()
    assert (p == -(2.0**-10)).all()

    # The square of this one, as it lies in `.grad`, is beyond fp16's largest.
    opt.zero_grad()
    opt.backward(p.float().sum())
    opt.step()
    assert opt.report.grad_norm == pytest.approx(1000**0.5)


@pytest.mark.parametrize("rounding", ["stochastic", "exact"])
@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
def test_the_model_may_be_cast_after_the_optimizer_is_built(rounding, state_dtype, backend, device):
    keywords = {"rounding": rounding, "state_dtype": state_dtype, "backend": backend}
    model = make_net(torch.float32, device)
    opt = gw.Optimizer(model, [gw.adamw(lr=0.01)], **keywords)

    for step, dtype in enumerate([torch.bfloat16, torch.float16, torch.float32, torch.bfloat16]):
        saved = through_disk(opt.state_dict())
        model.to(dtype)
        fresh = copy.deepcopy(model)
        fresh_opt = gw.Optimizer(fresh, [gw.adamw(lr=0.01)], **keywords)
        fresh_opt.load_state_dict(saved, strict=False)
        drive(model, opt, [step])
        drive(fresh, fresh_opt, [step])
        assert_identical(model.state_dict(), fresh.state_dict())
        assert_identical(opt.state_dict(), fresh_opt.state_dict())


def test_with_accumulate_512_bf16_micro_batches_lose_nothing(backend, device):
    (p,) = make_parameters([(4, 64)], torch.bfloat16, device).values()
    gradients = (1 + randn((512, *p.shape), 0)).to(p)
    recipe = [gw.accumulate(512), gw.sgd(lr=1.0)]
    opt = gw.Optimizer([p], recipe, rounding="exact", state_dtype=torch.int8, backend=backend)
    start = flat([p])

    for gradient in gradients:
        opt.backward((p * gradient).sum())
        opt.step()
        opt.zero_grad()

    expected = start - flat([gradients.double().mean(0)])
    assert_same_change([master(p, opt.state[p])], [expected], start, 1e-6)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("rounding", "kahan"), ("state_dtype", torch.float16), ("update_in_backward", "yes")],
)
def test_an_unknown_choice_is_refused(keyword, value):
    with pytest.raises(gw.RecipeError, match=f"{keyword} must be one of"):
        gw.Optimizer(make_net(), [gw.sgd(lr=0.1)], **{keyword: value})
