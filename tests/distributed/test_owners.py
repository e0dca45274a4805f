"""Each matrix is worked on by one rank, and the update is that of one process."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode

import gradweld as gw
from gradweld.engine.text import ranks
from gradweld.runtime.execute import messages
from gradweld.runtime.execute.weights import RowExchange
from gradweld.runtime.program import owners
from tests.distributed import language
from tests.distributed.language import assert_same_change, batch, gathered, weights, whole
from tests.distributed.layouts import in_layouts, mesh, spread
from tests.distributed.test_shard_state import held
from tests.distributed.test_traffic import Operations
from tests.distributed.worlds import on_ranks
from tests.models import randn

HIDDEN = ["*.up.weight", "*.down.weight"]
# Each with the limit of its error.
RULES = {
    "muon": (lambda **on: gw.muon(lr=0.02, **on), 1e-10),
    "normuon": (lambda **on: gw.muon(0.02, coefficients="polar_express", normuon=0.9, **on), 1e-10),
    "soap": (lambda **on: gw.soap(every=2, **on), 1e-6),
    "shampoo": (lambda **on: gw.shampoo(lr=0.01, start=2, every=2, **on), 1e-6),
}


@pytest.mark.sampled
@pytest.mark.parametrize("rule", RULES)
@in_layouts(
    "ddp",
    "fsdp",
    "fsdp_offload",
    "hsdp",
    "tensor_parallel",
    "fsdp_tensor_parallel",
    "pipeline_fsdp",
)
def test_every_layout_gives_the_update_of_one_process(layout, rule):
    make, limit = RULES[rule]
    alone, split, batches = language.make_model(), spread(layout), list(map(batch, range(5)))
    start, recipe = whole(alone.state_dict()), [make(on=HIDDEN), gw.adamw()]

    split.train(split.optimizer(recipe), batches)
    language.train_alone(alone, gw.Optimizer(alone, recipe, group="local"), batches)

    assert_same_change(weights(split.model), whole(alone.state_dict()), start, limit)


class Matrices:
    """Weights with given gradients. `placement` is None for replicas, or "alone"."""

    def __init__(self, shapes, recipe, placement, **options):
        self._placement = placement
        self.weights = {
            f"m{i}": nn.Parameter(self._spread(randn(shape, i))) for i, shape in enumerate(shapes)
        }
        group = "local" if placement == "alone" else mesh()
        self.opt = gw.Optimizer(self.weights, recipe, group=group, **options)
        self.steps = 0

    def step(self, absent=()):
        self.steps += 1
        for i, weight in enumerate(self.weights.values()):
            gradient = self._spread(randn(weight.shape, 100 * self.steps + i))
            weight.grad = None if i in absent else gradient
        with Operations() as seen, FlopCounterMode(display=False) as counter:
            self.opt.step()
        return seen.collectives, counter.get_total_flops()

    def _spread(self, tensor):
        if self._placement in (None, "alone"):
            return tensor
        return distribute_tensor(tensor, mesh(), [self._placement], src_data_rank=None)


def beside_one_process(shapes, recipe, placement, limit=1e-10, absent=((), (), ())):
    """This rank's share of the matrix operations, and the collectives of the last step."""
    ours, alone = Matrices(shapes, recipe, placement), Matrices(shapes, recipe, "alone")
    start = whole(alone.weights)
    for each in absent:
        (collectives, work), (_, all_work) = ours.step(each), alone.step(each)
    found = whole(ours.weights)
    assert_same_change(found, whole(alone.weights), start, limit)
    for theirs in gathered(found):
        assert all(torch.equal(found[name], theirs[name]) for name in found)
    return work / all_work, collectives


PLACEMENTS = {"replicas": None, "rows": Shard(0), "columns": Shard(1), "dtensors": Replicate()}
BLOCKS = [(24, 8), (8, 8), (32, 8), (8, 32)] * 3


@pytest.mark.sampled
@pytest.mark.parametrize("rule", ["muon", "soap"])
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(("size", "most"), [(2, 0.6), (4, 0.35)])
@on_ranks(lambda size, **_: size)
def test_the_work_is_shared(size, most, placement, rule):
    make, limit = RULES[rule]

    share, _ = beside_one_process(BLOCKS, [make()], PLACEMENTS[placement], limit)

    assert 0 < share < most
    assert sum(gathered(share)) == pytest.approx(1)


@pytest.mark.parametrize("placement", ["replicas", "rows", "columns"])
@on_ranks(2)
def test_a_large_call_goes_in_three_rounds(placement):
    recipe = [gw.muon(normuon=0.9)]
    _, whole_call = beside_one_process(BLOCKS, recipe, PLACEMENTS[placement])

    with mock.patch("gradweld.runtime.execute.owners._ELEMENTS", 1):
        _, in_rounds = beside_one_process(BLOCKS, recipe, PLACEMENTS[placement])

    # The first message and that of failures go once.
    assert len(in_rounds) - 2 == 3 * (len(whole_call) - 2)


@pytest.mark.parametrize("placement", ["replicas", "rows"])
@on_ranks(2)
def test_more_matrices_take_no_more_collectives(placement):
    few, many = (
        beside_one_process(BLOCKS * n, [gw.muon()], PLACEMENTS[placement])[1] for n in (1, 4)
    )

    assert len(few) == len(many) <= 8


