"""Loops other than the usual one, which must work all the same."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradweld as gw
from tests.distributed.language import (
    assert_same_change,
    batch,
    make_model,
    mean_loss,
    parts,
    recipe,
    summed_loss,
    tokens,
    train_alone,
    train_with_torch,
    weights,
)
from tests.distributed.layouts import Layout, ddp, in_layouts, mesh, pipeline, spread
from tests.distributed.worlds import on_ranks

BATCHES = [batch(step) for step in range(3)]


def assert_trained(model, reference=None):
    if reference is None:
        train_with_torch(reference := make_model(), BATCHES, "sgd")
    assert_same_change(weights(model), reference.state_dict(), make_model().state_dict())


@pytest.mark.parametrize("set_to_none", [True, False])
@in_layouts("ddp", "ddp_bucket_view", "ddp_both", "fsdp", "fsdp_always_sync")
def test_a_host_runs_the_backward_pass_and_clears_the_gradients(layout, set_to_none):
    split = spread(layout)
    opt = split.optimizer(recipe("sgd"), loss_scale=8.0)

    for data in BATCHES:
        for i, part in enumerate(parts(split.share(data), 2)):
            with opt.no_sync(i == 0 and not split.always_sync):
                opt.scale(summed_loss(split.model(part[0]), part[1])).backward()
            opt.add_weight(tokens(part))
        opt.step()
        split.model.zero_grad(set_to_none)

    assert_trained(split.model)


@in_layouts("ddp", "fsdp")
def test_without_weights_the_wrappers_gradient_is_final(layout):
    split = spread(layout)
    opt = split.optimizer(recipe("sgd"))

    for data in BATCHES:
        inputs, targets = split.share(data)
        (summed_loss(split.model(inputs), targets) * 2 / tokens(data)).backward()
        opt.step()
        opt.zero_grad()

    assert_trained(split.model)


@in_layouts("ddp", "ddp_bucket_view", "fsdp", "hsdp")
def test_zero_grad_discards_an_unsynchronised_window(layout):
    split = spread(layout)
    opt = split.optimizer(recipe("sgd"))

    for data in BATCHES:
        with opt.no_sync():
            opt.backward(mean_loss(split.model, batch(9)), weight=5)
        opt.zero_grad()
        split.train(opt, [data])

    assert_trained(split.model)


@on_ranks(2)
def test_ddp_ranks_may_run_different_numbers_of_micro_batches():
    split = spread("ddp")
    split.micro_batches = (1, 4)[dist.get_rank()]

    split.train(split.optimizer(recipe("sgd")), BATCHES)

    assert_trained(split.model)


@on_ranks(2)
def test_a_teachers_forward_pass_is_not_taken_for_no_sync():
    split = spread("ddp")
    opt = split.optimizer(recipe("sgd"))

    for share in map(split.share, BATCHES):
        loss = mean_loss(split.model, share)
        with torch.no_grad():
            split.model(share[0])
        opt.backward(loss, weight=tokens(share))
        opt.step()
        opt.zero_grad()

    assert_trained(split.model)


@on_ranks(2)
def test_a_parameter_that_no_rank_uses_is_left_out():
    model = make_model()
    model.first.spare = nn.Parameter(torch.ones(3, dtype=torch.float64))
    split = ddp(model, find_unused_parameters=True)

    # Without decay, a gradient of zero would leave it where it is too.
    decayed = [recipe("sgd"), gw.override(weight_decay=0.5, on="first.spare")]
    split.train(split.optimizer(decayed), BATCHES)

    assert model.first.spare.tolist() == [1, 1, 1]
    del model.first.spare
    assert_trained(model)


@on_ranks(2)
def test_a_given_group_stands_in_for_the_wrapper():
    model = make_model()
    wrapped = DistributedDataParallel(model)
    opt = gw.Optimizer(model.parameters(), recipe("sgd"), group=dist.group.WORLD)

    for share in map(Layout(model, mesh()).share, BATCHES):
        opt.backward(mean_loss(wrapped, share), weight=tokens(share))
        opt.step()
        opt.zero_grad()

    assert_trained(model)


@on_ranks(2)
def test_plain_tensors_beside_fsdp2_shards():
    model = make_model()
    model.head.bias.register_hook(average)
    split = Layout(fully_shard(model, mesh=mesh(), ignored_params={model.head.bias}), mesh())

    split.train(split.optimizer(recipe("sgd")), BATCHES)

    assert_trained(model)


def average(gradient):
    dist.all_reduce(gradient := gradient / dist.get_world_size())
    return gradient


@in_layouts("ddp", "1f1b", "pipeline_fsdp")
def test_selectors_are_judged_over_all_stages_and_without_wrappers(layout):
    def selective():
        return [
            gw.freeze("first.norm.*"),
            gw.clip_norm(0.01, on="head.*"),
            gw.sgd(lr=0.1, on=nn.Embedding),
            gw.adamw(lr=0.01),
            gw.override(lr_scale=0.5, on="second.*"),
        ]

    split, reference = spread(layout), make_model()

    split.train(split.optimizer(selective()), BATCHES)

    train_alone(reference, gw.Optimizer(reference, selective(), group="local"), BATCHES)
    assert_trained(split.model, reference)


@pytest.mark.parametrize("frozen", [("embed.*", "first.*"), ("second.*", "head.*")])
@on_ranks(2)
def test_a_stage_with_nothing_to_train_keeps_in_step(frozen):
    split, reference = spread("1f1b"), make_model()
    chosen = [gw.freeze(list(frozen)), recipe("sgd")]

    reports = split.train(split.optimizer(chosen, loss_scale="dynamic"), BATCHES)

    train_alone(reference, gw.Optimizer(reference, chosen, group="local"), BATCHES)
    assert_trained(split.model, reference)
    assert [report.updates for report in reports] == [1, 2, 3]


@on_ranks(2)
def test_run_schedule_gives_unscaled_losses_and_leaves_the_schedule_as_it_was():
    split, (inputs, targets), losses = pipeline(make_model()), batch(0), []
    opt = split.optimizer(recipe(), loss_scale=1024.0)

    given = [inputs] if split.first else []
    opt.run_schedule(split.schedule, *given, target=targets, losses=losses, weight=1)

    assert split.schedule.scale_grads
    if split.last:
        torch.testing.assert_close(sum(losses), summed_loss(make_model()(inputs), targets))


def test_no_sync_does_nothing_in_one_process():
    split, reference = Layout(make_model()), make_model()

    split.train(split.optimizer(recipe("sgd")), BATCHES)

    train_with_torch(reference, BATCHES, "sgd")
    assert_trained(split.model, reference)


@in_layouts("1f1b")
def test_more_global_sums_than_the_stages_first_message_holds(layout):
    split, reference = spread(layout), make_model()
    names = [name for name, _ in reference.named_parameters()]
    chosen = [*(gw.clip_norm(0.02, on=[name, "head.bias"]) for name in names[:10]), gw.sgd(0.1)]

    split.train(split.optimizer(chosen), BATCHES)

    train_alone(reference, gw.Optimizer(reference, chosen, group="local"), BATCHES)
    assert_trained(split.model, reference)
