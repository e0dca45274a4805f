"""`opt.unscale()`, against plain torch on the whole batch."""

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import gradweld as gw
from tests.gradients.test_windows import CLEARINGS, Pair, by_mean, by_scale, by_sum
from tests.models import (
    assert_identical,
    assert_same_change,
    batch,
    flat,
    flat_gradient,
    loss_on,
    make_net,
    split,
    twins,
    unchanged,
)


def replace(model):
    for p in model.parameters():
        p.grad = p.grad.sign() * 0.01


EDITS = {
    "none": lambda model: None,
    "clip_grad_norm_": lambda model: clip_grad_norm_(model.parameters(), 0.1),
    "clip_grad_value_": lambda model: clip_grad_value_(model.parameters(), 0.01),
    "one through .data": lambda model: model.hidden.bias.grad.data.clamp_(-1e-3, 1e-3),
    "all replaced": replace,
    "some dropped": lambda model: model.head.zero_grad(),
}


@pytest.fixture(params=[by_mean, by_sum, by_scale])
def feed(request):
    return request.param


@pytest.fixture(params=CLEARINGS)
def clear(request):
    return CLEARINGS[request.param]


@pytest.fixture
def pair():
    return Pair(loss_scale=1024)


def assert_true_gradient(pair, data, reduction="mean"):
    loss_on(pair.reference, data, reduction).backward()
    actual, expected = flat_gradient(pair.model), flat_gradient(pair.reference)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("average", [True, False])
@pytest.mark.parametrize("loss_scale", [None, 1024, "dynamic"])
def test_it_gives_the_whole_batchs_gradient_in_place(feed, loss_scale, average):
    pair = Pair(loss_scale=loss_scale, average=average)
    pair.feed(feed, batch(0), [3, 5])
    gradients = [p.grad for p in pair.model.parameters()]
    pair.opt.unscale()

    assert all(p.grad is g for p, g in zip(pair.model.parameters(), gradients, strict=True))
    assert_true_gradient(pair, batch(0), "mean" if average else "sum")


@pytest.mark.parametrize("edit", EDITS)
def test_the_step_uses_what_it_finds(edit, backend, dtype, device):
    model, reference = twins(dtype, device)
    start = flat(model)
    opt = gw.Optimizer(model, [gw.sgd(0.1, momentum=0.9)], loss_scale="dynamic", backend=backend)
    torch_opt = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.9)
    for seed, sizes in enumerate([[3, 5], [8], [1, 2, 5]]):
        for part in split(batch(seed), sizes):
            by_mean(opt, model, part)
        opt.unscale()
        loss_on(reference, batch(seed)).backward()
        for each, optimizer in (model, opt), (reference, torch_opt):
            EDITS[edit](each)
            optimizer.step()
        assert (opt.report.weight, opt.report.loss_scale) == (8, 2**16)
        norm = flat(p.grad for p in reference.parameters() if p.grad is not None).norm().item()
        assert opt.report.grad_norm == pytest.approx(norm, rel=1e-5)
        opt.zero_grad()
        torch_opt.zero_grad()

    assert_same_change(model, reference, start)


def test_each_way_to_clear_opens_the_next_window(pair, feed, clear):
    for seed in range(4):
        pair.feed(feed, batch(seed), [3, 5])
        if seed != 1:
            pair.opt.unscale()
        if seed != 2:
            pair.opt.step()
        clear(pair.opt, pair.model)

    pair.assert_stepped_on(batch(0), batch(1), batch(3))


def test_a_second_call_does_nothing(pair):
    pair.feed(by_mean, batch(0), [3, 5])
    pair.opt.unscale()
    pair.opt.unscale()

    assert_true_gradient(pair, batch(0))


