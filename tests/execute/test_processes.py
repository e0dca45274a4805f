"""Forked children, state in shared memory, and queues that move it there."""

import os
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import gradweld as gw
from gradweld.engine.observer import Observer
from tests.models import assert_same_change, flat, make_parameters, set_gradients
from tests.processes import run_script

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.mark.sampled
@pytest.mark.parametrize("imported", ["before the fork", "after the fork"])
def test_a_child_steps_though_the_parent_has_used_torchs_threads(imported):
    script = """
        import os, signal, sys, torch

        def build(kind, **options):
            # Each is too small for torch's threads, and together they are large enough for ours.
            params = [torch.nn.Parameter(torch.zeros(10_000)) for _ in range(30)]
            for p in params:
                p.grad = torch.ones_like(p)
            return kind(params, lr=1.0, momentum=0.5, **options), params

        torch.set_num_threads(2)
        torch.ones(10**6).exp_()
        built = []
        if sys.argv[1] == "before the fork":
            import gradweld as gw
        if not (child := os.fork()):
            signal.alarm(60)
            import gradweld as gw

            built = [build(gw.optim.SGD, backend=name) for name in ("llvm", "torch")]
            for opt, params in [build(torch.optim.SGD), *built]:
                opt.step()
                print(*{value for p in params for value in p.tolist()}, flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

        import gradweld as gw

        opt, params = build(gw.optim.SGD, backend="torch")
        opt.step()
        if not (child := os.fork()):
            signal.alarm(60)
            opt.step()
            print(*{value for p in params for value in p.tolist()}, flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """

    assert run_script(script, imported).split() == ["-1.0", "-1.0", "-1.0", "-2.5"]


def test_hogwild_gives_torchs_weights_state_and_counters():
    script = """
        import torch, torch.multiprocessing as mp, gradweld as gw
        from tests.models import make_parameters, set_gradients

        def train(params, opt, seeds):
            for seed in seeds:
                set_gradients(params, seed)
                opt.step()

        def run(optim, name, share, **values):
            params = list(make_parameters([(3, 4), (5,)]).values())
            opt = getattr(optim, name)(params, lr=0.1, **values)
            train(params, opt, [0])
            for p in params:
                p.share_memory_()
            share(opt)
            for seeds in [1, 2], [3]:
                child = mp.get_context("fork").Process(target=train, args=(params, opt, seeds))
                child.start()
                child.join()
                assert child.exitcode == 0
                train(params, opt, [9])
            states = opt.state_dict()["state"].values()
            return params, [{key: value.double() for key, value in s.items()} for s in states]

        def every_tensor(opt):
            for state in opt.state.values():
                for value in state.values():
                    value.share_memory_()

        def first_parameter(opt):
            for value in next(iter(opt.state.values())).values():
                value.share_memory_()

        torch.set_num_threads(1)
        for name, share, values in [
            ("Adam", every_tensor, {}),
            ("Adam", first_parameter, {}),
            ("Adagrad", every_tensor, {"lr_decay": 0.5}),
            ("Adagrad", lambda opt: opt.share_memory(), {"lr_decay": 0.5}),
        ]:
            ours, theirs = (run(optim, name, share, **values) for optim in (gw.optim, torch.optim))
            torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=0)
            print(*(int(state["step"]) for state in ours[1]))
    """

    # torch's `share_memory()` shares the sums alone.
    assert run_script(script).splitlines() == ["6 6", "6 3", "6 6", "3 3"]


def test_an_optimizer_that_is_sent_to_a_spawned_process_shares_its_state():
    start, found = make_parameters([(3, 4)]), []
    for kind in gw.optim.NAdam, torch.optim.NAdam:
        params = list(make_parameters([(3, 4)]).values())
        opt = kind(params)
        set_gradients(params, 0)
        opt.step()
        twins = [(params, opt), pickle.loads(ForkingPickler.dumps((params, opt)))]
        for seed, (model, each) in enumerate(twins * 2, 1):
            set_gradients(model, seed)
            each.step()
        assert opt.state[params[0]]["step"] == 5
        found.append(params)

    # torch keeps NAdam's product of momenta in fp32.
    assert_same_change(*found, flat(start), 1e-6)


