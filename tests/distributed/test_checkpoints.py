"""torch.distributed.checkpoint, with the number of ranks and the layout changing in between."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import gradweld as gw
from tests.distributed.language import assert_same_change, batch, gathered, make_model, weights
from tests.distributed.layouts import Layout, in_layouts, spread
from tests.distributed.worlds import shares_worlds, slow

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

SKIPPED = 1


def build(layout, tied, seed=0, partly=False):
    if layout is None:
        split = Layout(make_model(tied=tied, seed=seed), keywords={"group": "local"})
    else:
        split = spread(layout, tied=tied, seed=seed)
    recipe = [
        gw.accumulate(2, on="head.*" if partly else "*"),
        gw.clip_norm(0.05),
        gw.adafactor(lr=0.05, eps=(1e-7, 1e-3), on="*.up.weight"),
        gw.adamw(lr=gw.schedules.warmup_cosine(0.02, warmup=2, total=8), weight_decay=0.1),
        gw.override(weight_decay=0.0, on=gw.vectors),
        gw.sparse(0.5, every=2, on="*.down.weight"),
        gw.ema(0.9, debias=True),
    ]
    return split, split.optimizer(recipe, loss_scale=gw.DynamicScale(256.0, growth_interval=3))


def train(split, opt, steps):
    for step in steps:
        split.backward(opt, batch(step))
        if step == SKIPPED:
            for p in split.model.parameters():
                local = p.grad.to_local() if hasattr(p.grad, "to_local") else p.grad
                local.detach().numpy().flat[16:] = float("inf")
        opt.step()
        opt.zero_grad()


def state_of(split, opt, options):
    model, optimizer = get_state_dict(split.model, opt, options=options)
    return {"model": model, "optimizer": optimizer}


def load(split, opt, folder, options):
    state = state_of(split, opt, options)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        split.model,
        opt,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=options,
    )


def leg(layout, steps, folder, flatten, tied):
    """Goes on from the checkpoint before `steps`, from other weights, and saves one after them."""
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    split, opt = build(layout, tied, seed=steps.start)
    if steps.start:
        load(split, opt, folder / str(steps.start), options)
    train(split, opt, steps)
    dcp.save(state_of(split, opt, options), checkpoint_id=folder / str(steps.stop))
    return split, opt


def last_leg(layout, steps, folder, flatten, tied):
    split, opt = leg(layout, steps, folder, flatten, tied)
    unbroken, unbroken_opt = build(None, tied)
    train(unbroken, unbroken_opt, range(steps.stop))

    start = make_model(tied=tied).state_dict()
    assert_same_change(weights(split.model), unbroken.model.state_dict(), start)
    with opt.averaged():
        assert_same_change(weights(split.model), unbroken_opt.averaged_state_dict(), start)
    ours, theirs = (each.param_groups[0]["gradweld"] for each in (opt, unbroken_opt))
    assert ours == theirs
    assert (ours["updates"], ours["skips"], ours["loss_scale"]) == (5, 1, 1024)


@pytest.mark.sampled
@shares_worlds
@pytest.mark.parametrize(
    ("on_two", "on_four", "flatten", "tied"),
    [
        ("fsdp", "fsdp_4", False, False),
        slow("ddp", "fsdp_tensor_parallel", False, False),
        ("1f1b", "1f1b_4", True, False),
        slow("fsdp", "pipeline_fsdp", True, False),
        ("1f1b", "fsdp_4", True, True),
    ],
)
def test_saved_on_2_ranks_it_goes_on_with_1_and_then_4(
    worlds, tmp_path, on_two, on_four, flatten, tied
):
    # Each checkpoint comes while `accumulate` holds a call.
    worlds[2].run(leg, on_two, range(4), tmp_path, flatten, tied)
    leg(None, range(4, 8), tmp_path, flatten, tied)
    worlds[4].run(last_leg, on_four, range(8, 11), tmp_path, flatten, tied)


def matrix_leg(layout, steps, folder, flatten):
    """With state of other shapes, shared state, and a torch optimizer's own."""

    def start(layout, seed):
        alone = Layout(make_model(seed=seed), keywords={"group": "local"})
        split = alone if layout is None else spread(layout, seed=seed)
        recipe = [
            gw.soap(start=2, every=2, eps=1e-4, on="*.up.weight"),
            gw.torch_optimizer(torch.optim.Adam, gather=True, on="*.down.*"),
            gw.prodigy(d0=1e-3, d_coef=3.0),
        ]
        return split, split.optimizer(recipe)

    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    (split, opt), (unbroken, unbroken_opt) = start(layout, steps.start), start(None, 0)
    if steps.start:
        load(split, opt, folder / str(steps.start), options)
    split.train(opt, map(batch, steps))
    unbroken.train(unbroken_opt, map(batch, range(steps.stop)))
    dcp.save(state_of(split, opt, options), checkpoint_id=folder / str(steps.stop))

    assert_same_change(weights(split.model), unbroken.model.state_dict(), make_model().state_dict())


