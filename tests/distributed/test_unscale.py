"""`opt.unscale()`, and other optimizers, on ranks whose weights differ."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradweld as gw
from tests.distributed.language import (
    LIMIT,
    RULES,
    assert_same_change,
    batch,
    gathered,
    make_model,
    mean_loss,
    parts,
    recipe,
    summed_loss,
    tokens,
    train_with_torch,
    weights,
    whole,
)
from tests.distributed.layouts import Layout, in_layouts, mesh, spread
from tests.distributed.test_refusals import unchanged
from tests.distributed.worlds import on_ranks, slow

# In the second, the first half of the ranks have nothing to count.
BATCHES = [batch(0), batch(1, blank=slice(8))]
SGD, VALUES = recipe("sgd", clip=False), RULES["sgd"][2]


def gradients(model):
    """Those of all stages, each in full."""
    own = whole({name: p.grad for name, p in model.named_parameters(remove_duplicate=False)})
    return {name: gradient for theirs in gathered(own) for name, gradient in theirs.items()}


def clip(layout, model, tied):
    if layout.startswith(("ddp", "fsdp_4", "hsdp")) or layout == "fsdp":
        nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        return
    # torch's own knows no other stages, and fails on plain tensors beside DTensors.
    everything = [g for name, g in gradients(model).items() if not (tied and name == "head.weight")]
    factor = float(LIMIT / (nn.utils.get_total_norm(everything) + 1e-6))
    for p in model.parameters():
        p.grad.mul_(factor)


def assert_trained(model, tied=False, clip=False):
    train_with_torch(reference := make_model(tied=tied), BATCHES, "sgd", clip)
    assert_same_change(weights(model), reference.state_dict(), make_model(tied=tied).state_dict())


@pytest.mark.sampled
@pytest.mark.parametrize("tied", [False, True])
@in_layouts(
    *("ddp", "ddp_bucket_view", "fsdp", "tensor_parallel", "1f1b", "pipeline_fsdp"),
    *map(slow, ("hsdp", "fsdp_tensor_parallel", "1f1b_4", "pipeline_ddp")),
)
def test_unscale_and_then_a_clip(layout, tied):
    split = spread(layout, tied=tied)
    opt = split.optimizer(SGD, loss_scale="dynamic")

    for data in BATCHES:
        (reference := make_model(tied=tied)).load_state_dict(weights(split.model))
        mean_loss(reference, data).backward()
        split.backward(opt, data)
        opt.unscale()
        opt.unscale()
        wanted = {n: p.grad for n, p in reference.named_parameters(remove_duplicate=False)}
        torch.testing.assert_close(gradients(split.model), wanted, rtol=1e-10, atol=1e-14)
        clip(layout, split.model, tied)
        opt.step()
        assert opt.report.weight == tokens(data)
        opt.zero_grad()

    assert_trained(split.model, tied, clip=True)


@in_layouts("ddp", "fsdp", "tensor_parallel", "1f1b")
def test_unscale_gives_the_sum_without_average(layout):
    split, reference = spread(layout), make_model()
    opt = split.optimizer(SGD, average=False, loss_scale=8.0)

    split.backward(opt, data := batch(0))
    opt.unscale()

    summed_loss(reference(data[0]), data[1]).backward()
    wanted = {name: p.grad for name, p in reference.named_parameters()}
    torch.testing.assert_close(gradients(split.model), wanted, rtol=1e-10, atol=1e-14)


@on_ranks(2)
def test_a_tie_whose_names_share_one_tensor_on_a_stage():
    split, reference = spread("1f1b", tied=True), make_model(tied=True)
    if split.first:
        split.model.embed.again = split.model.embed.weight
    opt = split.optimizer(SGD, tied=[["embed.weight", "embed.again", "head.weight"]])

    for data in BATCHES:
        split.backward(opt, data)
        opt.unscale()
        opt.step()
        opt.zero_grad()

    if split.first:
        del split.model.embed.again
    train_with_torch(reference, BATCHES, "sgd", clip=False)
    assert_trained(split.model, tied=True)


@in_layouts("ddp", "fsdp", "1f1b")
def test_an_overflow_on_one_rank_survives_unscale_and_all_skip(layout):
    split = spread(layout)
    opt = split.optimizer(SGD, loss_scale="dynamic")
    split.backward(opt, batch(0))
    opt.unscale()
    if dist.get_rank() == 1:
        gradient = list(split.model.parameters())[-1].grad
        getattr(gradient, "_local_tensor", gradient).fill_(torch.inf)

    with unchanged(split.model):
        opt.step()

    assert opt.report.skipped
    opt.zero_grad()
    assert opt.scale(torch.ones(())) == 2**15


@in_layouts("ddp", "fsdp")
def test_a_clip_does_not_hide_that_the_last_pass_was_local(layout):
    split = spread(layout)
    opt = split.optimizer(SGD, **{} if layout == "fsdp" else {"group": mesh()})
    with opt.no_sync():
        opt.backward(mean_loss(split.model, split.share(batch(0))), weight=3)

    def finish():
        opt.unscale()
        nn.utils.clip_grad_norm_(split.model.parameters(), LIMIT)
        opt.step()

    with unchanged(split.model), pytest.raises(gw.RecipeError, match=r"outside no_sync"):
        finish()


def average_by_hand(model):
    for p in model.parameters():
        dist.all_reduce(p.grad)
        p.grad /= dist.get_world_size()


@on_ranks(2)
def test_an_all_reduce_by_hand():
    split = Layout(make_model(), mesh())
    opt = split.optimizer(SGD, group=dist.group.WORLD, loss_scale=8.0)

    split.backward(opt, batch(0))
    average_by_hand(split.model)
    with pytest.raises(gw.RecipeError, match=r"opt\.unscale\(\) before .* all-reduces"):
        opt.step()
    opt.zero_grad()
    # The clip gives all ranks the same norm, and still they have other gradients.
    split.backward(opt, batch(0))
    opt.unscale()
    nn.utils.clip_grad_norm_(split.model.parameters(), LIMIT)
    with pytest.raises(gw.RecipeError, match=r"not synchronised.*after opt\.unscale"):
        opt.step()
    opt.zero_grad()

    for data in BATCHES:
        split.backward(opt, data)
        opt.unscale()
        average_by_hand(split.model)
        opt.step()
        opt.zero_grad()

    assert_trained(split.model)


def two_optimizers(split, second, block="second.", average=True, **keywords):
    """The second has one block, and the first all the rest."""
    named = dict(split.model.named_parameters())
    theirs = {name: p for name, p in named.items() if block in name}
    first = split.optimizer([gw.freeze(f"{block}*"), SGD], average=average, **keywords)
    if second == "gradweld":
        return first, gw.Optimizer(theirs, SGD, average=average, **split.keywords)
    return first, torch.optim.SGD([{"params": list(theirs.values())}], **VALUES)


@pytest.mark.sampled
@pytest.mark.parametrize("order", ["first, second", "second, first", "unscale, second, first"])
@pytest.mark.parametrize("second", ["gradweld", "torch"])
@in_layouts("ddp", "fsdp", "tensor_parallel", "1f1b", slow("ddp_bucket_view"))
def test_a_second_optimizer(layout, second, order):
    split = spread(layout)
    first, other = two_optimizers(split, second, loss_scale=8.0)
    calls = {"first": first.step, "second": other.step, "unscale": first.unscale}

    for data in BATCHES:
        split.backward(first, data)
        for name in order.split(", "):
            calls[name]()
        first.zero_grad()
        other.zero_grad()

    assert_trained(split.model)


@pytest.mark.parametrize("average", [True, False])
@pytest.mark.parametrize("second", ["gradweld", "torch"])
@on_ranks(2)
def test_a_second_optimizer_on_a_stage_that_never_sees_the_weight(second, average):
    split, reference = spread("1f1b"), make_model()
    first, other = two_optimizers(split, second, block="first.", average=average)

    for data in BATCHES:
        split.backward(first, data)
        for opt in other, first:
            opt.step()
        first.zero_grad()
        other.zero_grad()

    train_with_torch(reference, BATCHES, "sgd", clip=False, summed=not average)
    assert_same_change(weights(split.model), reference.state_dict(), make_model().state_dict())


@pytest.mark.parametrize("sizes", [(1, 3), (0, 4)])
@on_ranks(2)
def test_a_second_optimizer_where_one_ranks_weight_is_0_or_1(sizes):
    split, reference = spread("ddp"), make_model()
    first, other = two_optimizers(split, "gradweld")
    losses = [mean_loss(reference, batch(rank)) * size / 4 for rank, size in enumerate(sizes)]

    first.backward(mean_loss(split.model, batch(dist.get_rank())), sizes[dist.get_rank()])
    other.step()
    first.step()

    sum(losses).backward()
    torch.optim.SGD(reference.parameters(), **VALUES).step()
    assert_same_change(weights(split.model), reference.state_dict(), make_model().state_dict())


@in_layouts("ddp", "fsdp")
def test_verify_sees_through_unscale(layout):
    split = spread(layout)
    opt = split.optimizer(SGD, loss_scale=8.0)

    def update(micro_batches, weighted=True):
        for part in micro_batches:
            opt.backward(mean_loss(split.model, part), weight=tokens(part) if weighted else 1)
        opt.unscale()
        opt.step()
        opt.zero_grad()

    window = parts(split.share(batch(0)), 2)
    assert gw.verify(opt, update, window)
    assert not gw.verify(opt, lambda each: update(each, weighted=False), window)
