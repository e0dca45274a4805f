"""`gw.verify` passes right loops, catches wrong ones, names the cause, and leaves no trace."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import gradweld as gw
from tests.distributed.language import (
    batch,
    make_model,
    mean_loss,
    parts,
    recipe,
    summed_loss,
    tokens,
    weights,
)
from tests.distributed.layouts import in_layouts, spread
from tests.models import assert_identical, snapshot

MICRO_BATCHES = parts(batch(0), 4)


def weighted(model, opt, batches):
    for i, part in enumerate(batches, 1):
        with opt.no_sync(i < len(batches)):
            opt.backward(mean_loss(model, part), weight=tokens(part))


def weighted_with_step(model, opt, batches):
    weighted(model, opt, batches)
    opt.step()
    opt.zero_grad()


def counted_in_advance(model, opt, batches):
    for inputs, targets in batches:
        (summed_loss(model(inputs), targets) / sum(map(tokens, batches))).backward()


def mean_of_means(model, opt, batches):
    for part in batches:
        (mean_loss(model, part) / len(batches)).backward()


def default_weights(model, opt, batches):
    for part in batches:
        opt.backward(mean_loss(model, part))


def weighted_by_rows(model, opt, batches):
    for part in batches:
        opt.backward(mean_loss(model, part), weight=len(part[0]))


def divided_twice(model, opt, batches):
    for part in batches:
        opt.backward(mean_loss(model, part) / len(batches), weight=tokens(part))


def cleared_too_often(model, opt, batches):
    for part in batches:
        opt.zero_grad()
        opt.backward(mean_loss(model, part), weight=tokens(part))


def stepped_too_often(model, opt, batches):
    for part in batches:
        weighted_with_step(model, opt, [part])


def verify(loop, model, opt, batches=MICRO_BATCHES, **options):
    return gw.verify(opt, lambda given: loop(model, opt, given), batches, **options)


@pytest.mark.parametrize("loop", [weighted, weighted_with_step, counted_in_advance])
def test_a_right_loop_passes(loop, dtype):
    model = make_model(dtype)

    result = verify(loop, model, gw.Optimizer(model, recipe()))

    assert result
    assert result.causes == ()
    assert str(result).startswith("ok")
    assert result.gradient_error < {torch.float32: 2e-6, torch.float64: 1e-10}[dtype]


def test_a_step_for_each_micro_batch_is_right_with_accumulate():
    model = make_model()
    opt = gw.Optimizer(model, [gw.accumulate(4), recipe()], loss_scale="dynamic")

    assert verify(stepped_too_often, model, opt)


def test_autocast_widens_the_tolerance():
    def loop(model, opt, batches):
        with torch.autocast("cpu", torch.bfloat16):
            weighted(model, opt, batches)

    model = make_model(torch.float32)
    opt = gw.Optimizer(model, recipe("sgd"))

    assert verify(loop, model, opt)
    assert not verify(loop, model, opt, tolerance=1e-5)


@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        (mean_of_means, "unweighted means"),
        (default_weights, "unweighted means"),
        (weighted_by_rows, "not the counts"),
        (divided_twice, "0.25 times"),
        (cleared_too_often, "zero_grad"),
        (stepped_too_often, "4 updates"),
    ],
)
def test_a_wrong_loop_is_caught(loop, cause):
    model = make_model()

    result = verify(loop, model, gw.Optimizer(model, recipe()))

    assert not result
    assert result.gradient_error > 0.01
    assert cause in result.causes[0]
    assert str(result).startswith("WRONG")
    assert cause in str(result)


def test_a_clip_of_each_micro_batch_shows_in_the_update_alone():
    model = make_model()
    opt = gw.Optimizer(model, [gw.clip_norm(0.05), gw.accumulate(4), gw.sgd(0.1)])

    result = verify(stepped_too_often, model, opt)

    assert result.gradient_error < 1e-10 < 0.01 < result.update_error
    assert "before gw.accumulate" in result.causes[0]


def with_layer(layer):
    model = make_model()
    model.first.norm, model.second.norm = layer().double(), layer().double()
    return model


@pytest.mark.parametrize(
    ("layer", "cause"),
    [(lambda: nn.Dropout(0.3), "dropout"), (lambda: nn.BatchNorm1d(8), "batch norm")],
)
def test_a_layer_that_depends_on_the_split_is_named(layer, cause):
    model = with_layer(layer)
    opt = gw.Optimizer(model, recipe())

    (found,) = verify(weighted, model, opt).causes

    assert cause in found
    assert verify(weighted, model.eval(), opt)


@pytest.mark.parametrize("fails", [False, True])
def test_everything_is_left_as_it_was(fails):
    def build():
        model = with_layer(lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.1)))
        chosen = [gw.clip_norm(0.1), gw.adamw(lr=lambda n: 0.01 / (n + 1)), gw.ema(0.9)]
        opt = gw.Optimizer(model, chosen, loss_scale=gw.DynamicScale(growth_interval=2))
        torch.manual_seed(0)
        weighted_with_step(model, opt, MICRO_BATCHES)
        return model, opt

    def loop(model, opt, batches):
        random.random(), np.random.rand()
        weighted_with_step(model, opt, batches)
        if fails:
            raise KeyError

    def everything(model, opt):
        # Most draws move only numpy's position, and leave its keys as they are.
        _, keys, position, *_ = np.random.get_state()
        generators = torch.get_rng_state(), random.getstate(), keys.tolist(), position
        return snapshot(model, opt), opt.state_dict(), opt.report, model.state_dict(), generators

    untouched = build()
    weighted_with_step(*untouched, MICRO_BATCHES)
    wanted = everything(*untouched)
    model, opt = build()

    if fails:
        with pytest.raises(KeyError):
            verify(loop, model, opt)
    else:
        verify(loop, model, opt)

    assert all(p.grad is None for p in model.parameters())
    weighted_with_step(model, opt, MICRO_BATCHES)
    assert_identical(everything(model, opt), wanted)


def test_the_monitor_hears_nothing():
    model, heard = make_model(), []
    opt = gw.Optimizer(model, [gw.monitor(to=heard.append), recipe()])

    assert verify(weighted, model, opt)
    assert heard == []
    weighted_with_step(model, opt, MICRO_BATCHES)
    assert len(heard) == 1


def test_micro_batches_of_different_lengths_need_the_whole():
    model = make_model()
    opt = gw.Optimizer(model, recipe())
    trimmed = [
        tuple(t[:, : int((part[1] >= 0).sum(1).max())] for t in part) for part in MICRO_BATCHES
    ]

    with pytest.raises(gw.RecipeError, match="whole="):
        verify(weighted, model, opt, trimmed)
    assert verify(weighted, model, opt, trimmed, whole=batch(0))


def test_what_cannot_be_judged_is_refused():
    model = make_model()
    opt = gw.Optimizer(model, recipe())

    with pytest.raises(gw.RecipeError, match="no gradient"):
        verify(lambda *_: None, model, opt)
    with pytest.raises(gw.RecipeError, match="nothing to compare"):
        verify(weighted, model, opt, [batch(0)])
    with pytest.raises(gw.RecipeError, match="not finite"):
        verify(lambda *_: (mean_loss(model, batch(0)) * torch.inf).backward(), model, opt)
    with pytest.raises(gw.RecipeError, match="update_in_backward"):
        verify(
            weighted, model, gw.Optimizer(make_model(), recipe(clip=False), update_in_backward=True)
        )
    weighted(model, opt, MICRO_BATCHES)
    with pytest.raises(gw.RecipeError, match="fresh window"):
        verify(weighted, model, opt)


@pytest.mark.parametrize("average", [True, False])
@in_layouts("ddp", "ddp_bucket_view", "fsdp", "tensor_parallel", "fsdp_tensor_parallel")
def test_on_several_ranks(layout, average):
    split = spread(layout)
    opt = split.optimizer([gw.sgd(0.1)], average=average)
    own, before = parts(split.share(batch(0)), 2), weights(split.model)

    right = verify(weighted, split.model, opt, own)
    wrong = verify(default_weights, split.model, opt, own)

    assert right, right
    assert 0 < right.update_error < 1e-10
    assert wrong.gradient_error > 0.01
    assert wrong.update_error > 0.01
    assert_identical(weights(split.model), before)
    assert split.train(opt, [batch(0)])[0].updates == 1


@in_layouts("ddp_bucket_view")
def test_zeroed_gradients_in_ddps_buckets_stay_zero(layout):
    split = spread(layout)
    opt = split.optimizer(recipe())
    for step in range(2):
        split.backward(opt, batch(step))
        opt.step()
        opt.zero_grad(set_to_none=False)

    assert verify(weighted, split.model, opt, parts(split.share(batch(0)), 2))

    assert not any(p.grad.any() for p in split.model.parameters())


@in_layouts("ddp", "fsdp")
def test_a_loop_that_is_wrong_only_across_ranks(layout):
    split = spread(layout)
    own = parts(split.share(batch(0)), 2)

    result = verify(counted_in_advance, split.model, split.optimizer(recipe()), own)

    assert not result
    assert "unweighted means" in result.causes[0]


@in_layouts("1f1b")
def test_a_pipeline_is_refused(layout):
    split = spread(layout)

    with pytest.raises(gw.RecipeError, match="pipeline"):
        verify(weighted, split.model, split.optimizer(recipe()))
