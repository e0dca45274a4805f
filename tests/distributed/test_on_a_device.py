"""With its values on a device, a step on several ranks waits for nothing."""

from contextlib import nullcontext
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradweld as gw
from gradweld.interop import cuda
from gradweld.runtime.consensus import RankStatus
from tests import host_route
from tests.distributed.language import (
    assert_same_change,
    batch,
    make_model,
    mean_loss,
    recipe,
    tokens,
    train_with_torch,
    weights,
)
from tests.distributed.layouts import in_layouts, spread
from tests.distributed.test_refusals import unchanged
from tests.distributed.test_traffic import Operations
from tests.distributed.worlds import on_ranks, slow
from tests.programs import executors

# These tests choose for themselves when outcomes are read.
pytestmark = pytest.mark.waits
routed = pytest.mark.usefixtures("_routed")


@pytest.fixture
def _routed():
    with host_route.enabled():
        yield


def train(split, opt, steps, kind=float):
    """As `split.train`, but it reads no report."""
    for step in steps:
        data = split.share(batch(step))
        opt.backward(mean_loss(split.model, data), kind(tokens(data)))
        opt.step()
        opt.zero_grad()


def assert_trained(split, steps, rule="adamw", **options):
    norms = train_with_torch(reference := make_model(), map(batch, steps), rule, **options)
    assert_same_change(weights(split.model), reference.state_dict(), make_model().state_dict())
    return norms


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.lengthy
@in_layouts("ddp", slow("fsdp"))
def test_clip_adamw_and_ema_are_one_collective_and_one_launch_more_than_in_one_process(layout):
    from gradweld.compiler.lower.triton import jit

    split = spread(layout)
    opt = split.optimizer([*recipe(), gw.ema(0.9)], backend="triton")
    train(split, opt, [0])
    split.backward(opt, batch(1))
    assert opt.report.updates == 1

    with (
        mock.patch.object(jit.Launch, "__call__", autospec=True) as launch,
        mock.patch.object(cuda.Download, "wait", side_effect=AssertionError),
        Operations() as seen,
    ):
        opt.step()

    aten = {op.overloadpacket: n for op, n in seen.others.items() if op.namespace == "aten"}
    assert launch.call_count == 5
    assert [operation for operation, _ in seen.collectives] == [torch.ops.c10d.allreduce_.default]
    # One copy each way. The message is a view of the values.
    assert aten == {torch.ops.aten.copy_: 2, torch.ops.aten.slice: 1}


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.slow
@in_layouts("fsdp")
def test_tritons_kernels_give_the_update_of_one_process(layout):
    split = spread(layout)

    train(split, split.optimizer([*recipe(), gw.ema(0.9)], backend="triton"), range(2))

    assert_trained(split, range(2))


@pytest.mark.parametrize("kind", [float, torch.tensor])
@in_layouts("ddp", "fsdp", slow("hsdp"))
@routed
def test_a_weighted_loop_never_waits_and_is_that_of_one_process(layout, kind):
    split = spread(layout)
    opt = split.optimizer(recipe("sgd"), loss_scale=96.0)

    train(split, opt, range(3), kind)

    assert executors(opt)[0].asynchronous
    assert opt.report.grad_norm == pytest.approx(assert_trained(split, range(3), "sgd")[-1], 1e-10)
    assert (opt.report.updates, opt.report.weight) == (3, tokens(batch(2)))


@on_ranks(2)
def test_a_rank_whose_values_are_on_the_host_can_take_part():
    with host_route.enabled() if dist.get_rank() else nullcontext():
        split = spread("ddp")
        opt = split.optimizer(recipe("sgd"))
        train(split, opt, range(2))

        assert executors(opt)[0].asynchronous == bool(dist.get_rank())
        assert opt.report.updates == 2
    train_with_torch(reference := make_model(), map(batch, range(2)), "sgd")
    assert_same_change(
        split.model.module.state_dict(), *(m.state_dict() for m in (reference, make_model()))
    )


def unsynchronised(split, opt):
    with opt.no_sync():
        opt.backward(mean_loss(split.model, split.share(batch(9))), 3)


def forgets_the_weight(split, opt):
    loss = mean_loss(split.model, split.share(batch(9)))
    opt.scale(loss).backward()
    opt.add_weight(3)
    opt.zero_grad()
    mean_loss(split.model, split.share(batch(9))).backward()


def other_rate(split, opt):
    split.backward(opt, batch(9))
    opt.param_groups[0]["lr"] += dist.get_rank()


