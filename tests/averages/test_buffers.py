"""`buffers=True`."""

import copy
import math
import pickle

import pytest
import torch

import gradweld as gw
from tests.averages.nets import Reference, assert_close, normed_net, run
from tests.models import assert_identical, batch, loss_on, through_disk


def build(model, *first, **options):
    return gw.Optimizer(
        model, [*first, gw.sgd(0.1), gw.ema(0.8, "weights", buffers=True)], **options
    )


@pytest.mark.parametrize("first", [[], [gw.accumulate(2)]], ids=["plain", "accumulate"])
@pytest.mark.slow_in_torch
def test_it_follows_averaged_model(first, backend, dtype, device):
    model = normed_net(dtype, device)
    opt, reference = build(model, first, backend=backend), Reference(model, 0.8, buffers=True)

    run(model, opt, len(first))
    run(model, opt, range(len(first), 6), reference)

    live = copy.deepcopy(model.state_dict())
    assert_close(opt.averaged_state_dict(), reference.state_dict())
    with opt.averaged():
        assert_close(model.state_dict(), reference.state_dict())
        # In training mode, this changes the statistics.
        loss_on(model, batch(9))
    assert_identical(model.state_dict(), live)


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (gw.ema, {"decay": lambda n: 0.9 - 0.5 / (n + 1), "debias": True}),
        (gw.ema, {"decay": 0.7, "start": "zero"}),
        (gw.power_ema, {"width": 0.2}),
        (gw.ema, {"decay": 0.9}),
    ],
    ids=["debias", "zero", "power", "default"],
)
def test_a_buffer_that_mirrors_a_weight_gets_that_weights_average(make, arguments):
    model = normed_net()
    model.register_buffer("mirror", model[4].weight.detach())
    opt = gw.Optimizer(model, [gw.sgd(0.1), make(**arguments, buffers=True)])

    run(model, opt, 5)

    found = opt.averaged_state_dict()
    assert not torch.allclose(found["mirror"], model.mirror)
    torch.testing.assert_close(found["mirror"], found["4.weight"], rtol=0, atol=1e-14)


def test_the_statistics_of_a_bad_batch_never_enter(backend, device):
    model = normed_net(device=device)
    model.register_buffer("mask", torch.tensor([0, -math.inf], device=device))
    opt = build(model, backend=backend)
    run(model, opt, 3)
    before, (images, labels) = opt.averaged_state_dict(), batch(3)

    opt.backward(loss_on(model, (images * math.nan, labels)))
    with pytest.warns(RuntimeWarning, match="skipped"):
        opt.step()
    opt.zero_grad()
    assert_identical(opt.averaged_state_dict(), before)
    run(model, opt, 1)

    assert model[1].running_mean.isnan().all()
    for name in "1.running_mean", "mask":
        assert_identical(opt.averaged_state_dict()[name], before[name])


def test_16_bit_statistics_are_averaged_in_fp32():
    model = normed_net(torch.bfloat16)
    opt = gw.Optimizer(model, [gw.sgd(0.1), gw.ema(0.999, "weights", buffers=True)])
    seen = []
    for step in range(4):
        run(model, opt, [step])
        seen.append(model[1].running_var.double())

    wanted = seen[0]
    for value in seen[1:]:
        wanted = wanted.lerp(value, 0.001)
    found = opt.state[model[4].bias]["averaged_buffers/1.running_var"]
    assert opt.averaged_state_dict()["1.running_var"].dtype is torch.bfloat16
    torch.testing.assert_close(found.double() - seen[0], wanted - seen[0], rtol=1e-3, atol=0)


def test_it_follows_buffers_that_are_replaced_cast_or_resized():
    model = normed_net(torch.float32)
    model.register_buffer("seen", torch.zeros(1))
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    opt = gw.Optimizer(model, [gw.sgd(0.1), gw.ema(0.5, "weights", buffers=True)])

    for step, value in enumerate([[4.0], [8.0], [2.0], [1.0, 3.0]]):
        model.seen, model.cache = torch.tensor(value), torch.ones(step)
        run(model.double() if step == 2 else model, opt, 1)
        assert opt.averaged_state_dict()["seen"].tolist() == [[4], [6], [4], [1, 3]][step]


def test_on_selects_buffers_too():
    model = torch.nn.ModuleDict({"a": normed_net(), "b": normed_net()})
    opt = gw.Optimizer(model, [gw.sgd(0.1), gw.ema(0.5, buffers=True, on="a.*")])
    for step in range(2):
        opt.backward(loss_on(model.a, batch(step)) + loss_on(model.b, batch(step)))
        opt.step()
        opt.zero_grad()

    found = opt.averaged_state_dict()

    assert found["b.1.running_mean"].equal(model.b[1].running_mean)
    assert not found["a.1.running_mean"].equal(model.a[1].running_mean)


@pytest.mark.parametrize("stop", [0, 3])
@pytest.mark.parametrize("way", ["state dict", "pickle", "deepcopy"])
def test_it_resumes_exactly(way, stop):
    model = normed_net()
    opt = build(model)
    run(model, opt, stop)
    if way == "state dict":
        other = build(twin := normed_net(seed=1))
        twin.load_state_dict(model.state_dict())
        other.load_state_dict(through_disk(opt.state_dict()))
    else:
        pair = model, opt
        twin, other = pickle.loads(pickle.dumps(pair)) if way == "pickle" else copy.deepcopy(pair)

    run(model, opt, range(stop, 6))
    run(twin, other, range(stop, 6))

    assert_identical(other.averaged_state_dict(), opt.averaged_state_dict())


def test_a_checkpoint_with_other_buffers_is_refused_unless_strict_is_off():
    model = normed_net()
    opt, plain = build(model), gw.Optimizer(model, [gw.sgd(0.1), gw.ema(0.8, buffers=False)])
    run(model, opt, 2)

    with pytest.raises(gw.CheckpointError, match=r"1\.running_mean has no place"):
        plain.load_state_dict(opt.state_dict())
    assert (
        "4.bias: averaged_buffers/1.running_mean"
        in plain.load_state_dict(opt.state_dict(), False).dropped
    )
    with pytest.raises(gw.CheckpointError, match=r"1\.running_mean is missing"):
        opt.load_state_dict(plain.state_dict())
    opt.load_state_dict(plain.state_dict(), strict=False)

    assert opt.averaged_state_dict()["1.running_mean"].equal(model[1].running_mean)


def test_an_export_does_not_follow_the_live_buffers():
    model = normed_net()
    opt = gw.Optimizer(model, [gw.schedule_free_adamw()])
    exported = opt.averaged_state_dict()

    run(model, opt, 1)

    assert_identical(exported, normed_net().state_dict())


def test_it_needs_the_model():
    with pytest.raises(gw.RecipeError, match="Give the optimizer the model"):
        build(normed_net().named_parameters())
