"""`into=teacher`."""

import copy
import math
import pickle
import warnings

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.averages.nets import Reference, assert_close, normed_net, run
from tests.models import (
    TiedNet,
    assert_identical,
    batch,
    flat,
    loss_on,
    make_net,
    through_disk,
)


def build(model, teacher, start=None, **options):
    average = gw.ema(0.8, start, buffers=True, into=teacher)
    return gw.Optimizer(model, [gw.adamw(0.05), average], **options)


def shares_memory(opt, model, teacher):
    pairs = zip(model.parameters(), teacher.parameters(), strict=True)
    return all(opt.state[ours]["ema"].data_ptr() == theirs.data_ptr() for ours, theirs in pairs)


def cast_like(state, module):
    return {name: state[name].to(value) for name, value in module.state_dict().items()}


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.slow_in_torch
def test_it_follows_averaged_model_in_its_own_memory(in_backward, backend, dtype, device):
    model, teacher = normed_net(dtype, device), normed_net(dtype, device, seed=1)
    opt = build(model, teacher, "weights", backend=backend, update_in_backward=in_backward)
    assert_identical(teacher.state_dict(), model.state_dict())
    assert shares_memory(opt, model, teacher)
    reference = Reference(model, 0.8, buffers=True)

    for step in range(4):
        loss = loss_on(model, batch(step))
        reference.before()
        opt.backward(loss)
        opt.step()
        opt.zero_grad()
        reference.after()
        assert_close(teacher.state_dict(), reference.state_dict())

    assert shares_memory(opt, model, teacher)
    assert_identical(opt.averaged_state_dict(), teacher.state_dict())


@pytest.mark.parametrize("arguments", [{"debias": True}, {"start": "zero"}], ids=str)
def test_it_holds_what_the_average_would_show_without_it(arguments):
    model, teacher = make_net(), make_net()
    averages = [gw.ema(0.8, **arguments, into=teacher, name="teacher"), gw.ema(0.8, **arguments)]
    opt = gw.Optimizer(model, [gw.sgd(0.1), averages])

    run(model, opt, 3)

    assert_close(teacher.state_dict(), opt.averaged_state_dict())
    assert not teacher.head.bias.equal(model.head.bias)


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float64, torch.channels_last], ids=str)
def test_a_teacher_of_another_type_or_layout_gets_a_copy_of_the_fp32_average(kind):
    model, teacher = normed_net(torch.float32), normed_net(torch.float32)
    teacher.to(kind) if isinstance(kind, torch.dtype) else teacher.to(memory_format=kind)
    opt, reference = build(model, teacher), Reference(model, 0.8, buffers=True)

    run(model, opt, 4, reference)

    assert_close(opt.averaged_state_dict(), reference.state_dict())
    assert_identical(teacher.state_dict(), cast_like(opt.averaged_state_dict(), teacher))


def test_an_fp32_teacher_holds_the_average_of_16_bit_weights(narrow):
    model, teacher = make_net(narrow), make_net(torch.float32)
    opt = gw.Optimizer(
        model, [gw.sgd(0.1), gw.ema(0.99, into=teacher), gw.ema(0.99, "weights", name="own")]
    )

    run(model, opt, 3)

    assert shares_memory(opt, model, teacher)
    assert_identical(flat(teacher), flat(opt.state[p]["own/ema"] for p in model.parameters()))


def test_complex_weights_are_averaged_as_pairs():
    model, teacher = (nn.Linear(3, 2, dtype=torch.complex128) for _ in range(2))
    opt = gw.Optimizer(model, [gw.sgd(0.1), gw.ema(0.5, "weights", into=teacher)])
    before = model.weight.clone()

    opt.backward(model.weight.abs().sum())
    opt.step()

    torch.testing.assert_close(teacher.weight, (before + model.weight) / 2)


def test_it_follows_a_teacher_that_is_cast_or_given_new_parameters():
    model, teacher = normed_net(), normed_net()
    opt, reference = build(model, teacher), Reference(model, 0.8, buffers=True)
    edits = [
        teacher.bfloat16,
        teacher.double,
        lambda: teacher.load_state_dict(normed_net(seed=1).state_dict(), assign=True),
        lambda: teacher.__setitem__(4, nn.Linear(36, 5).double()),
    ]
    run(model, opt, 1, reference)

    for step, edit in enumerate(edits, start=1):
        edit()
        run(model, opt, [step], reference)
        assert_identical(teacher.state_dict(), cast_like(opt.averaged_state_dict(), teacher))

    assert_close(teacher.state_dict(), reference.state_dict())
    assert shares_memory(opt, model, teacher)


def test_parameters_without_an_average_are_the_models():
    model, teacher = make_net(), make_net(seed=1)
    model.norm.requires_grad_(False)
    recipe = [
        gw.freeze("conv.bias"),
        gw.sgd(0.1),
        gw.ema(0.8, "weights", into=teacher, on=~gw.select("head.*")),
    ]
    opt = gw.Optimizer(model, recipe)
    model.load_state_dict({k: v + 0.1 for k, v in make_net(seed=2).state_dict().items()})

    run(model, opt, 2)
    assert_identical(teacher.state_dict(), opt.averaged_state_dict())
    opt.unfreeze("conv.bias")
    model.norm.requires_grad_(True)
    run(model, opt, 2)

    assert_identical(teacher.state_dict(), opt.averaged_state_dict())
    assert not teacher.norm.bias.equal(model.norm.bias)


