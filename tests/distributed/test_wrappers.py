"""Wrappers that come late, stand side by side, or let a rank leave early."""

import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import replicate
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import gradweld as gw
from tests.distributed.language import (
    assert_same_change,
    batch,
    make_model,
    mean_loss,
    recipe,
    summed_loss,
    tokens,
    train_with_torch,
    weights,
    whole,
)
from tests.distributed.layouts import Layout, ddp, mesh, shard, split_tensors
from tests.distributed.test_refusals import unchanged
from tests.distributed.worlds import join_world, on_ranks

BATCHES = [batch(step) for step in range(2)]
# The usual clip would hide a wrong factor.
SGD = recipe("sgd", clip=False)


def assert_trained(found, batches=BATCHES, summed=False):
    train_with_torch(reference := make_model(), batches, "sgd", clip=False, summed=summed)
    found = {name.replace("module.", ""): value for name, value in found.items()}
    assert_same_change(found, reference.state_dict(), make_model().state_dict())


def leave_world():
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    mesh.cache_clear()
    return rank


@on_ranks(2, spoils=True)
def test_optimizers_that_are_older_than_the_process_group(tmp_path):
    rank = leave_world()
    models = [make_model() for _ in range(6)]
    weighted, pickled, warmed, plain = (gw.Optimizer(model, SGD) for model in models[:4])
    summing = gw.Optimizer(models[4].parameters(), SGD, average=False)
    eager = gw.Optimizer(models[5], SGD, update_in_backward=True)
    saved = pickle.dumps((models[1], pickled))
    join_world(rank, 2, tmp_path)
    models[1], pickled = pickle.loads(saved)

    for model, opt in (models[0], weighted), (models[1], pickled):
        split = ddp(model)
        split.micro_batches = (1, 4)[rank]
        split.train(opt, BATCHES)
        assert_trained(weights(model))

    # Other code might be averaging the gradients.
    with pytest.raises(gw.RecipeError, match="they are unknown"):
        Layout(models[2]).train(warmed, BATCHES[:1])
    ddp(models[2]).train(warmed, BATCHES)
    assert_trained(weights(models[2]))

    for model, opt in (models[3], plain), (models[4], summing):
        split = ddp(model)
        for data in BATCHES:
            inputs, targets = split.share(data)
            factor = 2 / tokens(data) if opt is plain else 1
            (summed_loss(split.model(inputs), targets) * factor).backward()
            opt.step()
            opt.zero_grad()
        assert_trained(weights(model), summed=opt is summing)
    assert "a group of 2" not in plain.explain()

    wrapped = DistributedDataParallel(models[5])
    with unchanged(wrapped), pytest.raises(gw.RecipeError, match="DDP has wrapped the model"):
        eager.backward(mean_loss(wrapped, batch(0)))
    with unchanged(wrapped), pytest.raises(gw.RecipeError, match="DDP has wrapped the model"):
        mean_loss(wrapped, batch(0)).backward()


@on_ranks(2, spoils=True)
def test_a_process_group_that_is_made_anew(tmp_path):
    model = make_model()
    split = ddp(model)
    opt = split.optimizer(SGD)
    split.train(opt, BATCHES[:1])
    join_world(leave_world(), 2, tmp_path)

    split = ddp(model)
    split.micro_batches = (1, 4)[dist.get_rank()]
    split.train(opt, BATCHES[1:])

    assert_trained(weights(model))


@pytest.mark.parametrize("given", ["model", "parameters", "replicate"])
@on_ranks(2)
def test_ddp_is_found_around_the_parameters(given):
    model = make_model()
    opt = gw.Optimizer(model.parameters() if given == "parameters" else model, SGD)
    split = Layout(replicate(model), mesh()) if given == "replicate" else ddp(model)

    split.train(opt, BATCHES)

    assert_trained(weights(model))


@pytest.mark.parametrize("average", [True, False])
@pytest.mark.parametrize("backbone", ["fsdp", "tensor_parallel", "both"])
@on_ranks(lambda backbone, **_: 4 if backbone == "both" else 2)
def test_a_ddp_head_beside_a_sharded_backbone(backbone, average):
    model, data = make_model(), None
    if backbone != "fsdp":
        split_tensors(model, mesh(2, 2)["inner"] if backbone == "both" else mesh())
    if backbone != "tensor_parallel":
        data = mesh(2, 2)["outer"] if backbone == "both" else mesh()
        for part in model.embed, model.first, model.second:
            shard(part, data)
    model.head = DistributedDataParallel(model.head)
    split = Layout(model, data)

    split.train(split.optimizer(SGD, average=average), BATCHES)

    assert_trained(weights(model), summed=not average)


@pytest.mark.parametrize("given", ["wrapper", "group"])
@on_ranks(2)
def test_join_with_equally_many_steps(given):
    model = make_model()
    split = ddp(model)
    opt = split.optimizer(SGD) if given == "wrapper" else gw.Optimizer(model, SGD, group=mesh())

    with Join([split.model]):
        split.train(opt, BATCHES[:1])
        # Passes without a step may be uneven.
        with split.model.no_sync():
            for _ in range(dist.get_rank()):
                split.model(batch(0)[0])
    split.train(opt, BATCHES[1:])

    assert_trained(weights(split.model))


@pytest.mark.parametrize("given", ["wrapper", "group"])
@on_ranks(2)
def test_join_with_more_steps_on_one_rank_is_refused_on_all(given):
    model = make_model()
    split = ddp(model)
    opt = split.optimizer(SGD) if given == "wrapper" else gw.Optimizer(model, SGD, group=mesh())

    with pytest.raises(gw.RecipeError, match="filler"), split.model.join():
        split.train(opt, [*BATCHES, batch(2)][: 2 + dist.get_rank()])

    assert_trained(weights(model))


@on_ranks(2)
def test_join_that_throws_and_join_around_a_drop_in_work_as_with_torch():
    found = []
    for throw, kind in (True, gw.optim.SGD), (False, gw.optim.SGD), (False, torch.optim.SGD):
        wrapped = DistributedDataParallel(model := make_model())
        opt = kind(wrapped if throw else model.parameters(), lr=0.1)
        ending = pytest.raises(RuntimeError, match="exhausted") if throw else nullcontext()
        with ending, wrapped.join(throw_on_early_termination=throw):
            for step in range(2 + dist.get_rank()):
                mean_loss(wrapped, batch(step)).backward()
                opt.step()
                opt.zero_grad()
        found.append(whole(model.state_dict()))

    assert_same_change(found[1], found[2], make_model().state_dict())
