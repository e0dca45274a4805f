"""Code that fails inside `step`, `load_state_dict` or `averaged`, the user's or the system's."""

import warnings

import pytest
import torch

import gradweld as gw
from gradweld.compiler.lower.llvm import jit
from gradweld.interop.tensors.arena import Arena
from tests.models import (
    assert_identical,
    make_net,
    make_parameters,
    set_gradients,
    snapshot,
    through_disk,
    train,
    unchanged,
)


class Injected(MemoryError):
    pass


def fail(*_, **__):
    raise Injected


def fail_at(monkeypatch, owner, name, call):
    """Makes the `call`-th call of a function fail, counting from 0."""
    function, calls = getattr(owner, name), iter(range(10**6))
    monkeypatch.setattr(
        owner, name, lambda *a, **k: (fail if next(calls) == call else function)(*a, **k)
    )


def each_failure(owner, name, prepare, action):
    """Fails each call in turn, until none is left. A retry must give the unbroken result."""
    model, opt = prepare()
    action(opt)
    expected = snapshot(model, opt)
    for call in range(100):
        model, opt = prepare()
        before = snapshot(model, opt)
        with pytest.MonkeyPatch.context() as monkeypatch:
            fail_at(monkeypatch, owner, name, call)
            try:
                action(opt)
            except Injected:
                assert_identical(snapshot(model, opt), before)
            else:
                assert call, f"{name} is never called"
                return
        action(opt)
        assert_identical(snapshot(model, opt), expected)
    pytest.fail(f"{name} is called without end")


def ready_to_step():
    parameters = make_parameters([(4, 20), (3,), (20, 4)])
    # Several kernels, of which the constraint's runs after the write; and a function in torch.
    recipe = [gw.clip_norm(1.0), gw.muon(on="p2"), gw.adamw(), gw.max_norm(1.0), gw.ema(0.9)]
    opt = gw.Optimizer(parameters, recipe, backend="llvm")
    set_gradients(parameters, 0)
    parameters["p0"].grad = parameters["p0"].grad.T.contiguous().T
    return parameters, opt


@pytest.mark.parametrize(
    ("owner", "name"),
    [(jit, "compile"), (torch, "empty_strided"), (torch, "addmm")],
    ids=["a compile", "a temporary", "a matrix product"],
)
def test_a_step_that_fails_has_changed_nothing_and_can_be_retried(owner, name):
    each_failure(owner, name, ready_to_step, lambda opt: opt.step())


@pytest.mark.parametrize("source", ["gradweld", "torch, before its first step"])
def test_a_load_that_runs_out_of_memory_has_changed_nothing(source):
    def prepare(steps=2):
        parameters = make_parameters([(3,), (4,)])
        opt = gw.Optimizer(parameters, [gw.adamw()])
        for seed in range(steps):
            set_gradients(parameters, seed)
            opt.step()
        return parameters, opt

    parameters, opt = prepare(steps=1)
    saved = (opt if source == "gradweld" else torch.optim.AdamW(parameters.values())).state_dict()

    each_failure(Arena, "zeros", prepare, lambda opt: opt.load_state_dict(saved))


def test_a_load_for_a_weight_that_can_no_longer_be_trained_changes_nothing():
    model = make_net()
    opt = gw.Optimizer(model, [gw.adamw()])
    saved = through_disk(opt.state_dict())
    train(model, opt, 1)
    model.head.bias.data = model.head.bias.data.cdouble()

    with unchanged(model, opt), pytest.raises(gw.CheckpointError, match=r"head\.bias is complex"):
        opt.load_state_dict(saved)
    assert opt.param_groups[0]["gradweld"]["updates"] == 1


def test_a_load_whose_warning_is_an_error_changes_nothing():
    model = make_net()
    saved = gw.Optimizer(model, [gw.adamw(lr=0.5)]).state_dict()
    opt = gw.Optimizer(model, [gw.adamw()])
    train(model, opt, 1)

    with warnings.catch_warnings(action="error"), unchanged(model, opt), pytest.raises(UserWarning):
        opt.load_state_dict(saved)


def test_averaged_without_room_for_the_live_weights_changes_nothing():
    def prepare():
        parameters, opt = ready_to_step()
        opt.step()
        return parameters, opt

    def evaluate(opt):
        with opt.averaged():
            pass

    each_failure(torch.Tensor, "clone", prepare, evaluate)


@pytest.mark.parametrize("place", ["clip", "rule", "average"])
def test_a_schedule_that_raises_leaves_the_window_open_for_another_try(place):
    broken = set()

    def run(trouble):
        def schedule(name, value):
            return lambda n: fail() if name in broken else value

        model = make_net()
        recipe = [
            gw.clip_norm(schedule("clip", 0.5)),
            gw.adamw(lr=schedule("rule", 0.1)),
            gw.ema(schedule("average", 0.9)),
        ]
        opt = gw.Optimizer(model, recipe)
        train(model, opt, 1)
        opt.backward(model.head.weight.square().sum(), weight=3)
        if trouble:
            broken.add(place)
            with unchanged(model, opt), pytest.raises(Injected):
                opt.step()
            broken.clear()
        opt.step()
        return snapshot(model, opt)

    assert_identical(run(trouble=True), run(trouble=False))


@pytest.mark.parametrize(
    "recipe",
    [
        lambda call: [gw.adamw(), gw.sparse(0.5, every=1, callback=call)],
        lambda call: [gw.monitor(to=call, every=1), gw.adamw()],
    ],
    ids=["sparse", "monitor"],
)
def test_a_callback_that_raises_comes_after_the_whole_step(recipe):
    def run(callback):
        parameters = make_parameters([(4, 6), (6, 4)])
        opt = gw.Optimizer(parameters, recipe(callback))
        for seed in range(2):
            set_gradients(parameters, seed)
            if callback is fail:
                with pytest.raises(Injected):
                    opt.step()
            else:
                opt.step()
        return snapshot(parameters, opt)

    assert_identical(run(fail), run(lambda *_: None))


def test_a_closure_or_a_hook_that_raises_comes_before_the_step():
    parameters, opt = ready_to_step()

    with unchanged(parameters, opt), pytest.raises(Injected):
        opt.step(fail)
    opt.register_step_pre_hook(fail)
    with unchanged(parameters, opt), pytest.raises(Injected):
        opt.step()