@pytest.mark.sampled
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("placement", ["replicas", "rows", "columns"])
@on_ranks(4)
def test_uneven_and_empty_shards_of_fewer_matrices_than_ranks(placement, rule):
    make, limit = RULES[rule]
    shapes, absent = [(2, 9), (7, 3), (0, 4)], [(), (1,), (), (0,), ()]

    beside_one_process(shapes, [make()], PLACEMENTS[placement], limit, absent)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "view", "placement", "stays"),
    [
        ((3, 5, 4), {}, "rows", True),
        ((1, 5, 4), {}, "rows", True),
        ((3, 6, 4), {}, "columns", False),
        ((12, 5), {"rows": 4}, "rows", True),
        ((12, 5), {"rows": 3}, "rows", False),
        ((12, 5), {"rows": (2, 1)}, "rows", False),
        ((5, 12), {"rows": 2, "transposed": True}, "columns", True),
        ((6, 12), {"rows": 2, "transposed": True}, "rows", False),
        ((4, 2, 3), {"rows": 2, "stacked": False}, "rows", True),
    ],
    ids=str,
)
@on_ranks(2)
def test_shards_of_whole_heads_or_experts_are_not_sent(shape, view, placement, stays):
    recipe = [gw.view(**view), gw.muon()]

    _, collectives = beside_one_process([shape] * 2, recipe, PLACEMENTS[placement])

    assert any("alltoall" in str(operation) for operation, _ in collectives) != stays


ERRORS = {
    kind.__name__: kind for kind in (ValueError, gw.RecipeError, KeyboardInterrupt, SystemExit)
}


@gw.rule(on=gw.matrices)
def picky(g, p, s, *, error="ValueError"):
    return gw.ops.call(fail_on_tall, g, error)


def fail_on_tall(g, error):
    if len(g) > g.shape[1] and g.abs().max() > 100:
        raise ERRORS[error]("too large")
    return g


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("placement", ["replicas", "rows"])
@on_ranks(2)
def test_an_error_on_the_owner_stops_all_ranks_and_the_loop_may_go_on(placement, error):
    ours = Matrices([(8, 4), (4, 6), (4, 6)], [picky(0.1, error=error)], PLACEMENTS[placement])
    ours.step()
    before = whole(ours.weights)
    ours.weights["m0"].grad *= 1000

    with pytest.raises(BaseException, match="failed on rank 0" if dist.get_rank() else "too large"):
        ours.opt.step()

    assert all(torch.equal(before[name], now) for name, now in whole(ours.weights).items())
    ours.step()
    assert ours.opt.report.updates == 2


def test_owners_are_balanced_within_each_group_and_overall():
    groups = [{0: 9, 1: 5, 2: 4, 3: 1}, {4: 2}, {5: 3, 0: 9}]

    assert owners.assign(groups, 2) == {0: 0, 1: 1, 2: 1, 3: 0, 4: 1, 5: 0}


@pytest.mark.parametrize("rule", [partial(gw.muon, normuon=0.9), gw.soap], ids=["normuon", "soap"])
@pytest.mark.parametrize("kind", ranks.LAYOUTS)
@on_ranks(4)
def test_the_planned_state_and_traffic_are_what_the_ranks_hold_and_receive(kind, rule):
    shapes, recipe = [(24, 8), (8, 8), (30, 8), (8, 32), (9,)], [rule(), gw.adamw()]
    placement = Shard(0) if kind == "FSDP2" else None
    ours = Matrices(shapes, recipe, placement, shard_state="shard_state" in kind)
    alone = Matrices(shapes, recipe, "alone").opt
    planned, received = ranks.loads(alone._engine.store, 4, kind), []
    start, share = messages._Message.start, RowExchange.__call__

    def counted(message, stacks):
        others = sum(message._received) - message._received[dist.get_rank()]
        received.append(others * stacks[0].itemsize)
        return start(message, stacks)

    def shared(exchange, agreed):
        for bucket in exchange._buckets:
            own = {each.untyped_storage().data_ptr() for each in ours.weights.values()}
            for parts, sign in (bucket._targets, 1), (bucket.own, -1):
                kept = (part for part in parts if part.untyped_storage().data_ptr() in own)
                received.extend(sign * part.nbytes for part in kept)
        share(exchange, agreed)

    # The last of these is a usual step, with no decomposition.
    for _ in range(2):
        received.clear()
        with (
            mock.patch.object(messages._Message, "start", counted),
            mock.patch.object(RowExchange, "__call__", shared),
        ):
            ours.step()

    assert held(ours.opt) == pytest.approx(planned.state[dist.get_rank()])
    assert sum(received) == pytest.approx(planned.traffic[dist.get_rank()])
    assert "rank 3" in ours.opt.explain()


def test_a_model_without_memory_can_be_planned():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(8192, 8192, bias=False) for _ in range(128)))
    opt = gw.Optimizer(model.requires_grad_(False), [gw.muon(precision="bfloat16")])

    lines = [line.split() for line in opt.explain(ranks=64).splitlines()]

    # A rank owns 2 matrices of 268 MB, and the results of the other 126 come in bf16.
    assert ["DDP", "34.4", "GB", "1.6%", "16.9", "GB"] in lines
    assert ["FSDP2", "537", "MB", "1.6%", "793", "MB"] in lines
    with pytest.raises(gw.RecipeError, match="ranks must be"):
        opt.explain(ranks=0)
