"""Passes inside passes, windows beside windows, and leaves that change under a window."""

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.gradients.parts import Dies, Parts, error, layers, rows, sgd
from tests.models import flat_gradient


def assert_gradient_of(parts, loss, numbers=(0, 1)):
    loss.backward()
    for number in numbers:
        found, wanted = flat_gradient(parts.model[number]), flat_gradient(parts.twin[number])
        torch.testing.assert_close(found, wanted, rtol=1e-10, atol=0)


class ReturnsGradients(torch.autograd.Function):
    """A checkpoint as diffusion models write it: the parameters are inputs."""

    @staticmethod
    def forward(ctx, module, values, *parameters):
        ctx.module, ctx.values = module, values.detach().requires_grad_()
        return module(values)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            output = ctx.module(ctx.values)
        return None, *torch.autograd.grad(output, [ctx.values, *ctx.module.parameters()], gradient)


class RunsAPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, values):
        ctx.block, ctx.values = function, values.detach().requires_grad_()
        return function(values)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.block(ctx.values).backward(gradient)
        return None, ctx.values.grad


DECODINGS = {
    "autograd.grad": lambda m, x: ReturnsGradients.apply(m, x, *m.parameters()),
    "a method": lambda m, x: RunsAPass.apply(m.forward, x),
    "a closure": lambda m, x: RunsAPass.apply(lambda values: m(values), x),
}


@pytest.mark.parametrize("decode", DECODINGS)
def test_a_function_that_differentiates_another_owners_layers(decode):
    parts, data = Parts("torch", loss_scale=8), rows(0)

    for part in data.split([3, 5]):
        loss = error(lambda x: DECODINGS[decode](parts.decoder, parts.encoder(x)), part)
        parts.first.backward(loss, weight=len(part))
    parts.first.unscale()

    assert_gradient_of(parts, error(parts.twin, data))


def test_two_open_windows_on_one_trunk_are_refused():
    trunk, heads = layers(0), [layers(1), layers(2)]
    first, second = (sgd("gradweld", head) for head in heads)
    first.backward(error(nn.Sequential(trunk, heads[0]), rows(0)), weight=3)
    second.backward(error(nn.Sequential(trunk, heads[1]), rows(1)), weight=5)

    with pytest.raises(gw.RecipeError, match="changed inside a window"):
        first.backward(error(nn.Sequential(trunk, heads[0]), rows(2)), weight=3)


def test_another_leafs_gradient_may_not_be_replaced_between_passes():
    parts = Parts("torch")
    parts.backward(rows(0))
    bias = parts.decoder[0].bias
    bias.grad = bias.grad * 2

    parts.assert_refused(lambda: parts.backward(rows(1)), "changed inside a window")


def test_a_second_optimizer_keeps_the_weight_of_a_replaced_gradient():
    parts = Parts("gradweld")
    parts.backward(rows(0), [3, 5])
    for p in parts.decoder.parameters():
        p.grad = p.grad.clamp(-1, 1)

    parts.step()

    assert parts.second.report.weight == 8


def test_a_second_optimizer_counts_an_overflow_as_a_skip():
    parts = Parts("gradweld", loss_scale="dynamic")
    parts.first.backward(error(parts.model, rows(0)) * torch.inf, weight=8)

    with pytest.warns(RuntimeWarning, match="step skipped"):
        parts.step()

    assert (parts.second.report.updated, parts.second.report.skips) == (False, 1)


def test_a_term_beside_the_scaled_loss_is_weighed_with_it():
    parts, data = Parts("torch"), rows(0)

    for part in data.split([3, 5]):
        half = error(parts.model, part) * len(part) / 2
        (parts.first.scale(half) + half).backward()
        parts.first.add_weight(len(part))

    assert_gradient_of(parts, error(parts.twin, data))


def test_a_leaf_that_is_frozen_after_the_forward_pass():
    parts = Parts("torch", loss_scale=8)
    loss = error(parts.model, rows(0))
    parts.decoder.requires_grad_(False)

    parts.first.backward(loss, weight=8)
    parts.first.unscale()

    assert all(p.grad is None for p in parts.decoder.parameters())
    assert_gradient_of(parts, error(parts.twin, rows(0)), [0])


def test_a_pass_that_fails_before_any_gradient_leaves_the_window_as_it_was():
    parts, data = Parts("torch"), rows(0)
    parts.backward(data[:3])
    with pytest.raises(torch.OutOfMemoryError):
        parts.first.backward(Dies.apply(error(parts.model, rows(1))), weight=100)

    parts.backward(data[3:])

    assert_gradient_of(parts, error(parts.twin, data))


def test_small_passes_after_a_large_one_count_in_16_bits():
    model = nn.Linear(256, 1, bias=False).bfloat16()
    opt, data = sgd("gradweld", model), (1 + torch.rand(16, 256)).bfloat16()
    weights = torch.tensor([100.0] + [1.0] * 15)

    for row, weight in zip(data, weights, strict=True):
        opt.backward(model(row).float().sum(), weight=weight)

    wanted = weights @ data.float() / weights.sum()
    torch.testing.assert_close(model.weight.grad[0].float(), wanted, rtol=0.01, atol=0)


def test_an_update_in_backward_refuses_a_total_beyond_its_pass():
    parts = Parts(None, update_in_backward=True)
    loss = error(parts.model, rows(0))

    parts.assert_refused(lambda: parts.first.backward(loss, 8, total=16), "must be its weight")
