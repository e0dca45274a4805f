"""An exception of any type on one rank raises on all, and none is left waiting."""

import os
import signal
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradweld as gw
from gradweld.interop.distributed import failures
from gradweld.params.allocation import Allocator
from tests.distributed.language import (
    assert_same_change,
    batch,
    make_model,
    mean_loss,
    recipe,
    train_with_torch,
    weights,
)
from tests.distributed.layouts import in_layouts, mesh, spread
from tests.distributed.test_refusals import unchanged
from tests.distributed.worlds import on_ranks

KINDS = [IndexError, KeyboardInterrupt, SystemExit]


def raises(kind, elsewhere="another rank refused"):
    """`kind` on rank 0, and a refusal on the others."""
    if dist.get_rank():
        return pytest.raises(gw.RecipeError, match=elsewhere)
    return pytest.raises(kind)


def fail(kind):
    if dist.get_rank() == 0:
        raise kind("on purpose")


def assert_goes_on(split, opt, tied=False):
    """The failed step has left nothing behind, not even a message on its way."""
    opt.zero_grad()
    split.train(opt, [batch(0)])
    train_with_torch(reference := make_model(tied=tied), [batch(0)], "sgd")
    start = make_model(tied=tied).state_dict()
    assert_same_change(weights(split.model), reference.state_dict(), start)


@in_layouts("ddp", "fsdp", "tensor_parallel", "1f1b", "pipeline_fsdp")
def test_a_schedule_a_hook_or_a_closure_fails_on_one_rank(layout):
    tied, armed = layout in ("1f1b", "pipeline_fsdp"), []
    split = spread(layout, tied=tied)

    def rate(_):
        for kind in armed:
            fail(kind)
        return 0.1

    opt = split.optimizer([recipe()[0], gw.sgd(lr=rate, momentum=0.9)])
    split.backward(opt, batch(1))

    with unchanged(split.model):
        for kind in KINDS:
            armed.append(kind)
            with raises(kind):
                opt.step()
            armed.clear()
            with raises(kind):
                opt.step(lambda kind=kind: fail(kind))
            # The other ranks have no such hook.
            hook = nullcontext()
            if dist.get_rank() == 0:
                hook = opt.register_step_pre_hook(lambda *_, kind=kind: fail(kind))
            with hook, raises(kind):
                opt.step()

    assert_goes_on(split, opt, tied)


@in_layouts("ddp", "fsdp")
def test_a_closure_fails_after_its_backward_pass_or_on_all_ranks(layout):
    split = spread(layout)
    opt = split.optimizer(recipe("sgd"))

    with unchanged(split.model):
        with raises(ValueError):
            opt.step(closure=lambda: (split.backward(opt, batch(1)), fail(ValueError)))
        with pytest.raises(ZeroDivisionError):
            opt.step(lambda: 1 / 0)
        with opt_swapped(opt), raises(gw.RecipeError):
            opt.step(lambda: None)

    assert_goes_on(split, opt)


def opt_swapped(opt):
    return mock.patch.object(opt._engine, "swapped", dist.get_rank() == 0)


@in_layouts("ddp", "fsdp", "pipeline_fsdp", spoils=True)
def test_a_closure_fails_while_the_others_are_in_the_models_collectives(layout):
    split = spread(layout)
    opt = split.optimizer(recipe("sgd"))
    split.train(opt, [batch(0)])
    failures.PATIENCE = 0.5

    with pytest.raises(RuntimeError if dist.get_rank() else IndexError) as caught:
        opt.step(lambda: (fail(IndexError), split.backward(opt, batch(1))))

    assert opt.report.updates == 1
    assert "gradweld closed the process group" in caught.value.__notes__[-1]
    if dist.get_rank() < 2:
        assert "rank 0 failed inside step() with IndexError" in caught.value.__notes__[-1]


