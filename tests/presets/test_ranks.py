"""The preset on a model that is replicated or sharded."""

import copy

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import gradweld as gw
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
