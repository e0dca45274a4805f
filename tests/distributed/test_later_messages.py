"""A step with further collectives does not wait for its first, and still leaves nobody waiting."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import gradweld as gw
from gradweld.runtime.execute.ranks import RanksExecutor
from tests import host_route
from tests.distributed.language import assert_same_change, whole
from tests.distributed.layouts import mesh
from tests.distributed.test_owners import PLACEMENTS, Matrices, picky
from tests.distributed.worlds import on_ranks
from tests.programs import executors

pytestmark = pytest.mark.waits

SHAPES = [(8, 4), (4, 6), (4, 6), (5, 3)]
# Each is a recipe, how the weights lie, and the optimizer's options.
WAYS = {
    "owners of replicas": (lambda: [gw.muon(normuon=0.9)], "replicas", {}),
    "owners of shards": (lambda: [gw.muon(normuon=0.9)], "rows", {}),
    "a reduction over shards": (lambda: [gw.lamb()], "rows", {}),
    "shard_state": (lambda: [gw.adamw()], "replicas", {"shard_state": True}),
    "shard_state and owners": (lambda: [gw.muon()], "replicas", {"shard_state": True}),
    "no norm": (lambda: [gw.muon()], "replicas", {"nonfinite": "ignore"}),
}


def started(way, recipe=None, steps=2):
    make, placement, options = WAYS[way]
    ours = Matrices(SHAPES, recipe or make(), PLACEMENTS[placement], **options)
    for _ in range(steps):
        ours.step()
    return ours


def assert_made(ours, recipe, steps):
    """The weights are those of one process that made the steps with these numbers."""
    alone = Matrices(SHAPES, recipe, "alone")
    start = whole(alone.weights)
    for number in steps:
        alone.steps = number - 1
        alone.step()
    assert_same_change(whole(ours.weights), whole(alone.weights), start)
    assert ours.opt.report.updates == len(steps)


@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_only_the_first_step_waits(way):
    with host_route.enabled():
        ours = started(way, steps=1)
        with mock.patch.object(RanksExecutor, "_hear_at_once", side_effect=AssertionError):
            for _ in range(3):
                ours.step()

        assert executors(ours.opt)[0].asynchronous
        assert_made(ours, WAYS[way][0](), [1, 2, 3, 4])


def in_a_hook(ours):
    handle = ours.opt.register_step_pre_hook(lambda *_: [][0])
    with pytest.raises(IndexError), handle:
        ours.step()


def without_a_gradient(ours):
    with pytest.raises(gw.RecipeError, match="out of step"):
        ours.step(absent=[1])


@pytest.mark.parametrize("mishap", [in_a_hook, without_a_gradient])
@pytest.mark.parametrize("way", ["owners of shards", "shard_state and owners"])
@pytest.mark.parametrize("routed", ["both", "the other"])
@on_ranks(2)
def test_a_rank_that_drops_out_sends_zeros_and_all_can_go_on(routed, way, mishap):
    is_on_host = routed == "the other" and not dist.get_rank()
    with nullcontext() if is_on_host else host_route.enabled():
        ours = started(way)
        if dist.get_rank():
            ours.step()
            with pytest.raises(gw.RecipeError, match=r"another rank|out of step"):
                _ = ours.opt.report
        else:
            mishap(ours)
        assert_made(ours, WAYS[way][0](), [1, 2])
        ours.step()

        assert_made(ours, WAYS[way][0](), [1, 2, 4])


@pytest.mark.parametrize("feature", ["teacher", "histograms"])
@pytest.mark.parametrize("shard_state", [True, False])
@on_ranks(2)
def test_a_rank_that_drops_out_leaves_nobody_gathering_for_another_feature(shard_state, feature):
    def step():
        opt.backward(model(torch.ones(1, 4)).sum())
        opt.step()
        opt.zero_grad()
        return opt.report

    torch.manual_seed(0)
    teacher = copy.deepcopy(model := torch.nn.Linear(4, 6)).requires_grad_(False)
    if not shard_state:
        fully_shard(model, mesh=mesh())
    last = gw.ema(0.9, into=teacher) if feature == "teacher" else gw.monitor(histograms=1)
    with host_route.enabled():
        opt = gw.Optimizer(model, [gw.adamw(), last], group=mesh(), shard_state=shard_state)
        for _ in range(4):
            step()
        if dist.get_rank():
            with pytest.raises(gw.RecipeError, match="another rank"):
                step()
        else:
            with pytest.raises(IndexError), opt.register_step_pre_hook(lambda *_: [][0]):
                step()
        opt.zero_grad()

        assert step().updates == 5


@on_ranks(2)
def test_shard_state_goes_on_after_a_first_step_in_inference_mode():
    ours = started("shard_state", steps=0)
    with torch.inference_mode():
        ours.step()
    ours.step()

    assert_made(ours, [gw.adamw()], [1, 2])


@on_ranks(2)
def test_a_rank_that_alone_has_loaded_other_counts_does_not_go_on():
    recipe = [gw.accumulate(2), gw.muon()]
    with host_route.enabled():
        ours = started("owners of replicas", recipe, steps=2)
        between_updates = torch.utils._pytree.tree_map_only(
            torch.Tensor, torch.clone, ours.opt.state_dict()
        )
        for _ in range(3):
            ours.step()
        if not dist.get_rank():
            # Its next call only holds the gradient, where the other's sends its results.
            ours.opt.load_state_dict(between_updates)

        with pytest.raises(gw.RecipeError, match="out of step"):
            ours.step(), ours.opt.report

        dist.all_reduce(total := torch.ones(1))
        assert total == 2


@pytest.mark.parametrize("way", ["owners of shards", "shard_state and owners"])
@on_ranks(2)
def test_an_error_in_a_call_closes_all_gates_and_the_others_hear_of_it_late(way):
    with host_route.enabled():
        ours = started(way, [picky(0.1)])
        ours.weights["m0"].grad *= 1000

        if dist.get_rank():
            ours.opt.step()
        with pytest.raises(Exception, match="failed on rank 0" if dist.get_rank() else "too large"):
            _ = ours.opt.report if dist.get_rank() else ours.opt.step()
        ours.step()

        assert_made(ours, [picky(0.1)], [1, 2, 3])


@on_ranks(2)
def test_gradients_that_differ_are_refused_under_shard_state():
    with host_route.enabled():
        ours = started("shard_state")
        ours.weights["m0"].grad *= 1 + dist.get_rank()
        ours.opt.step()

        with pytest.raises(gw.RecipeError, match="not synchronised"):
            _ = ours.opt.report
        assert_made(ours, [gw.adamw()], [1, 2])