@pytest.mark.parametrize("scaled", [False, True])
def test_without_a_weight_it_removes_only_the_loss_scale(scaled, clear):
    pair = Pair(loss_scale=1024 if scaled else None)
    for seed in range(2):
        loss = loss_on(pair.model, batch(seed))
        (pair.opt.scale(loss) if scaled else loss).backward()
        pair.opt.unscale()
        pair.opt.step()
        assert pair.opt.report.weight is None
        clear(pair.opt, pair.model)

    pair.assert_stepped_on(batch(0), batch(1))


def test_without_gradients_it_does_nothing(pair):
    pair.opt.unscale()
    pair.feed(by_mean, batch(0), [3, 5])
    pair.opt.step()

    pair.assert_stepped_on(batch(0))


def by_plain_backward(opt, model, data):
    loss_on(model, data).backward()


@pytest.mark.parametrize("again", [by_mean, by_scale])
def test_a_further_backward_pass_raises(pair, again):
    pair.feed(by_mean, batch(9))
    pair.opt.unscale()

    with unchanged(pair.model, pair.opt), pytest.raises(gw.RecipeError, match="zero_grad"):
        pair.feed(again, batch(1))
    pair.opt.zero_grad()
    pair.feed(by_mean, batch(0), [3, 5])
    pair.opt.step()
    pair.assert_stepped_on(batch(0))


@pytest.mark.parametrize("again", [by_mean, by_scale, by_plain_backward])
def test_a_forgotten_zero_grad_raises(pair, again):
    pair.feed(by_mean, batch(0))
    pair.opt.unscale()
    pair.opt.step()

    pair.assert_refused(lambda: pair.feed(again, batch(1)), match="zero_grad")


def test_autograd_grad_is_no_further_backward_pass(pair):
    pair.feed(by_mean, batch(0), [3, 5])
    pair.opt.unscale()
    torch.autograd.grad(loss_on(pair.model, batch(9)), list(pair.model.parameters()))
    pair.opt.step()

    pair.assert_stepped_on(batch(0))


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("edit", ["none", "clip_grad_value_", "all replaced", "some dropped"])
def test_an_overflow_that_it_saw_skips_the_step_whatever_edit_follows(value, edit):
    pair = Pair(loss_scale="dynamic")
    pair.opt.backward(loss_on(pair.model, batch(0)) + pair.model.head.bias[0] * value, 8)
    pair.opt.unscale()
    EDITS[edit](pair.model)
    with unchanged(pair.model, pair.opt):
        pair.opt.step()
    pair.opt.zero_grad()

    assert pair.opt.report.skipped
    assert pair.opt.report.culprit == "head.bias" or edit == "some dropped"
    assert pair.opt.scale(torch.ones(())) == 2**15


def test_a_window_of_weight_zero_still_makes_no_update():
    model = make_net()
    opt = gw.Optimizer(model, [gw.adamw(weight_decay=0.5)])
    opt.backward(loss_on(model, batch(0)), weight=0)
    opt.unscale()

    with unchanged(model, opt):
        opt.step()


def test_it_is_refused_for_fp16_and_changes_nothing():
    tensors = {"wide": nn.Parameter(torch.ones(2)), "narrow": nn.Parameter(torch.ones(2).half())}
    opt = gw.Optimizer(tensors, [gw.sgd(lr=0.5)], loss_scale=16)
    opt.backward(sum(p.sum() for p in tensors.values()), weight=2)

    with pytest.raises(gw.RecipeError, match="narrow is fp16"):
        opt.unscale()
    opt.step()
    assert flat(tensors).tolist() == [0.5] * 4


def test_bf16_gradients():
    p = nn.Parameter(torch.ones(2).bfloat16())
    opt = gw.Optimizer([p], [gw.sgd()], loss_scale=16)
    opt.backward(p.sum() * 5, weight=3)
    opt.unscale()

    assert_identical(p.grad, torch.full_like(p, 5))


def test_it_is_refused_where_the_backward_pass_updates():
    opt = gw.Optimizer(make_net(), [gw.sgd()], update_in_backward=True)

    with pytest.raises(gw.RecipeError, match="leaves no gradient"):
        opt.unscale()


