"""Sparse gradients under DDP."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradweld as gw
from tests.distributed.worlds import on_ranks
from tests.models import assert_same_change, flat
from tests.transforms.test_sparse_rows import ROWS, WIDTH, Largest, Model, lookups


@pytest.mark.parametrize("nonfinite", ["skip", "ignore"])
@on_ranks(2)
def test_replicas_with_unequal_batches_give_torchs_whole_batch_on_the_rows_alone(nonfinite):
    ours, theirs = Model(), Model(sparse=False)
    start, wrapped = flat(ours), DistributedDataParallel(ours)
    recipe = [gw.clip_norm(0.1), gw.adagrad(lr=0.1, eps=0.01)]
    opt = gw.Optimizer(wrapped, recipe, nonfinite=nonfinite)
    adagrad = torch.optim.Adagrad(theirs.parameters(), lr=0.1, eps=0.01)

    for index in map(lookups, (0, 1, 4)):
        own = index.tensor_split([2])[dist.get_rank()]
        opt.backward(wrapped(own), len(own), summed=True)
        with Largest() as largest:
            opt.step()
        opt.zero_grad()
        (theirs(index) / len(index)).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        adagrad.step()
        adagrad.zero_grad()

    assert largest.elements < ROWS * WIDTH / 2
    assert_same_change(ours, theirs, start)
    replicas = [torch.empty_like(start) for _ in range(2)]
    dist.all_gather(replicas, flat(ours))
    assert torch.equal(*replicas)
