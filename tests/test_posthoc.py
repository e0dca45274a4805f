"""`gw.power_ema`, and mixing its snapshots."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import gradweld as gw
from tests.averages.nets import assert_close, normed_net, run
from tests.models import assert_identical, make_net, randn, train


def gamma(width):
    return np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max()


@pytest.mark.parametrize("width", [0.01, 0.1, 0.2886])
@pytest.mark.slow_in_torch
def test_it_is_averaged_model_with_the_papers_decay(width, backend, dtype, device):
    def move(average, weight, count):
        return average.lerp(weight, 1 - (1 - 1 / (int(count) + 1)) ** (gamma(width) + 1))

    model = make_net(dtype, device)
    opt = gw.Optimizer(model, [gw.sgd(0.1), gw.power_ema(width)], backend=backend)
    reference = AveragedModel(model, avg_fn=move)

    train(model, opt, 8, after_step=lambda: reference.update_parameters(model))

    assert_close(opt.averaged_state_dict(), reference.module.state_dict())


@pytest.fixture(scope="module")
def walk():
    """A random walk of 1,000 updates, with a snapshot after each 100, and averages to aim at."""
    model = nn.Linear(200, 1).double()
    model.bias.requires_grad_(False)
    widths = 0.05, 0.1, 0.07, 0.2
    opt = gw.Optimizer(model, [gw.sgd(1.0), [gw.power_ema(w, name=str(w)) for w in widths]])
    snapshots, wanted = [], {}
    for step in range(1, 1001):
        model.weight.grad = randn((1, 200), step)
        opt.step()
        if step % 100 == 0:
            snapshots.append(taken := gw.posthoc.snapshot(opt))
            wanted |= {(step, each["width"]): each["weights"] for each in taken["averages"]}
            del taken["averages"][2:]
    return snapshots, wanted


@pytest.mark.parametrize(("updates", "width"), [(None, 0.07), (None, 0.2), (800, 0.07)])
def test_the_mix_is_close_to_an_average_that_was_kept_all_along(walk, updates, width):
    snapshots, kept = walk
    wanted = kept[updates or 1000, width]

    found = gw.posthoc.mix(snapshots, width, updates)

    nearest = min(
        (kept[updates or 1000, w]["weight"] - wanted["weight"]).norm() for w in (0.05, 0.1)
    )
    assert (found["weight"] - wanted["weight"]).norm() < nearest / 20
    assert_identical(found["bias"], wanted["bias"])


def test_the_coefficients_are_the_least_squares_fit_of_the_profiles():
    def profile(updates, width):
        power = gamma(width)
        return np.where(time < updates, (power + 1) * (time / updates) ** power / updates, 0)

    time, averages = np.arange(0.005, 300, 0.01), [(t, w) for t in (100, 300) for w in (0.05, 0.1)]
    basis = np.stack([profile(*each) for each in averages], 1)
    wanted = np.linalg.lstsq(basis, profile(250, 0.15), rcond=None)[0]

    found = gw.posthoc.coefficients(averages, 0.15, 250)

    assert found == pytest.approx(wanted / wanted.sum(), rel=1e-4)


def test_files_in_any_order_give_a_state_dict_with_buffers(tmp_path):
    model = normed_net()
    averages = [gw.power_ema(w, name=str(w), buffers=True) for w in (0.05, 0.1)]
    opt = gw.Optimizer(model, [gw.sgd(0.1), gw.ema(0.9), averages])
    files = [tmp_path / f"{number}.pt" for number in range(3)]
    for number, file in enumerate(files):
        run(model, opt, range(5 * number, 5 * number + 5))
        torch.save(gw.posthoc.snapshot(opt), file)

    found = gw.posthoc.mix([*files[::-1], str(files[0])], 0.1)

    assert_close(found, opt.averaged_state_dict("0.1"))
    normed_net().load_state_dict(found)


def test_a_snapshot_of_16_bit_weights_keeps_the_averages_fp32(narrow):
    model = make_net(narrow)
    opt = gw.Optimizer(model, [gw.sgd(0.1), gw.power_ema(0.2)])
    run(model, opt, 3)

    found = gw.posthoc.mix([gw.posthoc.snapshot(opt)], 0.2)

    assert_identical(found["head.bias"], opt.state[model.head.bias]["ema"])


def test_mistakes(walk):
    snapshots, model = walk[0], make_net()
    opt = gw.Optimizer(model, [gw.sgd(), gw.power_ema(0.1)])
    halves = [gw.power_ema(0.1, on=gw.vectors), gw.power_ema(0.2, on=gw.matrices)]
    with pytest.raises(gw.RecipeError, match="before the first update"):
        gw.posthoc.snapshot(opt)
    run(model, opt, 1)
    for message, call in {
        "no power_ema": lambda: gw.posthoc.snapshot(gw.Optimizer(model, [gw.sgd(), gw.ema(0.9)])),
        "several widths": lambda: gw.posthoc.snapshot(gw.Optimizer(model, [gw.sgd(), halves])),
        r"width must be a number in \(0, 0\.2886\]": lambda: gw.power_ema(0.999),
        "plain number": lambda: gw.power_ema(lambda n: 0.1),
        "a width must be": lambda: gw.posthoc.mix(snapshots, 0.5),
        "span updates 100 to 1000": lambda: gw.posthoc.mix(snapshots, 0.1, 2000),
        "no snapshots": lambda: gw.posthoc.mix([], 0.1),
        "takes a list": lambda: gw.posthoc.mix(snapshots[0], 0.1),
        "not a result of": lambda: gw.posthoc.mix([model.state_dict()], 0.1),
        "different models": lambda: gw.posthoc.mix([*snapshots, gw.posthoc.snapshot(opt)], 0.1),
    }.items():
        with pytest.raises(gw.RecipeError, match=message):
            call()