def test_a_teacher_may_be_a_part_of_the_model_that_holds_it():
    model = nn.ModuleDict({"student": make_net(), "teacher": make_net().requires_grad_(False)})
    average = gw.ema(0.8, into=nn.ModuleDict({"student": model.teacher}), on="student.*")
    opt, reference = gw.Optimizer(model, [gw.sgd(0.1), average]), Reference(model.student, 0.8)

    run(model.student, opt, 3, reference)

    assert_close(model.teacher.state_dict(), reference.state_dict())


def test_a_skip_leaves_it_and_an_update_is_seen_by_autograd():
    model, teacher = make_net(), make_net().bfloat16()
    opt = gw.Optimizer(model, [gw.sgd(0.1), gw.ema(0.8, into=teacher)])
    opt.backward(loss_on(model, batch(0)) * math.nan)
    with pytest.warns(RuntimeWarning, match="skipped"):
        opt.step()
    opt.zero_grad()
    assert_identical(teacher.state_dict(), make_net().bfloat16().state_dict())

    run(model, opt, 1)
    teacher.double()
    run(model, opt, 2)
    pending = loss_on(teacher, batch(0))
    run(model, opt, 1)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


@pytest.mark.parametrize("stop", [0, 3])
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("way", ["state dict", "pickle", "deepcopy"])
def test_it_resumes_exactly_from_the_optimizer_alone(way, kind, stop):
    model, teacher = normed_net(torch.float32), normed_net(kind)
    opt = build(model, teacher)
    run(model, opt, stop)
    if way == "state dict":
        saved = opt.state_dict()
        twin, second = normed_net(torch.float32, seed=1), normed_net(kind, seed=2)
        other = build(twin, second)
        twin.load_state_dict(model.state_dict())
        other.load_state_dict(through_disk(saved))
    else:
        whole = model, teacher, opt
        twin, second, other = (
            pickle.loads(pickle.dumps(whole)) if way == "pickle" else copy.deepcopy(whole)
        )
    assert_identical(second.state_dict(), teacher.state_dict())

    run(model, opt, range(stop, 5))
    run(twin, other, range(stop, 5))

    assert_identical(second.state_dict(), teacher.state_dict())
    assert_identical(teacher.state_dict(), cast_like(opt.averaged_state_dict(), teacher))
    assert shares_memory(other, twin, second) == (kind is torch.float32)


def untied():
    teacher = TiedNet()
    teacher.lm_head.weight = nn.Parameter(torch.ones(11, 6))
    return teacher


@pytest.mark.parametrize(
    ("model", "teacher", "message"),
    [
        (
            lambda: nn.ModuleDict({"a": nn.Linear(2, 3, bias=False), "b": nn.PReLU()}),
            lambda: nn.ModuleDict({"a": nn.Linear(2, 4, bias=False), "c": nn.PReLU()}),
            r"a\.weight is \(3, 2\) in the model and \(4, 2\) in the teacher; "
            r"b\.weight is only in the model; c\.weight is only in the teacher$",
        ),
        (TiedNet, untied, r"embed\.weight is tied"),
        (
            lambda: nn.BatchNorm1d(3),
            lambda: nn.BatchNorm1d(3, track_running_stats=False),
            "the buffer running_mean is only in the model",
        ),
        (lambda: make_net().parameters(), make_net, "Give (it|the optimizer) the model"),
    ],
    ids=["names and shapes", "ties", "buffers", "no names"],
)
def test_a_teacher_that_differs_is_refused_with_the_difference(model, teacher, message):
    teacher = teacher()
    before = copy.deepcopy(teacher.state_dict())

    with pytest.raises(gw.RecipeError, match=message):
        build(model(), teacher)

    assert_identical(teacher.state_dict(), before)


def test_other_mistakes():
    model, teacher = make_net(), make_net()
    with pytest.raises(gw.RecipeError, match="one tensor in both"):
        build(model, model)
    with pytest.raises(gw.RecipeError, match=r"teacher's conv\.weight"):
        build(model, make_net(device="meta"))
    with pytest.raises(gw.RecipeError, match="same teacher"):
        gw.Optimizer(model, [gw.sgd(), [gw.ema(0.9, name=name, into=teacher) for name in "ab"]])
    opt = build(model, teacher)
    with pytest.raises(gw.RecipeError, match="more is only in the model"):
        opt.add_param_group({"params": [("more", nn.Parameter(torch.ones(1)))]})
    run(model, opt, 1)

    teacher.head = nn.Linear(19, 6)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(gw.RecipeError, match=r"head\.bias is \(5,\) in the model"):
        run(model, opt, 1)
    assert_identical(model.state_dict(), before)


def test_a_teacher_inside_the_model_is_neither_averaged_again_nor_shared():
    student, teacher = normed_net(), normed_net().requires_grad_(False)
    both, into = (
        nn.ModuleDict({"net": student, "teacher": teacher}),
        nn.ModuleDict({"net": teacher}),
    )
    taught = gw.ema(0.5, name="taught", buffers=True, into=into, on="net.*")
    opt = gw.Optimizer(both, [gw.adamw(0.05), gw.ema(0.9, buffers=True), taught])
    run(student, opt, 4)
    wanted = copy.deepcopy(teacher.state_dict())

    with warnings.catch_warnings(action="error"):
        with opt.averaged():
            assert_close(teacher.state_dict(), wanted)
        kept = opt.averaged_state_dict("taught")
    run(student, opt, 2)

    assert_close({name: kept[f"teacher.{name}"] for name in wanted}, wanted)