def test_a_state_dict_does_not_move_unused_state_out_of_shared_memory():
    p = torch.nn.Parameter(torch.zeros(3))
    opt, p.grad = gw.optim.Adagrad([p]), torch.full((3,), 2.0)
    opt.share_memory()
    saved = opt.state_dict()

    opt.step()

    assert opt.state[p]["sum"].is_shared()
    assert saved["state"][0]["sum"].tolist() == [4, 4, 4]


def before_next_write(opt, action):
    """Runs it between the step's reading of the counters and its write."""

    class Once(Observer):
        def measured(self, call):
            opt._engine.observers.remove(self)
            action()

    opt._engine.observers.append(Once())


def test_a_shared_counter_keeps_a_step_that_another_process_makes_meanwhile():
    p = torch.nn.Parameter(torch.zeros(3))
    opt = gw.Optimizer([p], [gw.adam()])
    step, p.grad = opt.state[p]["step"].share_memory_(), torch.ones(3)
    before_next_write(opt, lambda: step.add_(10))

    opt.step()

    assert opt.state[p]["step"] is step
    assert step == 11


@pytest.mark.parametrize("moved", ["weight", "gradient", "exp_avg", "step"])
def test_a_move_to_shared_memory_waits_for_the_write(moved):
    start, ours, theirs = (make_parameters([(3, 4), (5,)]) for _ in range(3))
    opt, reference = gw.Optimizer(ours, [gw.adam()]), torch.optim.Adam(theirs.values())
    set_gradients(ours, 0)
    p = ours["p0"]
    tensor = {"weight": p, "gradient": p.grad, **opt.state[p]}[moved]
    mover = threading.Thread(target=tensor.share_memory_)

    def before_the_write():
        mover.start()
        mover.join(0.1)
        assert not tensor.is_shared()

    before_next_write(opt, before_the_write)
    for seed in range(3):
        set_gradients(theirs, seed)
        reference.step()
        opt.step()
        mover.join()
        set_gradients(ours, seed + 1)

    assert tensor.is_shared()
    assert [state["step"] for state in opt.state.values()] == [3, 3]
    assert_same_change(ours, theirs, flat(start))


def test_a_callback_may_wait_for_another_thread_to_share_the_weights():
    p = torch.nn.Parameter(torch.randn(4, 4))

    def send(*_, **__):
        (mover := threading.Thread(target=p.share_memory_, daemon=True)).start()
        mover.join(10)
        assert p.is_shared()

    opt = gw.Optimizer({"w": p}, [gw.sgd(0.1), gw.sparse(0.5, every=1, callback=send)])
    for _ in range(2):
        p.grad = torch.ones_like(p)
        opt.step()

    assert p.is_shared()


def test_state_and_weights_go_through_a_queue_while_training_goes_on():
    script = """
        import torch, torch.multiprocessing as mp, gradweld as gw

        def trained(queue, **options):
            torch.manual_seed(0)
            params = [torch.nn.Parameter(torch.randn(300_000)) for _ in range(6)]
            opt = gw.optim.Adam(params, **options)
            for step in range(12):
                sum(p.square().sum() for p in params).backward()
                if queue and step == 2:
                    queue.put((opt.state_dict(), list(opt.state.values()), params))
                opt.step()
                opt.zero_grad()
            return params, opt.state_dict()["state"]

        torch.set_num_threads(1)
        wanted, queue = trained(None), mp.Queue()
        for _ in range(6):
            found = trained(queue)
            assert len(queue.get(timeout=60)[0]["state"]) == 6
            torch.testing.assert_close(found, wanted, rtol=0, atol=0)
        print("same")
    """

    assert run_script(script) == "same\n"
