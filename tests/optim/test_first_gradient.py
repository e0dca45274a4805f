"""A drop-in's parameter gets its state with its first gradient, and that costs no new program."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import gradweld as gw
from tests.models import assert_identical, through_disk
from tests.optim import pairs
from tests.optim.pairs import both, build, classes, listed, step, steps, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.distributed is|TypedStorage)")

EXPERTS = 4


def train_expert(opt, number):
    step(opt, number, idle=set(range(EXPERTS)) - {number})


def with_state(opt):
    return [p in opt.state for p in listed(opt)], list(opt.state_dict()["state"])


@pytest.mark.parametrize("name", pairs.NAMES)
def test_the_parameters_with_state_are_torchs(name):
    ours, theirs = map(build, classes(name))
    assert with_state(ours) == with_state(theirs)

    for number in 0, 2, 2, 3:
        train_expert(ours, number)
        train_expert(theirs, number)

        assert with_state(ours) == with_state(theirs)
        pairs.assert_alike(ours, theirs)


def test_nothing_is_allocated_before_the_first_gradient():
    opt = gw.optim.Adam(weights())
    opt.load_state_dict(opt.state_dict())
    opt.step()

    assert not any(param.state for param in opt._engine.table.params)


@pytest.mark.parametrize("duplicate", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_new_experts_gradient_needs_no_new_program(duplicate):
    train_expert(opt := duplicate(gw.optim.Adam(weights())), 0)
    prepared = dict(opt._engine.executors.kept)

    for number in range(1, EXPERTS):
        train_expert(opt, number)

    assert prepared
    assert opt._engine.executors.kept == prepared


def test_nor_does_a_wrapper_that_makes_the_entry_first():
    train_expert(opt := gw.optim.Adam(weights()), 0)
    prepared = dict(opt._engine.executors.kept)
    entry = opt.state[listed(opt)[1]]
    entry["old_p"] = 3
    assert opt.state_dict()["state"][1] == {"old_p": 3}

    train_expert(opt, 1)

    assert entry.keys() == {"old_p", "step", "exp_avg", "exp_avg_sq"}
    assert opt._engine.executors.kept == prepared


def test_state_that_is_given_before_the_first_gradient_is_used():
    def run(cls):
        train_expert(opt := cls(weights()), 0)
        p = listed(opt)[1]
        opt.state[p].update(step=torch.tensor(3.0), exp_avg=p.detach() + 1, exp_avg_sq=p.data**2)
        return steps(opt, 2)

    both("Adam", run)


@pytest.mark.parametrize("name", sorted({*pairs.NAMES} - {"Adagrad"}))
def test_a_parameter_is_resized_while_others_train(name):
    def run(cls):
        train_expert(opt := build(cls), 0)
        listed(opt)[1].data = pairs.values((7, 3), 5)
        return steps(opt, 2)

    both(name, run)


def test_two_optimizers_on_one_state_see_each_others_new_entries():
    def run(cls):
        first = cls(weights(), lr=0.01)
        second = cls(listed(first), lr=0.03)
        second.state = first.state
        for number in range(EXPERTS):
            train_expert(first, number)
            train_expert(second, number)
        return first

    both("Adam", run)


def test_explain_covers_parameters_without_a_gradient_and_shows_no_state():
    opt = gw.optim.Adam(weights())

    text = opt.explain()

    assert not opt.state
    assert text == steps(opt, 1).explain()


def on_a_model(name, **options):
    model = nn.ParameterList(weights())
    return model, build(getattr(gw.optim, name), model.parameters(), **options)


@pytest.mark.parametrize("name", pairs.NAMES)
@pytest.mark.parametrize("flat", [False, True], ids=["nested", "flat"])
def test_a_distributed_checkpoint_resumes_a_run_with_an_unused_parameter(name, flat, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    (model, opt), (twin, resumed), (_, unbroken) = (on_a_model(name) for _ in range(3))
    for each in opt, unbroken:
        step(each, 0, idle=[1])
    dcp.save(get_optimizer_state_dict(model, opt, options=options), checkpoint_id=tmp_path)

    saved = get_optimizer_state_dict(twin, resumed, options=options)
    dcp.load(saved, checkpoint_id=tmp_path)
    set_optimizer_state_dict(twin, resumed, saved, options=options)
    twin.load_state_dict(model.state_dict())

    expected = listed(steps(unbroken, [1, 2]))
    assert_identical([listed(steps(each, [1, 2])) for each in (opt, resumed)], [expected] * 2)


@pytest.mark.parametrize("options", [{}, {"loss_scale": "dynamic"}, {"lr": lambda _: 0.1}])
def test_a_distributed_checkpoint_makes_no_step_on_a_new_drop_in(options):
    model, opt = on_a_model("AdamW", **options)

    saved = get_optimizer_state_dict(model, opt)["state"]

    assert [state["step"] for state in saved.values()] == [0] * EXPERTS
    assert opt.report.updates == 0
    assert_identical(listed(opt), weights())


def test_the_optimizer_itself_may_be_handed_to_a_distributed_checkpoint(tmp_path):
    opt, resumed = steps(gw.optim.Adam(weights()), 2), gw.optim.Adam(weights())
    dcp.save({"optimizer": opt}, checkpoint_id=tmp_path)

    dcp.load({"optimizer": resumed}, checkpoint_id=tmp_path)

    assert_identical(through_disk(resumed.state_dict()["state"]), opt.state_dict()["state"])


def test_an_update_in_the_backward_pass_gives_state_too():
    def run(cls, **options):
        opt = cls(weights(), **options)
        for used in [0, 1], [1, 3], [0, 2, 3]:
            sum(listed(opt)[i].square().sum() for i in used).backward()
            opt.step()
            opt.zero_grad()
        return opt

    pairs.assert_alike(run(gw.optim.Adam, update_in_backward=True), run(torch.optim.Adam))