@shares_worlds
@pytest.mark.parametrize("flatten", [False, True])
def test_a_matrix_rule_goes_from_shards_to_one_process_and_back(worlds, tmp_path, flatten):
    worlds[2].run(matrix_leg, "fsdp", range(3), tmp_path, flatten)
    matrix_leg(None, range(3, 5), tmp_path, flatten)
    worlds[2].run(matrix_leg, "fsdp", range(5, 7), tmp_path, flatten)


@shares_worlds
def test_a_tied_weight_goes_from_one_pipeline_to_another(worlds, tmp_path):
    worlds[2].run(leg, "1f1b", range(4), tmp_path, True, True)
    worlds[4].run(last_leg, "pipeline_fsdp", range(4, 11), tmp_path, True, True)


@in_layouts("1f1b")
def test_a_stage_that_accumulates_nothing_resumes_in_step(layout):
    split, opt = build(layout, False, partly=True)
    train(split, opt, [0])

    opt.load_state_dict(opt.state_dict())
    train(split, opt, [2])

    assert opt.param_groups[0]["gradweld"]["held_calls"] == 0


@in_layouts("fsdp", "1f1b")
def test_reading_the_state_before_the_first_step_changes_nothing(layout):
    (read, read_opt), (unread, unread_opt) = build(layout, False), build(layout, False)

    state_of(read, read_opt, None)
    train(read, read_opt, [2, 3])
    train(unread, unread_opt, [2, 3])

    torch.testing.assert_close(weights(read.model), weights(unread.model), rtol=0, atol=0)
    assert read_opt.report == unread_opt.report


def load_unflattened(folder):
    leg("1f1b", range(2), folder, flatten=False, tied=False)
    split, opt = build("1f1b", False)
    try:
        load(split, opt, folder / "2", None)
        message = ""
    except gw.CheckpointError as error:
        message = str(error)
    assert any("flatten_optimizer_state_dict" in each for each in gathered(message))


@shares_worlds
def test_stages_that_overwrote_each_others_groups_are_told_to_flatten(worlds, tmp_path):
    worlds[2].run(load_unflattened, tmp_path)


@in_layouts("ddp", "fsdp")
def test_a_drop_in_resumes_without_a_step_of_torchs_making(layout, tmp_path):
    def start():
        split = spread(layout)
        return split, gw.optim.AdamW(split.model, lr=0.02, **split.keywords)

    def state_of(split, opt):
        return dict(zip(["model", "optimizer"], get_state_dict(split.model, opt), strict=True))

    (unbroken, first), (resumed, second) = start(), start()
    unbroken.train(first, [batch(0)])
    dcp.save(state_of(unbroken, first), checkpoint_id=tmp_path)

    dcp.load(saved := state_of(resumed, second), checkpoint_id=tmp_path)
    assert second.report.updates == 0
    set_state_dict(
        resumed.model, second, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )

    unbroken.train(first, [batch(1)])
    resumed.train(second, [batch(1)])
    assert_same_change(weights(resumed.model), weights(unbroken.model), make_model().state_dict())


def vector_leg(layout, ranks, folder, saves):
    """On the first ranks of the world. A vector of 4,096 has whole blocks on 2, but not on 3."""
    group = dist.new_group(range(ranks))
    if dist.get_rank() >= ranks:
        return
    model, twin = nn.RMSNorm(4096), nn.RMSNorm(4096)
    if layout == "fsdp":
        fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    else:
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
    opt = gw.Optimizer(model, [gw.adamw()], state_dtype=torch.int8, shard_state=layout != "fsdp")
    reference, data = torch.optim.AdamW(twin.parameters()), 1 + torch.rand(1, 4096)
    for each, optimizer in [(twin, reference)] + [(model, opt)] * saves:
        each(data).sum().backward()
        optimizer.step()

    state = get_optimizer_state_dict(model, opt)
    (dcp.save if saves else dcp.load)(state, checkpoint_id=folder, process_group=group)
    set_optimizer_state_dict(model, opt, state)

    found = get_optimizer_state_dict(model, opt)["state"]["weight"]["exp_avg"].full_tensor()
    wanted = reference.state[twin.weight]["exp_avg"]
    torch.testing.assert_close(found.float(), wanted, rtol=0.06, atol=0)


@shares_worlds
@pytest.mark.parametrize("layout", ["fsdp", "shard_state"])
@pytest.mark.parametrize("ranks", [(2, 3), (3, 2)], ids=str)
def test_an_int8_vector_goes_to_any_number_of_ranks(worlds, tmp_path, ranks, layout):
    worlds[4].run(vector_leg, layout, ranks[0], tmp_path, True)
    worlds[4].run(vector_leg, layout, ranks[1], tmp_path, False)