@contextmanager
def no_room_for_messages(on_all):
    if on_all or dist.get_rank() == 0:
        with mock.patch("gradweld.interop.distributed.exchange._bytes", side_effect=MemoryError):
            yield
    else:
        yield


@on_ranks(2, spoils=True)
def test_a_failure_between_two_collectives():
    split = spread("fsdp")
    opt = split.optimizer([gw.muon(on=["*.up.weight", "*.down.weight"]), gw.adamw()])
    split.backward(opt, batch(0))

    # Where all fail alike, the process group stays in use.
    with unchanged(split.model), no_room_for_messages(on_all=True), pytest.raises(MemoryError):
        opt.step()
    failures.PATIENCE = 0.5
    kind = RuntimeError if dist.get_rank() else MemoryError
    with no_room_for_messages(on_all=False), pytest.raises(kind) as caught:
        opt.step()

    assert "rank 0 failed inside step() with MemoryError" in caught.value.__notes__[-1]
    assert opt.report.updates == 0


@pytest.mark.parametrize("nonfinite", ["skip", "ignore"])
@on_ranks(2)
def test_no_gather_comes_before_the_first_message(nonfinite):
    matrices = ["*.up.weight", "*.down.weight"]
    for chosen in (
        [gw.muon(on=matrices), gw.adamw()],
        [gw.sgd(0.1), gw.sparse(0.5, every=1, method="set", on=matrices)],
        [gw.lamb()],
    ):
        split = spread("fsdp")
        opt = split.optimizer(chosen, nonfinite=nonfinite)
        split.train(opt, [batch(0)])
        split.backward(opt, batch(1))

        with unchanged(split.model), raises(IndexError):
            opt.step(lambda: fail(IndexError))


@on_ranks(2)
def test_ctrl_c_on_one_rank():
    split = spread("ddp")
    opt = split.optimizer(recipe("sgd"))
    split.backward(opt, batch(1))

    def press(*_):
        if dist.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with opt.register_step_pre_hook(press), raises(KeyboardInterrupt):
        opt.step()
    signal.signal(signal.SIGINT, before)

    assert_goes_on(split, opt)


@on_ranks(2)
def test_what_fails_after_the_last_collective_sends_nothing():
    class Subclass(gw.Optimizer):
        def step(self, closure=None):
            return super().step(closure)

    split = spread("ddp")
    opt = Subclass(split.model, recipe("sgd"))
    split.backward(opt, batch(0))

    # Both `step` methods are wrapped, but only one may tell the others.
    with raises(IndexError):
        opt.step(lambda: fail(IndexError))
    only_here = nullcontext() if dist.get_rank() else pytest.raises(IndexError)
    with opt.register_step_post_hook(lambda *_: fail(IndexError)), only_here:
        opt.step()
    opt.zero_grad()
    split.train(opt, [batch(1)])

    train_with_torch(reference := make_model(), [batch(0), batch(1)], "sgd")
    assert_same_change(weights(split.model), reference.state_dict(), make_model().state_dict())


@in_layouts("ddp", "1f1b")
def test_flush_fails_on_one_rank(layout):
    split = spread(layout)
    opt = split.optimizer([gw.accumulate(3), recipe("sgd")])
    split.train(opt, [batch(0)])

    with unchanged(split.model), opt_swapped(opt), raises(gw.RecipeError):
        opt.flush()
    opt.flush()

    train_with_torch(reference := make_model(), [batch(0)], "sgd")
    assert_same_change(weights(split.model), reference.state_dict(), make_model().state_dict())


@pytest.mark.parametrize("in_closure", [False, pytest.param(True, marks=pytest.mark.waits)])
@in_layouts("ddp", "fsdp", "1f1b")
def test_unscale_fails_on_one_rank(layout, in_closure):
    split = spread(layout, tied=layout == "1f1b")
    opt = split.optimizer(recipe("sgd"))
    split.backward(opt, batch(1))
    if dist.get_rank() == 0:
        opt.param_groups[0]["lr"] = "fast"

    with raises(gw.RecipeError):
        opt.step(opt.unscale) if in_closure else opt.unscale()

    opt.param_groups[0]["lr"] = 0.1
    assert_goes_on(split, opt, tied=layout == "1f1b")


