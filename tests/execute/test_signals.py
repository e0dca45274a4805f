"""Real signals, sent to this process at chosen moments. All is wholly before or wholly after."""

import signal
import sys
import threading
from contextlib import contextmanager

import pytest
import torch

import gradweld as gw
from gradweld.runtime.execute.native import Stretch
from tests.models import (
    assert_identical,
    flat,
    make_parameters,
    set_gradients,
    snapshot,
    through_disk,
    unchanged,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


@contextmanager
def handled(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


def interrupted(action, moment):
    """Runs `action` with Ctrl-C at the `moment`-th call in gradweld. Gives the number of calls.

    These are the moments at which Python runs handlers: a function begins, or one in C returns.
    """
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        if event in ("call", "c_return") and "gradweld" in frame.f_globals.get("__name__", ""):
            # An exception in a generator that is being closed would only be printed.
            if frame.f_code.co_name != "<genexpr>":
                calls += 1
                if calls == moment:
                    signal.raise_signal(signal.SIGINT)

    caught = False
    with handled(signal.SIGINT, signal.default_int_handler):
        sys.setprofile(count)
        try:
            action()
        except KeyboardInterrupt:
            caught = True
        finally:
            sys.setprofile(None)
    assert caught == (0 < moment <= calls), "the interrupt was lost"
    return calls


def build(backend="llvm"):
    parameters = make_parameters([(4, 20), (3,)])
    recipe = [
        gw.clip_norm(1.0),
        gw.adafactor(lr=lambda n: 0.1 / (n + 1), on="p0"),
        gw.adamw(lr=0.1),
        gw.max_norm(4.0),
        gw.ema(0.9),
    ]
    opt = gw.Optimizer(parameters, recipe, backend=backend)
    set_gradients(parameters, 0)
    opt.step()
    return parameters, opt


def contents(parameters, opt):
    # A group's scheduled rate may already be that of the update which was interrupted.
    return snapshot(parameters, opt) | {"lr": None}


@pytest.fixture(params=[20, pytest.param(1500, marks=pytest.mark.slow)])
def moments(request):
    return lambda calls: range(calls, 0, -max(calls // request.param, 1))


def test_ctrl_c_at_any_moment_of_a_step(moments, backend):
    (parameters, opt), (reference, reference_opt) = build(backend), build(backend)
    calls = interrupted(opt.step, 0)
    reference_opt.step()
    outcomes = set()

    for moment in moments(calls):
        interrupted(opt.step, moment)
        done = opt.report.updates > reference_opt.report.updates
        if done:
            reference_opt.step()
        assert_identical(contents(parameters, opt), contents(reference, reference_opt))
        outcomes.add(done)

    assert outcomes == {False, True}


def test_ctrl_c_at_any_moment_of_a_load(moments):
    _, opt = build()
    saved = [through_disk(opt.state_dict())]
    opt.step()
    saved.append(through_disk(opt.state_dict()))
    calls = interrupted(lambda: opt.load_state_dict(saved[1]), 0)
    outcomes = set()

    for moment in moments(calls):
        before = opt.report.updates
        interrupted(lambda: opt.load_state_dict(saved[2 - opt.report.updates]), moment)
        assert_identical(opt.state_dict(), saved[opt.report.updates - 1])
        outcomes.add(opt.report.updates != before)

    assert outcomes == {False, True}


def test_ctrl_c_at_any_moment_of_averaged(moments):
    parameters, opt = build()
    average = flat(opt.averaged_state_dict())

    def evaluate():
        with opt.averaged():
            assert flat(parameters).equal(average)

    for moment in moments(interrupted(evaluate, 0)):
        with unchanged(parameters, opt):
            interrupted(evaluate, moment)
    opt.step()


def signal_after_the_kernels(monkeypatch, number):
    """Once, when the weights are written and the counters are not yet."""
    run = Stretch.__call__

    def run_and_signal(stretch):
        monkeypatch.setattr(Stretch, "__call__", run)
        run(stretch)
        signal.raise_signal(number)

    monkeypatch.setattr(Stretch, "__call__", run_and_signal)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2"])
def test_a_handler_that_saves_a_checkpoint_sees_the_whole_step(name, monkeypatch):
    parameters = make_parameters([(5,)])
    opt = gw.Optimizer(parameters, [gw.adamw()], backend="llvm")
    set_gradients(parameters, 0)
    number, saved = getattr(signal, name), []
    signal_after_the_kernels(monkeypatch, number)

    with handled(number, lambda *_: saved.append(through_disk(opt.state_dict()))):
        opt.step()

    assert_identical(saved, [opt.state_dict()])


def test_ctrl_c_from_another_thread_while_the_kernel_writes():
    p = torch.nn.Parameter(torch.zeros(4_000_000))
    p.grad = torch.ones_like(p)
    opt = gw.Optimizer([p], [gw.sgd(lr=1.0)], backend="llvm")
    values, main = p.detach().numpy(), threading.get_ident()

    def press_once_written():
        while not values[0] and not stop.is_set():
            pass
        signal.pthread_kill(main, signal.SIGINT)

    def step_and_wait():
        watcher.start()
        try:
            opt.step()
        finally:
            stop.set()
            watcher.join()

    stop, watcher = threading.Event(), threading.Thread(target=press_once_written)
    with handled(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        step_and_wait()

    assert (values == -1).all()
    assert (opt.report.updates, opt.state[p]["step"]) == (1, 1)


def test_ctrl_c_in_a_backward_pass_that_updates_leaves_each_weight_whole(monkeypatch):
    parameters, reference = (make_parameters([(5,), (6,)]) for _ in range(2))
    opt = gw.Optimizer(parameters, [gw.adamw()], update_in_backward=True, backend="llvm")
    signal_after_the_kernels(monkeypatch, signal.SIGINT)

    with handled(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        opt.backward(sum(p.sum() for p in parameters.values()))
    opt.step()

    moved = [not parameters[name].equal(reference[name]) for name in parameters]
    assert sorted(moved) == [False, True]
    assert [opt.state[p]["step"] == 1 for p in parameters.values()] == moved
