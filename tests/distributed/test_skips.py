"""What all ranks must share: the skip, the loss scale, the culprit, and every bit of a replica."""

import math

import pytest
import torch
import torch.distributed as dist

import gradweld as gw
from tests.distributed.language import (
    assert_same_change,
    batch,
    gathered,
    make_model,
    recipe,
    train_with_torch,
    weights,
)
from tests.distributed.layouts import in_layouts, spread

EVERY_KIND = (
    "ddp",
    "fsdp",
    "hsdp",
    "fsdp_tensor_parallel",
    "1f1b",
    "pipeline_ddp",
    "pipeline_fsdp",
)


def spoil(model, name, value):
    """One element, on the last rank that holds the parameter, in a way that no version shows."""
    named = {key.removeprefix("module."): p for key, p in model.named_parameters()}
    holders = [rank for rank, holds in enumerate(gathered(name in named)) if holds]
    if dist.get_rank() == holders[-1]:
        gradient = named[name].grad
        gradient = gradient.to_local() if hasattr(gradient, "to_local") else gradient
        gradient.detach().numpy().flat[-1] = value


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "value"), [("first.up.weight", math.inf), ("second.down.weight", math.nan)]
)
@in_layouts(*EVERY_KIND)
def test_all_skip_together(layout, name, value):
    split, reference = spread(layout), make_model()
    scale = gw.DynamicScale(1024.0, growth_interval=2)
    opt = split.optimizer(recipe("sgd"), loss_scale=scale)

    split.train(opt, [batch(0)])
    split.backward(opt, batch(9))
    spoil(split.model, name, value)
    opt.step()
    opt.zero_grad()
    skip = opt.report
    later = split.train(opt, map(batch, (1, 2, 3)))

    assert (skip.skipped, skip.updated, skip.culprit, skip.skips) == (True, False, name, 1)
    assert [report.loss_scale for report in later] == [512, 512, 1024]
    assert all(theirs == later for theirs in gathered(later))
    train_with_torch(reference, map(batch, range(4)), "sgd")
    assert_same_change(weights(split.model), reference.state_dict(), make_model().state_dict())


@in_layouts("ddp", "fsdp", "pipeline_fsdp")
def test_all_raise_together(layout):
    split = spread(layout)
    opt = split.optimizer(recipe(clip=False), nonfinite="raise")
    split.backward(opt, batch(0))
    spoil(split.model, "first.up.weight", math.nan)

    with pytest.raises(gw.NonFiniteError, match=r"first\.up\.weight"):
        opt.step()


@in_layouts("fsdp", "1f1b")
def test_a_dropped_call_of_accumulate_is_dropped_everywhere(layout):
    split = spread(layout)
    opt = split.optimizer([gw.accumulate(2), recipe()], loss_scale="dynamic")

    split.train(opt, [batch(0)])
    split.backward(opt, batch(1))
    spoil(split.model, "first.up.weight", math.nan)
    opt.step()
    opt.zero_grad()
    reports = split.train(opt, map(batch, (2, 3, 4)))

    assert [report.updated for report in reports] == [True, False, True]


@in_layouts("ddp", "hsdp", "tensor_parallel", "pipeline_ddp")
def test_replicas_stay_bitwise_equal_whatever_their_global_seeds(layout):
    split = spread(layout, torch.float32)
    torch.manual_seed(dist.get_rank())
    noisy = [gw.clip_norm(0.1), gw.lamb(lr=0.01), gw.sparse(0.5, "set", every=2), gw.ema(0.9)]
    opt = split.optimizer(noisy)

    split.train(opt, map(batch, range(5)))

    # `weights` compares the ranks.
    weights(split.model)
    with opt.averaged():
        weights(split.model)


@in_layouts("ddp", "fsdp", "hsdp")
def test_stochastic_rounding_is_the_same_on_every_rank_and_for_any_sharding(layout):
    split, reference = spread(layout, torch.bfloat16), make_model(torch.bfloat16)
    torch.manual_seed(dist.get_rank())
    opts = split.optimizer([gw.sgd(1e-3)]), gw.Optimizer(reference, [gw.sgd(1e-3)], group="local")

    for model, opt in zip((split.model, reference), opts, strict=True):
        for p in model.parameters():
            p.grad = torch.ones_like(p)
        for _ in range(3):
            opt.step()

    torch.testing.assert_close(weights(split.model), reference.state_dict(), rtol=0, atol=0)
    assert not torch.equal(reference.embed.weight, make_model(torch.bfloat16).embed.weight)
