"""The Triton back end's results: interpreted on a CPU, and for real with `--device cuda`."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import gradweld as gw
from gradweld.runtime.execute import prepare
from tests.ir.test_ops import FORMULAS, assert_close, evaluate
from tests.models import (
    assert_identical,
    assert_same_change,
    flat,
    make_net,
    make_parameters,
    randn,
    set_gradients,
    through_disk,
    train,
)
from tests.programs import executors
from tests.recipes import RECIPES


@pytest.mark.sampled
@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_matches_the_torch_back_end(name, device):
    model, reference = make_net(device=device), make_net()
    start = flat(model)
    opt = gw.Optimizer(model, RECIPES[name](), backend="triton")
    reference_opt = gw.Optimizer(reference, RECIPES[name](), backend="torch")

    train(model, opt, 4)
    train(reference, reference_opt, 4)

    assert_same_change(model, reference, start)
    assert opt.report.updates == reference_opt.report.updates
    assert opt.report.grad_norm == pytest.approx(reference_opt.report.grad_norm, rel=1e-10)


def test_clip_and_adamw_match_torch_optim_for_every_kind_of_tail(device, dtype):
    shapes = [(), (0,), (1,), (1023,), (1024,), (1025,), (8192,), (3, 3000)]
    ours, theirs = make_parameters(shapes, dtype, device), make_parameters(shapes, dtype)
    start = flat(ours)
    opt = gw.Optimizer(ours, [gw.clip_norm(1.0), gw.adamw(lr=0.1)], backend="triton")
    torch_opt = torch.optim.AdamW(theirs.values(), lr=0.1)

    for step in range(3):
        set_gradients(ours, step)
        set_gradients(theirs, step)
        opt.step()
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        torch_opt.step()

    assert_same_change(ours, theirs, start)


@pytest.mark.sampled
@pytest.mark.parametrize("name", FORMULAS)
def test_every_op(name, device):
    # Multiples of a quarter, so that ties, zeros and whole numbers all occur.
    weight = nn.Parameter((randn(300, 0, torch.float32, device) * 4).round() / 4)
    weight.grad = (randn(300, 1, torch.float32, device) * 4).round() / 4
    (found,) = evaluate(lambda g, p: FORMULAS[name](gw.ops, g, p), [weight], "triton")
    assert_close(found, FORMULAS[name](torch, weight.grad, weight))


@pytest.mark.parametrize("offset", [4, 5])
def test_it_writes_nothing_outside_an_aligned_or_misaligned_tensor(offset, device):
    memory = torch.full((2100,), 7.0, device=device)
    weight = nn.Parameter(memory[offset : offset + 2051])
    weight.grad = torch.ones_like(weight)

    gw.Optimizer([weight], [gw.sgd(lr=1.0)], backend="triton").step()

    expected = torch.full((2100,), 7.0)
    expected[offset : offset + 2051] = 6.0
    assert torch.equal(memory.cpu(), expected)


@pytest.mark.sampled
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("rounding", ["stochastic", "nearest", "exact"])
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_every_codec_gives_the_bits_of_the_llvm_back_end(narrow, rounding, state_dtype, device):
    def run(backend, device):
        parameters = make_parameters([(5, 100), (20, 64)], narrow, device)
        # Powers of two make every product exact, so fusing one cannot change a bit.
        recipe = [gw.sgd(lr=2**-6, momentum=0.5)]
        options = {"backend": backend, "rounding": rounding, "state_dtype": state_dtype}
        opt = gw.Optimizer(parameters, recipe, **options)
        for step in range(2):
            set_gradients(parameters, step)
            opt.step()
        return [
            [t.detach().cpu() for t in (p, *opt.state[p].values())] for p in parameters.values()
        ]

    assert_identical(run("triton", device), run("llvm", "cpu"))


@pytest.mark.parametrize("size", [1e-44, 1e-30, 2e-10, 1.0, 1e19, 3e38])
def test_the_norm_neither_overflows_nor_underflows(size, device):
    weight = nn.Parameter(torch.zeros(8192 + 77, device=device))
    weight.grad = (torch.linspace(0.25, 1, len(weight), dtype=torch.float64) * size).to(weight)
    opt = gw.Optimizer([weight], [gw.sgd(lr=0.0)], backend="triton")

    opt.step()

    assert opt.report.grad_norm == pytest.approx(float(weight.grad.double().norm()), 2e-7, abs=0)


def test_a_resumed_run_is_the_unbroken_run(device):
    def build():
        model = make_net(torch.float32, device)
        return model, gw.Optimizer(model, RECIPES["scheduled"](), backend="triton")

    (model, opt), (resumed, resumed_opt) = build(), build()
    train(model, opt, 2)
    resumed_opt.load_state_dict(through_disk(opt.state_dict()))
    resumed.load_state_dict(model.state_dict())
    train(model, opt, range(2, 4))
    train(resumed, resumed_opt, range(2, 4))

    assert_identical(resumed.state_dict(), model.state_dict())


def test_parameters_on_two_devices_share_one_norm(device):
    if device.type == "cpu":
        pytest.skip("needs a second device")
    ours = make_parameters([(3000,)], device=device) | {"host": nn.Parameter(randn(500, 5))}
    theirs = [nn.Parameter(p.detach().cpu().clone()) for p in ours.values()]
    start = flat(ours)
    set_gradients(ours, 0)
    set_gradients(theirs, 0)

    gw.Optimizer(ours, [gw.clip_norm(1.0), gw.sgd(lr=1.0)]).step()
    torch.nn.utils.clip_grad_norm_(theirs, 1.0)
    torch.optim.SGD(theirs, lr=1.0).step()

    assert_same_change(ours, theirs, start)


def test_with_the_small_values_on_the_host_as_on_several_ranks(device, monkeypatch):
    build = prepare.build
    monkeypatch.setattr(prepare, "build", lambda *args: replace(build(*args), device=None))
    model, reference = make_net(device=device), make_net()
    start = flat(model)
    opt = gw.Optimizer(model, RECIPES["lamb_standardized"](), backend="triton")

    train(model, opt, 2)
    train(reference, gw.Optimizer(reference, RECIPES["lamb_standardized"](), backend="torch"), 2)

    assert not executors(opt)[0].asynchronous
    assert_same_change(model, reference, start)


def test_a_named_back_end_warns_of_a_tensor_that_it_leaves_to_torch(device):
    params = make_parameters([(20_000, 2, 2)], device=device)
    opt = gw.Optimizer(params, [gw.adafactor()], backend="triton")
    set_gradients(params, 0)

    with pytest.warns(UserWarning, match="p0: its rows are too short to tile, so it runs in torch"):
        opt.step()
