"""The preset on a model that is replicated or sharded."""

import copy
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import gradweld as gw
from gradweld.interop.tensors import dtensor
from tests.distributed.worlds import on_ranks
from tests.presets import handmade


def sharded(model):
    for block in model.y.w:
        fully_shard(block)
    return fully_shard(model)


@pytest.mark.parametrize("block", [handmade.Grouped, handmade.Stacked])
@pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded])
@on_ranks(2)
def test_a_wrapped_model_has_the_same_recipe_and_result(wrap, block):
    torch.manual_seed(0)
    alone = handmade.Language(block).double()
    wrapped = wrap(copy.deepcopy(alone))
    tokens = torch.randint(handmade.WIDTH, (4, 8))
    recipes = [gw.presets.transformer(model, steps=3) for model in (alone, wrapped)]
    assert repr(recipes[0]) == repr(recipes[1])

    losses = []
    for model, recipe in zip((alone, wrapped), recipes, strict=True):
        opt = gw.Optimizer(model, recipe, backend="torch")
        for _ in range(3):
            loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            loss.backward()
            opt.step()
            opt.zero_grad()
            losses.append(loss.item())
    assert losses[2] < losses[0]
    assert losses[3:] == pytest.approx(losses[:3], rel=1e-6)


def refuses(opt, loss):
    tensors = [tensor for group in opt.param_groups for tensor in group["params"]]
    before = [dtensor.local(tensor).clone() for tensor in tensors]
    loss.backward()
    with pytest.raises(gw.RecipeError) as caught:
        opt.step()
    assert all(map(torch.equal, map(dtensor.local, tensors), before))
    opt.zero_grad()
    return str(caught.value)


def regression(is_trained):
    torch.manual_seed(0)
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(64, 64), nn.Tanh())))
    adam, inputs = torch.optim.AdamW(model.parameters(), 1e-2), torch.randn(4, 64)
    for _ in range(20 * is_trained):
        (model(inputs) - 1).square().mean().backward()
        adam.step()
        adam.zero_grad()
    return model, inputs


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard])
@on_ranks(2)
def test_all_ranks_refuse_trained_weights(wrap):
    model, inputs = regression(is_trained=True)
    model = wrap(model)
    opt = gw.Optimizer(model, gw.presets.pretrain(model, steps=3), backend="torch")
    for _ in range(2):
        assert "finetune" in refuses(opt, model(inputs).sum())


@pytest.mark.parametrize("layout", ["shards", "stages"])
@on_ranks(2)
def test_one_ranks_trained_part_stops_all(layout):
    rank = dist.get_rank()
    model, inputs = regression(is_trained=rank == 1)
    if layout == "shards":
        model = whole = fully_shard(model)
        keywords = {}
    else:
        model = nn.Sequential(OrderedDict({f"stage{rank}": model}))
        keywords = {"stages": dist.group.WORLD}
        whole = nn.ModuleDict({f"stage{i}": regression(False)[0] for i in range(2)})
    recipe = gw.presets.pretrain(whole, steps=3)
    opt = gw.Optimizer(model, recipe, backend="torch", **keywords)
    for _ in range(2):
        message = refuses(opt, model(inputs).sum())
        assert ("finetune" if rank == 1 else "another rank refused") in message
