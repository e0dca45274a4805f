"""Named averages, buffers and teachers on several ranks, against one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions

import gradweld as gw
from gradweld.interop.tensors import dtensor
from tests.averages.nets import Reference
from tests.distributed import language
from tests.distributed.language import (
    assert_same_change,
    batch,
    gathered,
    make_model,
    weights,
    whole,
)
from tests.distributed.layouts import in_layouts, mesh, shard, spread
from tests.distributed.test_checkpoints import load, state_of
from tests.distributed.worlds import on_ranks, slow
from tests.models import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def with_buffer(model):
    """It follows the weights, as statistics do, but is the same on every rank."""
    model.register_buffer("level", torch.zeros(3, dtype=torch.float64))
    return model


def build(layout, teacher, seed=0, **options):
    split = spread(layout, seed=seed)
    inner = with_buffer(getattr(split.model, "module", split.model))
    averages = [gw.ema(0.8, "weights", buffers=True, into=teacher), gw.power_ema(0.2, name="power")]
    return split, inner, split.optimizer([language.recipe(), averages], **options)


def teacher_for(kind, seed=1):
    teacher = with_buffer(make_model(seed=seed))
    return shard(teacher, mesh()) if kind == "sharded" else teacher


def train(split, inner, opt, steps):
    for step in steps:
        inner.level += step
        split.train(opt, [batch(step)])


@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        ("fsdp", "sharded"),
        ("ddp", "shard_state"),
        slow("fsdp", "whole"),
        slow("ddp", "whole"),
        slow("ddp", "sharded"),
    ],
)
@on_ranks(2)
def test_a_teacher_follows_averaged_model_of_one_process(layout, kind):
    teacher, alone, inputs = teacher_for(kind), with_buffer(make_model()), batch(9)[0]
    split, inner, opt = build(layout, teacher, shard_state=kind == "shard_state")
    recipe = [language.recipe(), gw.power_ema(0.2)]
    plain, reference = gw.Optimizer(alone, recipe, group="local"), Reference(alone, 0.8, True)
    start = whole(alone.state_dict())
    reference.before()

    for step in range(3):
        train(split, inner, opt, [step])
        alone.level += step
        language.train_alone(alone, plain, [batch(step)])
        reference.after()
        # It leaves a sharded teacher gathered.
        with torch.no_grad():
            torch.testing.assert_close(
                teacher(inputs), reference.averaged(inputs), rtol=0, atol=1e-12
            )

    assert_same_change(weights(teacher), reference.state_dict(), start)
    assert_identical(whole(opt.averaged_state_dict()), weights(teacher))
    mixed = gw.posthoc.mix([gw.posthoc.snapshot(opt)], 0.2)
    assert_same_change(whole(mixed), plain.averaged_state_dict(), start)
    if (layout, kind) in (("fsdp", "sharded"), ("ddp", "whole")):
        for ours, theirs in zip(inner.parameters(), teacher.parameters(), strict=True):
            assert (
                dtensor.local(opt.state[ours]["ema"]).data_ptr() == dtensor.local(theirs).data_ptr()
            )


@pytest.mark.parametrize("flatten", [slow(False), True])
@in_layouts("fsdp")
def test_a_distributed_checkpoint_resumes_it_in_another_layout(layout, flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    teacher, second = teacher_for("sharded"), teacher_for("whole", seed=2)
    split, inner, opt = build(layout, teacher)
    train(split, inner, opt, range(2))
    dcp.save(state_of(split, opt, options), checkpoint_id=tmp_path)
    other = build("ddp", second, seed=3, shard_state=True)

    load(other[0], other[2], tmp_path, options)

    assert_identical(weights(second), weights(teacher))
    start = weights(teacher)
    train(split, inner, opt, range(2, 4))
    train(*other, range(2, 4))
    assert_same_change(weights(second), weights(teacher), start)
    assert_same_change(*(whole(o.averaged_state_dict("power")) for o in (other[2], opt)), start)


@pytest.mark.parametrize(
    ("layout", "shard_state"),
    [("1f1b", False), ("ddp", True), slow("ddp", False), slow("fsdp", False)],
)
@on_ranks(2)
def test_averages_move_for_parameters_without_a_gradient(layout, shard_state):
    """In the pipeline, these are all those of the first stage."""
    split, alone = spread(layout), make_model()
    opt = split.optimizer([gw.sgd(0.1), gw.ema(0.8, "weights")], shard_state=shard_state)
    plain, reference = torch.optim.SGD(alone.parameters(), 0.1), Reference(alone, 0.8)
    start = whole(alone.state_dict())
    reference.before()

    for step in range(4):
        split.backward(opt, batch(step))
        opt.unscale()
        language.mean_loss(alone, batch(step)).backward()
        for name, p in (*split.model.named_parameters(), *alone.named_parameters()):
            if step > 1 and ("embed" in name or "first" in name):
                p.grad = None
        for each in opt, plain:
            each.step()
            each.zero_grad()
        reference.after()

    found = {k: v for own in gathered(whole(opt.averaged_state_dict())) for k, v in own.items()}
    assert_same_change(found, reference.state_dict(), start)


@in_layouts("ddp", "fsdp")
def test_one_rank_alone_may_explain_before_the_first_step(layout):
    split, teacher = spread(layout), make_model()
    opt = split.optimizer([gw.sgd(0.1), gw.ema(0.8, into=teacher)], shard_state=layout == "ddp")

    if dist.get_rank() == 0:
        opt.explain()
    split.train(opt, [batch(0)])

    assert_identical(whole(opt.averaged_state_dict()), weights(teacher))


@in_layouts("ddp", "fsdp")
def test_a_teacher_that_differs_on_one_rank_is_refused_on_all(layout):
    split, teacher = spread(layout), make_model()
    teacher.head.bias.data[-1] += dist.get_rank()
    opt = split.optimizer([gw.sgd(0.1), gw.ema(0.8, into=teacher)], shard_state=layout == "ddp")

    with pytest.raises(gw.RecipeError):
        split.train(opt, [batch(0)])
