"""16-bit weights and narrow state on replicas and shards."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import gradweld as gw
from tests.distributed.language import batch, make_model, weights, whole
from tests.distributed.layouts import in_layouts, mesh, spread
from tests.distributed.worlds import on_ranks, shares_worlds
from tests.models import assert_identical, assert_same_change, flat, randn

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# Uneven shards, empty ones, blocks with tails, and a vector that shards into whole blocks.
SHAPES = [(5, 70), (1, 256), (3, 2, 3, 3), (7, 512), (4096,), (9,), (1,)]
# With these, which state is int8 depends on the sharding.
CUT_BLOCKS = [(4100,), (6, 40)]

KEYWORDS = {
    "stochastic": {},
    "exact": {"rounding": "exact"},
    "bf16 state": {"state_dtype": torch.bfloat16},
    "int8 state": {"state_dtype": torch.int8},
}


def by_columns(p):
    return Shard(int(p.ndim == 2 and p.shape[1] % dist.get_world_size() == 0))


def build(keywords, sharded, shapes=SHAPES, dtype=torch.bfloat16, seed=0, **options):
    model = nn.Module()
    for i, shape in enumerate(shapes):
        model.register_parameter(f"p{i}", nn.Parameter(randn(shape, seed + i, dtype)))
    if sharded:
        fully_shard(model, mesh=mesh(), **options)
    group = None if sharded else "local"
    return model, gw.Optimizer(model, [gw.adamw(lr=0.01)], group=group, **KEYWORDS[keywords])


def drive(model, opt, steps):
    """Given gradients, since a bf16 sum over ranks would itself depend on the sharding."""
    for step in steps:
        for i, p in enumerate(model.parameters()):
            gradient = randn(p.shape, 100 * step + 50 + i, p.dtype)
            if hasattr(p, "placements"):
                gradient = distribute_tensor(gradient, mesh(), p.placements, src_data_rank=None)
            p.grad = gradient
        opt.step()
        opt.zero_grad()


def everything(model, opt):
    return weights(model), [whole(opt.state[p]) for p in model.parameters()]


@pytest.mark.parametrize("keywords", KEYWORDS)
@in_layouts("ddp", "hsdp")
def test_replicas_stay_bitwise_equal_whatever_their_global_seeds(layout, keywords):
    split = spread(layout, torch.bfloat16)
    torch.manual_seed(dist.get_rank())
    opt = split.optimizer([gw.clip_norm(1.0), gw.adamw(lr=1e-3)], **KEYWORDS[keywords])

    split.train(opt, map(batch, range(4)))

    # `weights` compares the ranks.
    moved = flat(weights(split.model)) != flat(make_model(torch.bfloat16).state_dict())
    assert moved.float().mean() > 0.3


@in_layouts("1f1b")
def test_the_copies_of_a_weight_tied_across_stages_round_alike(layout):
    split = spread(layout, torch.bfloat16, tied=True)

    split.train(split.optimizer([gw.adamw(lr=1e-3)]), map(batch, range(3)))

    found = weights(split.model)
    assert torch.equal(found["embed.weight"], found["head.weight"])


@pytest.mark.parametrize("keywords", KEYWORDS)
@pytest.mark.parametrize(("ranks", "columns"), [(4, False), (2, True)])
@on_ranks(lambda ranks, **_: ranks)
def test_any_sharding_gives_the_bits_of_one_process(ranks, columns, keywords):
    shapes = SHAPES[1:] if columns else SHAPES
    sharded = build(keywords, True, shapes, shard_placement_fn=by_columns if columns else None)
    alone = build(keywords, False, shapes)

    drive(*sharded, range(3))
    drive(*alone, range(3))

    assert_identical(everything(*sharded), everything(*alone))


@on_ranks(2)
def test_int8_state_whose_blocks_a_shard_would_cut_is_bf16():
    model, opt = build("int8 state", True, CUT_BLOCKS, torch.float32, shard_placement_fn=by_columns)
    alone, alone_opt = build("int8 state", False, CUT_BLOCKS, torch.float32)
    start = flat(alone)

    drive(model, opt, range(3))
    drive(alone, alone_opt, range(3))

    assert {state["exp_avg"].dtype for state in opt.state.values()} == {torch.bfloat16}
    # One step between int8 levels is about 4% of a typical value.
    assert_same_change(weights(model), alone, start, 0.04)


def state_of(model, opt):
    return dict(zip(("model", "optimizer"), get_state_dict(model, opt), strict=True))


def load(model, opt, folder):
    state = state_of(model, opt)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, opt, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def leg(keywords, steps, folder):
    """Goes on from the checkpoint before `steps`, from other weights, and saves one after them."""
    model, opt = build(keywords, dist.is_initialized(), seed=steps.start)
    if steps.start:
        load(model, opt, folder / str(steps.start))
    drive(model, opt, steps)
    dcp.save(state_of(model, opt), checkpoint_id=folder / str(steps.stop))

    unbroken = build(keywords, False)
    drive(*unbroken, range(steps.stop))
    assert_identical(everything(model, opt), everything(*unbroken))


@pytest.mark.slow
@shares_worlds
@pytest.mark.parametrize("keywords", KEYWORDS)
def test_saved_on_2_ranks_it_goes_on_bitwise_with_4_and_then_1(worlds, tmp_path, keywords):
    worlds[2].run(leg, keywords, range(2), tmp_path)
    worlds[4].run(leg, keywords, range(2, 4), tmp_path)
    leg(keywords, range(4, 6), tmp_path)


@pytest.mark.parametrize("keywords", ["exact", "int8 state"])
@on_ranks(4)
def test_a_gathered_state_dict_loads_into_shards(keywords):
    (model, opt), (resumed, resumed_opt) = build(keywords, True), build(keywords, True, seed=1)
    options = StateDictOptions(full_state_dict=True)
    drive(model, opt, range(2))

    values, state = get_state_dict(model, opt, options=options)
    set_state_dict(
        resumed, resumed_opt, model_state_dict=values, optim_state_dict=state, options=options
    )
    drive(model, opt, range(2, 4))
    drive(resumed, resumed_opt, range(2, 4))

    assert_identical(everything(resumed, resumed_opt), everything(model, opt))


@pytest.mark.parametrize(
    ("source", "target"), [("stochastic", "int8 state"), ("int8 state", "bf16 state")]
)
@on_ranks(4)
def test_a_sharded_state_dict_converts_as_a_whole_one_does(source, target):
    found = []
    for sharded in (True, False):
        model, opt = build(source, sharded)
        drive(model, opt, range(2))
        other, other_opt = build(target, sharded)
        other_opt.load_state_dict(opt.state_dict())
        drive(other, other_opt, [2])
        found.append(everything(other, other_opt))

    assert_identical(*found)


def load_as(keywords, folder, outcome):
    model, opt = build(keywords, True)
    if outcome == "converted":
        load(model, opt, folder)
        source, source_opt = build("stochastic", False)
        drive(source, source_opt, range(2))
        for p, q in zip(model.parameters(), source.parameters(), strict=True):
            expected = source_opt.state[q]["exp_avg"].bfloat16()
            assert_identical(whole(opt.state[p])["exp_avg"], expected)
    else:
        with pytest.raises((gw.CheckpointError, dcp.CheckpointException), match=outcome):
            load(model, opt, folder)


@shares_worlds
def test_a_distributed_checkpoint_converts_between_float_types_and_else_raises(worlds, tmp_path):
    """torch fills the optimizer's own tensors, so it would cast codes as if they were values."""
    for keywords in ("stochastic", "int8 state"):
        worlds[2].run(leg, keywords, range(2), tmp_path / keywords)

    worlds[2].run(load_as, "bf16 state", tmp_path / "stochastic" / "2", "converted")
    worlds[2].run(load_as, "bf16 state", tmp_path / "int8 state" / "2", "saved as int8")
    worlds[2].run(load_as, "int8 state", tmp_path / "stochastic" / "2", "scale")


@in_layouts("ddp", "fsdp", "1f1b")
def test_updating_in_the_backward_pass_is_refused_with_the_reason(layout):
    with pytest.raises(gw.RecipeError, match="finish a gradient only later"):
        spread(layout).optimizer([gw.sgd(lr=0.1)], update_in_backward=True)


@pytest.mark.parametrize("group", [None, "local"])
@in_layouts("ddp")
def test_replicas_round_alike_beside_a_weight_of_each_ranks_own(layout, group):
    split = spread(layout, torch.bfloat16)
    own = nn.Parameter(randn((4,), dist.get_rank(), torch.bfloat16))
    opt = gw.optim.AdamW([*split.model.parameters(), own], group=group)

    split.model(batch(dist.get_rank())[0]).square().mean().backward()
    opt.step()

    # It compares the ranks.
    weights(split.model)
