"""What must hold for any recipe, on any back end."""

import copy

import pytest
import torch

import gradweld as gw
from tests.models import (
    TOLERANCE,
    assert_identical,
    assert_same_change,
    batch,
    flat,
    flat_gradient,
    loss_on,
    make_net,
    snapshot,
    split,
    through_disk,
    train,
    twins,
)
from tests.recipes import RECIPES


@pytest.fixture(params=RECIPES)
def recipe(request):
    return RECIPES[request.param]


@pytest.mark.slow_in_torch
def test_it_matches_the_torch_back_end_in_fp64(recipe, backend, dtype, device):
    if (backend, dtype, device.type) == ("torch", torch.float64, "cpu"):
        pytest.skip("this is the reference itself")
    model, reference = make_net(dtype, device), make_net(torch.float64)
    start = flat(model)
    opt = gw.Optimizer(model, recipe(), backend=backend)
    reference_opt = gw.Optimizer(reference, recipe(), backend="torch")

    train(model, opt, 8)
    train(reference, reference_opt, 8)

    assert_same_change(model, reference, start, TOLERANCE[dtype])


@pytest.mark.sampled
@pytest.mark.slow_in_torch
def test_a_resumed_run_is_the_unbroken_run(recipe, backend, dtype, device):
    model = make_net(dtype, device)
    opt = gw.Optimizer(model, recipe(), backend=backend)
    train(model, opt, 4)
    saved = through_disk({"model": model.state_dict(), "opt": opt.state_dict()})
    train(model, opt, range(4, 8))

    resumed = make_net(dtype, device, seed=1)
    resumed_opt = gw.Optimizer(resumed, recipe(), backend=backend)
    resumed.load_state_dict(saved["model"])
    resumed_opt.load_state_dict(saved["opt"])
    train(resumed, resumed_opt, range(4, 8))

    assert_identical(resumed.state_dict(), model.state_dict())
    assert_identical(resumed_opt.state_dict(), opt.state_dict())


@pytest.mark.sampled
@pytest.mark.slow_in_torch
def test_the_update_does_not_depend_on_the_split(recipe, backend, device):
    model, reference = twins(device=device)
    start = flat(model)
    opt = gw.Optimizer(model, recipe(), backend=backend)

    for step in range(4):
        for part in split(batch(step), [1, 5, 2]):
            opt.backward(loss_on(model, part), weight=len(part[1]))
        opt.step()
        opt.zero_grad()
    train(reference, gw.Optimizer(reference, recipe(), backend=backend), 4)

    assert_same_change(model, reference, start)


@pytest.mark.sampled
@pytest.mark.slow_in_torch
def test_a_skipped_step_leaves_no_trace(recipe, backend, device):
    model, reference = twins(device=device)
    opt = gw.Optimizer(model, recipe(), backend=backend)
    reference_opt = gw.Optimizer(reference, recipe(), backend=backend)

    train(model, opt, 2)
    with pytest.warns(Warning, match=r"head\.weight"):
        train(model, opt, 1, before_step=lambda: model.head.weight.grad[2, 3].fill_(torch.nan))
    train(model, opt, range(2, 4))
    train(reference, reference_opt, 4)

    assert_identical(snapshot(model, opt), snapshot(reference, reference_opt))


@pytest.mark.sampled
def test_step_leaves_the_gradients_and_the_global_generator_alone(recipe, backend, device):
    model = make_net(device=device)
    loss_on(model, batch(0)).backward()
    before = flat_gradient(model), torch.get_rng_state()

    opt = gw.Optimizer(model, recipe(), backend=backend)
    # The first update of `accumulate`, and the first random regrowth, come with the third call.
    for _ in range(3):
        opt.step()

    assert opt.report.updated
    assert_identical((flat_gradient(model), torch.get_rng_state()), before)


@pytest.mark.sampled
@pytest.mark.slow_in_torch
def test_a_deep_copy_goes_on_alone(recipe, backend, device):
    model = make_net(device=device)
    opt = gw.Optimizer(model, recipe(), backend=backend)
    train(model, opt, 2)
    copied, copied_opt = copy.deepcopy((model, opt))

    train(copied, copied_opt, range(2, 4))
    train(model, opt, range(2, 4))

    assert_identical(snapshot(copied, copied_opt), snapshot(model, opt))