MISTAKES = {
    "not synchronised": unsynchronised,
    "no weight": forgets_the_weight,
    "out of step": other_rate,
}


@pytest.mark.parametrize("nonfinite", ["skip", "ignore"])
@pytest.mark.parametrize("message", MISTAKES)
@on_ranks(2)
@routed
def test_a_refused_step_changes_nothing_and_its_error_costs_no_batch(message, nonfinite):
    split = spread("ddp")
    opt = split.optimizer(recipe(), nonfinite=nonfinite)
    train(split, opt, [0])
    rate = opt.param_groups[0]["lr"]

    with unchanged(split.model):
        MISTAKES[message](split, opt)
        opt.step()
    opt.zero_grad()
    opt.param_groups[0]["lr"] = rate
    with pytest.raises(gw.RecipeError, match=message):
        train(split, opt, [1])

    assert (opt.report.updates, opt.report.skips) == (2, 0)
    assert_trained(split, range(2))


@on_ranks(2)
@routed
def test_a_programs_first_step_is_refused_at_once():
    split = spread("ddp")
    opt = split.optimizer(recipe())
    unsynchronised(split, opt)

    with unchanged(split.model), pytest.raises(gw.RecipeError, match="not synchronised"):
        opt.step()


@on_ranks(2)
@routed
def test_verify_passes_on_a_late_refusal():
    split = spread("ddp")
    opt = split.optimizer(recipe())
    train(split, opt, [0])

    with pytest.raises(gw.RecipeError, match="not synchronised"):
        gw.verify(opt, lambda _: unsynchronised(split, opt), [batch(1), batch(2)])


@on_ranks(2)
@routed
def test_a_refused_step_does_not_apply_what_was_accumulated():
    split = spread("ddp")
    opt = split.optimizer([gw.accumulate(2), *recipe()])
    train(split, opt, range(3))

    with unchanged(split.model):
        unsynchronised(split, opt)
        opt.step()
        with pytest.raises(gw.RecipeError, match="not synchronised"):
            _ = opt.report

    assert opt.report.updates == 1


@on_ranks(2)
@routed
def test_if_one_rank_fails_the_others_write_nothing_and_all_can_go_on():
    split, failing = spread("fsdp"), []
    opt = split.optimizer(recipe(), loss_scale="dynamic")
    opt.register_step_pre_hook(lambda *_: failing.pop()[0] if failing else None)
    train(split, opt, [0])

    if dist.get_rank():
        train(split, opt, [9])
        with pytest.raises(gw.RecipeError, match="another rank"):
            train(split, opt, [1])
    else:
        failing.append(())
        with pytest.raises(IndexError):
            train(split, opt, [9])
        opt.zero_grad()
        train(split, opt, [1])
    opt.zero_grad()
    train(split, opt, [2])

    assert_trained(split, range(3))


@on_ranks(2)
@routed
def test_a_step_that_ends_at_its_message_leaves_no_partial_sums():
    split = spread("ddp")
    opt = split.optimizer(recipe("sgd"))
    train(split, opt, [0])

    failing = mock.patch.object(RankStatus, "_announce", side_effect=gw.RecipeError)
    with failing, pytest.raises(gw.RecipeError):
        train(split, opt, [9])
    opt.zero_grad()
    train(split, opt, [1])

    assert_trained(split, range(2), "sgd")


@on_ranks(2)
@routed
def test_another_optimizer_gets_the_mean_weight_of_its_own_window():
    model, reference = DistributedDataParallel(make_model()), make_model()
    split, head = spread("ddp"), list(model.module.head.parameters())
    body = [p for name, p in model.named_parameters() if "head" not in name]
    opt = gw.Optimizer(body, [gw.sgd(lr=0.1)], group=dist.group.WORLD)
    other = torch.optim.SGD(head, lr=0.1)
    plain = torch.optim.SGD(reference.parameters(), lr=0.1)

    for step in range(3):
        data = split.share(batch(step))
        opt.backward(mean_loss(model, data), tokens(data))
        mean_loss(reference, batch(step)).backward()
        for each in opt, other, plain:
            each.step()
            each.zero_grad()

    assert_same_change(weights(model), reference.state_dict(), make_model().state_dict())


@in_layouts("1f1b")
@routed
def test_a_pipeline_keeps_its_values_on_the_host(layout):
    split = spread(layout)
    opt = split.optimizer([gw.adafactor()])

    split.train(opt, [batch(0)])

    assert not executors(opt)[0].asynchronous
