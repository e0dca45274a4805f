"""What cannot be right is an error on every rank, never a hang, and changes nothing."""

import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradweld as gw
from tests.distributed.language import TIE, batch, make_model, mean_loss, recipe, tokens, weights
from tests.distributed.layouts import in_layouts, mesh, spread
from tests.distributed.worlds import on_ranks


def refused(here, elsewhere=None):
    """`here` is the message on rank 0, and on the others too unless they have their own."""
    return pytest.raises(gw.RecipeError, match=(dist.get_rank() and elsewhere) or here)


@contextmanager
def unchanged(model):
    before = weights(model)
    yield
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("original", [True, False])
@on_ranks(2)
def test_fsdp1(original):
    with warnings.catch_warnings(action="ignore"):
        model = FullyShardedDataParallel(
            make_model(), device_id=torch.device("cpu"), use_orig_params=original
        )
    for given in (model, model.parameters()):
        with refused("FSDP1"):
            gw.Optimizer(given, recipe())


@on_ranks(2)
def test_zero_redundancy_optimizer():
    with warnings.catch_warnings(action="ignore"):
        from torch.distributed.optim import ZeroRedundancyOptimizer

    with refused("ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(make_model().parameters(), gw.optim.AdamW)


@on_ranks(2)
def test_an_unknown_group():
    model = make_model()
    opt = gw.Optimizer(model, recipe())

    with refused("pass group="):
        opt.backward(mean_loss(model, batch(0)), weight=3)
    with refused("pass group="):
        opt.add_weight(3)
    with refused("average=False"):
        gw.Optimizer(model, recipe(), average=False)
    with refused("group must be a process group"):
        gw.Optimizer(model, recipe(), group="world")


@on_ranks(2)
def test_shards_without_their_model_or_group():
    model = spread("fsdp").model

    with refused("Give the optimizer the model itself"):
        gw.Optimizer(spread("tensor_parallel").model.parameters(), recipe(), average=False)
    with refused("Give the optimizer the model itself"):
        gw.Optimizer(model.parameters(), recipe()).no_sync()
    with refused("group must span"):
        gw.Optimizer(model, recipe(), group="local")


@on_ranks(2)
def test_a_weight_for_ddp_that_is_said_to_be_local():
    split = spread("ddp")

    with refused('Drop group="local"'):
        split.backward(split.optimizer(recipe(), group="local"), batch(0))


@on_ranks(4)
def test_a_group_that_is_not_the_wrappers():
    with refused("group must span"):
        gw.Optimizer(spread("ddp").model, recipe(), group=mesh(2, 2)["inner"])
    model = fully_shard(make_model(), mesh=mesh(2, 2)["outer"])
    with refused("group must span"):
        gw.Optimizer(model, recipe(), group=mesh(2, 2)["inner"])


@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("synced_first", [True, False])
@in_layouts("ddp", "fsdp", "hsdp")
def test_unsynchronised_gradients(layout, weighted, synced_first):
    split = spread(layout)
    opt = split.optimizer(recipe())

    with unchanged(split.model):
        for step, sync in enumerate([synced_first, False]):
            with opt.no_sync(not sync):
                loss = mean_loss(split.model, split.share(batch(step)))
                opt.backward(loss, weight=3) if weighted else loss.backward()
        with refused("not synchronised"):
            opt.step()
        opt.zero_grad()

    assert split.train(opt, [batch(0)])[0].updated


@on_ranks(2)
def test_unsynchronised_gradients_behind_many_frozen_parameters():
    model = make_model()
    for p in list(model.parameters())[:-1]:
        p.requires_grad_(False)
    opt = gw.Optimizer(fully_shard(model, mesh=mesh()), recipe())

    with opt.no_sync():
        opt.backward(mean_loss(model, batch(0)))

    with refused("not synchronised"):
        opt.step()


@pytest.mark.parametrize("nonfinite", ["skip", "ignore"])
@on_ranks(2)
def test_replicas_without_a_wrapper(nonfinite):
    model = make_model()
    opt = gw.Optimizer(model, recipe(clip=False), group=mesh(), nonfinite=nonfinite)
    opt.backward(mean_loss(model, batch(dist.get_rank())))

    with refused("not synchronised"):
        opt.step()


@pytest.mark.parametrize("difference", ["rule", "number", "transform", "keyword"])
@in_layouts("ddp", "fsdp", "1f1b", "pipeline_fsdp")
def test_different_recipes(layout, difference):
    odd = difference if dist.get_rank() == 1 else None
    rule = (gw.sgd if odd == "rule" else gw.adamw)(lr=0.2 if odd == "number" else 0.1)
    chosen = [gw.clip_norm(1.0)] * (odd == "transform") + [rule]

    with refused("different recipes"):
        spread(layout).optimizer(chosen, seed=int(odd == "keyword"))


@in_layouts("ddp", "1f1b", "pipeline_fsdp")
def test_a_recipe_that_is_wrong_on_one_rank(layout):
    split, wrong = spread(layout), dist.get_rank() == 0

    with refused("right order", "rank 0 refused it.*right order"):
        split.optimizer(recipe()[:: -1 if wrong else 1])
    with refused("has no rule", "rank 0 refused it.*has no rule"):
        split.optimizer([gw.adamw(on=gw.vectors if wrong else "*")])


def edit_a_gradient(split, opt):
    split.backward(opt, batch(1))
    if dist.get_rank() == 0:
        next(split.model.parameters()).grad.mul_(2)


def set_a_bad_rate(split, opt):
    split.backward(opt, batch(1))
    if dist.get_rank() == 0:
        opt.param_groups[0]["lr"] = "fast"


def damage_the_state(split, opt):
    split.backward(opt, batch(1))
    if dist.get_rank() == 0:
        opt.state[next(split.model.parameters())]["exp_avg"] = torch.zeros(2)


@pytest.mark.parametrize(
    ("slip", "message"), [(set_a_bad_rate, "lr"), (damage_the_state, "exp_avg of")]
)
@in_layouts("ddp", "fsdp", "1f1b", "pipeline_fsdp")
def test_a_step_that_fails_on_one_rank(layout, slip, message):
    split = spread(layout, tied=True)
    opt = split.optimizer(recipe())
    split.train(opt, [batch(0)])
    slip(split, opt)

    with unchanged(split.model), refused(message, "another rank refused"):
        opt.step()


@in_layouts("ddp", "fsdp")
def test_ranks_that_differ_in_a_rate_or_in_their_gradients(layout):
    split, odd = spread(layout), dist.get_rank() == 1
    opt = split.optimizer([gw.centralize(), gw.clip_norm(1.0), gw.adafactor(lr=0.1)])
    mean_loss(split.model, batch(0)).backward()

    opt.param_groups[0]["lr"] = 0.2 if odd else 0.1
    with unchanged(split.model), refused("out of step"):
        opt.step()
    opt.param_groups[0]["lr"] = 0.1
    if odd:
        next(split.model.parameters()).grad = None
    with unchanged(split.model), refused("out of step"):
        opt.step()


@pytest.mark.parametrize("updates", [1, 2])
@in_layouts("ddp", "1f1b")
def test_a_checkpoint_that_only_one_rank_loaded(layout, updates):
    split = spread(layout)
    old, new = (split.optimizer([gw.accumulate(2), recipe()]) for _ in range(2))
    split.train(old, map(batch, range(updates)))
    if dist.get_rank() == 0:
        new.load_state_dict(old.state_dict())
    split.backward(new, batch(0))

    with unchanged(split.model), refused("out of step"):
        new.step()


@on_ranks(2)
def test_stop_gradient_under_ddp():
    model = DistributedDataParallel(make_model())

    with refused("stop_gradient=True. under DDP"):
        gw.Optimizer(model, [gw.freeze("embed.*", stop_gradient=True), recipe()])

    assert all(p.requires_grad for p in model.parameters())


@on_ranks(2)
def test_a_selector_that_matches_on_no_stage():
    with refused(r"nearest names are .*head\.weight"):
        spread("1f1b").optimizer([recipe(), gw.ema(0.9, on="haed.weight")])


@on_ranks(2)
def test_a_schedule_without_stages():
    split = spread("1f1b")

    with refused("stages="):
        split.optimizer(recipe(), stages=None).run_schedule(split.schedule, weight=1)
    with refused("loss_fn"):
        split.optimizer(recipe()).run_schedule(object(), weight=1)


@on_ranks(2)
def test_ties_that_are_none():
    split = spread("1f1b")

    with refused("no stage has"):
        split.optimizer(recipe(), tied=[["embed.weight", "lm_head.weight"]])
    with refused("differ in shape"):
        split.optimizer(recipe(), tied=[["embed.weight", "head.bias"]])
    with refused("differ in shape, dtype, sharding or transforms"):
        split.optimizer([gw.sgd(0.1, on=torch.nn.Embedding), gw.adamw()], tied=[TIE])


@on_ranks(2)
def test_tied_copies_that_differ_in_one_element():
    split = spread("1f1b", tied=True)
    if split.last:
        split.model.head.weight.data[-1, -1] += 1e-6
    opt = split.optimizer(recipe())
    split.backward(opt, batch(0))

    with refused("hold different values"):
        opt.step()


@on_ranks(2)
def test_a_replicated_gradient_that_is_edited_on_one_rank():
    split = spread("ddp")
    opt = split.optimizer(recipe())
    edit_a_gradient(split, opt)

    with unchanged(split.model), refused("not synchronised"):
        opt.step()


@pytest.mark.waits
@in_layouts("ddp", "fsdp")
def test_a_gradient_that_is_edited_on_one_rank_between_passes(layout):
    split = spread(layout)
    opt = split.optimizer(recipe())
    edit_a_gradient(split, opt)

    with refused("changed inside a window", "another rank refused"):
        opt.backward(mean_loss(split.model, batch(1)), weight=3)


@on_ranks(2)
def test_a_weight_on_some_ranks_only():
    model = make_model()
    opt = gw.Optimizer(model, recipe(), group=dist.group.WORLD)
    loss = mean_loss(model, batch(0))
    opt.backward(loss, weight=3) if dist.get_rank() else loss.backward()

    with refused("some ranks declared a weight"):
        opt.step()


@pytest.mark.waits
@pytest.mark.parametrize("other", ["backward", "add_weight", "unscale"])
@on_ranks(2)
def test_a_rank_that_steps_while_another_makes_a_different_call(other):
    split = spread("ddp")
    opt = split.optimizer(recipe())
    split.backward(opt, batch(0))
    calls = {
        "backward": lambda: opt.backward(mean_loss(split.model.module, batch(1)), 3),
        "add_weight": lambda: opt.add_weight(3),
        "unscale": opt.unscale,
    }

    with unchanged(split.model), refused("out of step"):
        opt.step() if dist.get_rank() else calls[other]()


@on_ranks(2)
def test_fsdp2_that_sums():
    split = spread("fsdp")
    split.model.set_gradient_divide_factor(1)
    split.model.set_force_sum_reduction_for_comms(True)
    opt = split.optimizer(recipe())

    # A rank without tokens must object as well.
    with refused("divide factor", "divide factor"):
        split.backward(opt, batch(0, blank=slice(8)))


@on_ranks(2)
def test_a_pipeline_that_runs_without_run_schedule():
    split, data = spread("1f1b"), batch(0)
    opt = split.optimizer(recipe())
    split.schedule.step(*([data[0]] if split.first else []), target=data[1])

    with refused("no weight"):
        opt.step()
    with refused("run_schedule"):
        opt.add_weight(tokens(data))