@on_ranks(2)
def test_a_tied_weights_gradient_is_unusable_on_one_stage():
    split = spread("1f1b", tied=True)
    opt = split.optimizer(recipe("sgd"))
    split.backward(opt, batch(1))
    if split.first:
        split.model.embed.weight.grad.data = torch.zeros(3, dtype=torch.float64)

    with raises(gw.RecipeError):
        opt.step()

    assert_goes_on(split, opt, tied=True)


@in_layouts("ddp", "fsdp", "pipeline_fsdp")
def test_the_constructor_fails_on_one_rank(layout):
    split, odd = spread(layout), dist.get_rank() == 0
    built = "cannot be built, as rank 0"

    for kind in KINDS:
        with raises(kind, built):
            split.optimizer([gw.sgd(lr=lambda _, kind=kind: fail(kind) or 0.1)])
    # After the ranks have compared their recipes.
    no_memory = mock.patch.object(Allocator, "_zeros", side_effect=MemoryError)
    with no_memory if odd else nullcontext(), raises(MemoryError, built):
        split.optimizer(recipe())
    with raises(gw.RecipeError, built):
        split.optimizer(recipe(), group="world" if odd else None)
    with raises(gw.RecipeError, built):
        gw.optim.AdamW(split.model, lr=-1 if odd else 0.1, **split.keywords)

    assert_goes_on(split, split.optimizer(recipe("sgd")))


@in_layouts("ddp", "fsdp")
def test_bad_parameters_on_one_rank(layout):
    split, odd = spread(layout), dist.get_rank() == 0
    # Shards name their ranks themselves, and plain tensors do not.
    keywords = {"group": mesh()} if layout == "ddp" else {}
    good = split.model.parameters

    def broken():
        yield from good()
        raise OSError

    cases = [
        (gw.RecipeError, [*good(), "bias"]),
        (gw.RecipeError, set(good())),
        (gw.RecipeError, [{"params": good()}, {"lr": 0.1}]),
        (OSError, broken()),
    ]
    for kind, bad in cases + [(gw.RecipeError, []), (gw.RecipeError, None)] * bool(keywords):
        with raises(kind, "cannot be built, as rank 0"):
            gw.optim.SGD(bad if odd else good(), **keywords)

    assert_goes_on(split, split.optimizer(recipe("sgd")))


@on_ranks(2)
def test_add_param_group_fails_on_one_rank():
    split, odd = spread("ddp"), dist.get_rank() == 0
    opt, new = split.optimizer(recipe("sgd")), ("new", nn.Parameter(torch.ones(2)))

    for bad in ([new], {"params": ["new"]}, {"params": [new], "lr": -1}):
        with raises(gw.RecipeError, "rank 0 refused it"):
            opt.add_param_group(bad if odd else {"params": [new]})

    assert len(opt.param_groups) == 1
    opt.add_param_group({"params": [new]})
    assert_goes_on(split, opt)


@on_ranks(2)
def test_ranks_that_come_to_hold_different_numbers_of_parameters():
    split = spread("ddp")
    opt = gw.optim.SGD(split.model, lr=0.1)
    split.backward(opt, batch(0))
    more = [nn.Parameter(torch.ones(2)) for _ in range(2)]

    opt.param_groups[0]["params"] += more[: dist.get_rank()]
    with unchanged(split.model), pytest.raises(gw.RecipeError, match="out of step"):
        opt.step()
    opt.param_groups[0]["params"] += more[dist.get_rank() :]
    with unchanged(split.model), raises(IndexError):
        opt.step(lambda: fail(IndexError))
    opt.step()

    reference = make_model()
    mean_loss(reference, batch(0)).backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    assert_same_change(weights(split.model), reference.state_dict(), make_model().state_dict())
