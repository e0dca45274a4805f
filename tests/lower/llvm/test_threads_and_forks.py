"""Other threads and processes beside a step. The tensors are large enough to be shared out."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradweld as gw
from gradweld.compiler.lower.llvm import threads
from tests.models import assert_identical, make_parameters, set_gradients, snapshot
from tests.processes import run_script
from tests.recipes import RECIPES


def trained(name="clip_adamw_ema", counts=(2, 2, 2), before_step=lambda: None):
    parameters = make_parameters([(300, 250), (70_001,)], torch.float32)
    opt = gw.Optimizer(parameters, RECIPES[name](), backend="llvm")
    for seed, count in enumerate(counts):
        torch.set_num_threads(count)
        set_gradients(parameters, seed)
        before_step()
        opt.step()
    return snapshot(parameters, opt)


@pytest.fixture(params=["openmp", "thread pool"])
def _launcher(request, monkeypatch):
    if request.param == "thread pool":
        monkeypatch.setattr(threads, "openmp", lambda: None)


@pytest.mark.usefixtures("_launcher")
def test_the_thread_count_may_change_between_steps():
    assert_identical(trained(counts=(1, 3, 2, 1, 5)), trained(counts=[1] * 5))


@pytest.mark.usefixtures("_launcher")
@pytest.mark.parametrize("names", [["clip_adamw_ema"] * 2, ["user_written", "adafactor"]])
def test_two_optimizers_are_built_and_stepped_in_two_threads(names):
    together, interval = threading.Barrier(2, timeout=60), sys.getswitchinterval()
    # So that the threads also take turns in the middle of tracing and planning.
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            found = list(pool.map(lambda name: trained(name, [2] * 5, together.wait), names))
    finally:
        sys.setswitchinterval(interval)

    assert_identical(found, [trained(name, [1] * 5) for name in names])


def test_the_thread_pool_shares_out_the_work_and_is_waited_for(monkeypatch):
    monkeypatch.setattr(threads, "openmp", lambda: None)
    together, finished = threading.Barrier(3, timeout=60), set()

    class Kernel:
        def function(self, job):
            together.wait()
            if threading.current_thread().name.startswith("gradweld"):
                threading.Event().wait(0.05)
            finished.add(threading.get_ident())

    threads.run(Kernel(), 0, 3)

    assert len(finished) == 3


def test_a_thread_that_cannot_start_is_done_without_and_never_runs_late(monkeypatch):
    queued = []

    class Exhausted:
        def submit(self, *task):
            queued.append(task)
            raise RuntimeError("can't start new thread")

    expected = trained(counts=[1] * 3)
    monkeypatch.setattr(threads, "openmp", lambda: None)
    monkeypatch.setattr(threads, "_thread_pool", Exhausted)

    assert_identical(trained(), expected)
    assert queued
    for function, future, _, job in queued:
        function(future, None, job)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_loaders_a_step_in_a_child_and_a_step_at_exit():
    script = """
        import atexit, os, signal, torch, gradweld as gw
        from torch.utils.data import DataLoader
        from gradweld.compiler.lower.llvm import threads

        torch.set_num_threads(2)
        p = torch.nn.Parameter(torch.zeros(200_000))
        p.grad = torch.ones_like(p)
        opt = gw.Optimizer([p], [gw.sgd(lr=1.0)], backend="llvm")

        def step(where):
            opt.step()
            # In numpy, since torch's own threads hang in a forked child.
            print(where, *set(p.detach().numpy().tolist()), flush=True)

        step("parent")
        for _ in DataLoader(range(2), num_workers=1, multiprocessing_context="fork"):
            step("loader")
        for _ in range(2):
            if not (child := os.fork()):
                signal.alarm(60)
                step("child")
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            threads.openmp = lambda: None
            step("pool")
        atexit.register(step, "exit")
    """

    assert run_script(script).splitlines() == [
        "parent -1.0",
        "loader -2.0",
        "loader -3.0",
        "child -4.0",
        "pool -4.0",
        "child -5.0",
        "pool -5.0",
        "exit -6.0",
    ]