def test_accumulate_still_weighs_the_calls(pair):
    pair.opt = gw.Optimizer(pair.model, [gw.accumulate(2), gw.sgd(lr=0.1)], loss_scale=1024)
    for part in split(batch(0), [3, 5]):
        pair.feed(by_mean, part)
        pair.opt.unscale()
        pair.opt.step()
        pair.opt.zero_grad()

    pair.assert_stepped_on(batch(0))


def test_frozen_parameters_get_the_true_gradient_too(pair):
    pair.opt = gw.Optimizer(pair.model, [gw.freeze("conv.*"), gw.sgd()], loss_scale=1024)
    for _ in range(2):
        pair.opt.zero_grad()
        pair.feed(by_mean, batch(0), [3, 5])
        pair.opt.unscale()
        pair.reference.zero_grad()
        assert_true_gradient(pair, batch(0))


def test_sparse_gradients():
    table = nn.Embedding(5, 2, sparse=True)
    opt, start = gw.Optimizer(table, [gw.sgd(lr=1)], loss_scale=64), flat(table)
    for indices in [0, 0, 1], [4]:
        opt.backward(table(torch.tensor(indices)).sum(1).mean(), weight=len(indices))
    opt.unscale()
    expected = torch.tensor([0.5, 0.25, 0, 0, 0.25]).repeat_interleave(2).double()

    assert_identical(flat([table.weight.grad.to_dense()]), expected)
    opt.step()
    torch.testing.assert_close(flat(table), start - expected, rtol=0, atol=1e-6)


def test_a_gradient_that_two_parameters_share_is_divided_once():
    p, q = (nn.Parameter(torch.ones(2, 2)) for _ in range(2))
    opt = gw.Optimizer([p, q], [gw.sgd()])
    opt.backward((p.view(-1) + q.view(-1)).square().sum(), weight=8)
    assert p.grad.data_ptr() == q.grad.data_ptr()
    opt.unscale()

    assert p.grad.tolist() == q.grad.tolist() == [[4, 4], [4, 4]]


def test_a_step_hook_may_call_it(pair):
    def hook(opt, args, kwargs):
        opt.unscale()
        assert_true_gradient(pair, batch(0))

    pair.opt.register_step_pre_hook(hook)
    pair.feed(by_mean, batch(0), [3, 5])
    pair.opt.step()

    pair.assert_stepped_on(batch(0))


def test_a_hidden_overflow_on_a_device(backend, device):
    model, _ = twins(device=device)
    opt = gw.Optimizer(model, [gw.sgd(lr=0.1)], loss_scale="dynamic", backend=backend)
    for spike in 0, torch.inf, 0:
        opt.backward(loss_on(model, batch(0)) + model.head.bias[0] * spike, 8)
        opt.unscale()
        clip_grad_value_(model.parameters(), 0.01)
        opt.step()
        opt.zero_grad()

    assert (opt.report.updates, opt.report.skips, opt.report.loss_scale) == (2, 1, 2**15)


def test_a_plain_pass_after_it_adds_to_the_true_gradient(pair):
    pair.feed(by_mean, batch(0), [3, 5])
    pair.opt.unscale()
    for model in pair.model, pair.reference:
        loss_on(model, batch(1)).backward()

    assert_true_gradient(pair, batch(0))


def test_without_a_loss_scale_it_is_no_matter_for_fp16():
    p = nn.Parameter(torch.ones(2).half())
    opt = gw.Optimizer([p], [gw.sgd()])
    opt.backward(p.sum() * 5, weight=3)
    opt.unscale()

    assert_identical(p.grad, torch.full_like(p, 5))


def test_without_a_loss_scale_only_one_parameter_has_hooks():
    pair = Pair()
    pair.feed(by_mean, batch(0), [3, 5])
    pair.opt.unscale()
    pair.opt.step()

    tensors = pair.model.parameters()
    assert sum(bool(p._backward_hooks or p._post_accumulate_grad_hooks) for p in tensors) == 1
