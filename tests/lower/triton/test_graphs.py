"""A captured step is right on every replay, and what cannot be captured is refused by name."""

import math

import pytest
import torch

import gradweld as gw
from tests.lower.triton.graphs import capture
from tests.models import (
    assert_identical,
    assert_same_change,
    flat,
    make_parameters,
    randn,
    set_gradients,
    through_disk,
    unchanged,
)

SHAPES = [(6, 5), (7,)]
# A capture that has failed leaves an empty graph, of which torch warns.
pytestmark = pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")


def build(device, recipe, dtype=torch.float64, **options):
    parameters = make_parameters(SHAPES, dtype, device)
    set_gradients(parameters, 0)
    return parameters, gw.Optimizer(parameters, recipe, **{"backend": "triton"} | options)


def fill(parameters, step, poisoned=False):
    """New gradients, in the memory of the old ones."""
    for i, p in enumerate(parameters.values()):
        p.grad.copy_(randn(p.shape, 10 * step + i))
    if poisoned:
        parameters["p1"].grad[3] = math.inf


@gw.skip(state={"calls": gw.State(())})
def every_other(g, p, s):
    s.calls = s.calls + 1
    return s.calls % 2 == 0


def full_recipe():
    rate = gw.schedules.warmup_cosine(0.1, 1, 4, start=0.02, end=0.01)
    decay = gw.schedules.until(lambda n: (1 + n) / (3 + n), 10)
    return [gw.clip_norm(1.0), gw.adamw(lr=rate), gw.ema(decay)]


def test_replays_follow_torch_through_a_schedule_and_a_skip(device):
    ours, opt = build(device, full_recipe())
    theirs, start = make_parameters(SHAPES), flat(ours)
    set_gradients(theirs, 0)
    adamw = torch.optim.AdamW(theirs.values())
    replay = capture(opt.step, device)
    assert torch.equal(flat(ours), start)

    rates = iter([0.02, 0.1, 0.0775, 0.0325, 0.01, 0.01])
    for step in range(7):
        fill(ours, step, poisoned=step == 2)
        replay()
        if step != 2:
            fill(theirs, step)
            torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
            adamw.param_groups[0]["lr"] = next(rates)
            adamw.step()

    assert_same_change(ours, theirs, start)
    with pytest.warns(RuntimeWarning, match="p1 is not finite"):
        report = opt.report
    assert (report.updates, report.skips, report.updated, report.culprit) == (6, 1, True, None)
    assert opt.state[ours["p0"]]["step"] == 6
    assert opt.param_groups[0]["lr"] == 0.01


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("recipe", "dtype", "options"),
    [
        (full_recipe, torch.float64, {}),
        (lambda: [gw.sgd(lr=0.01, momentum=0.9)], torch.bfloat16, {"state_dtype": torch.bfloat16}),
        (lambda: [gw.adafactor()], torch.float64, {"nonfinite": "ignore"}),
        (lambda: [gw.muon(on=gw.matrices, normuon=0.9), gw.adamw()], torch.float64, {}),
        (lambda: [every_other(), gw.adamw(), gw.cautious(), gw.lookahead(2)], torch.float64, {}),
    ],
    ids=["schedules", "noise", "units", "calls", "skip and updates"],
)
def test_replays_and_plain_steps_may_alternate(device, recipe, dtype, options):
    (ours, opt), (theirs, plain) = (build(device, recipe(), dtype, **options) for _ in range(2))
    first, second = capture(opt.step, device), capture(opt.step, device)

    for number, step in enumerate([first, second, opt.step, first]):
        for parameters in ours, theirs:
            fill(parameters, number)
        step()
        plain.step()

    found, wanted = opt.state_dict(), plain.state_dict()
    exact = {"rtol": 1e-11 if dtype is torch.float64 else 0, "atol": 0}
    torch.testing.assert_close((ours, found["state"]), (theirs, wanted["state"]), **exact)
    assert_identical(found["param_groups"], wanted["param_groups"])
    assert opt.report == plain.report


@pytest.mark.parametrize("on_device", [False, True])
def test_a_graph_may_hold_weighted_backward_passes_too(device, on_device, monkeypatch):
    if on_device and device.type == "cpu":
        # A tensor on the host is read at once; let it pass as one on a device does.
        monkeypatch.setattr("gradweld.engine.backward.checked_weight", torch.Tensor.double)
    parameters, opt = build(device, [gw.sgd(lr=0.1)], loss_scale=8.0)
    opt.zero_grad()
    weights, expected = torch.tensor([3.0, 5.0], device=device), flat(parameters)

    def train():
        for i, weight in enumerate(weights if on_device else (3, 5)):
            opt.backward(sum(p.sin().sum() for p in parameters.values()) * (i + 1), weight)
        opt.step()

    replay = capture(train, device)
    for first, second in (3, 5), (1, 1) if on_device else (3, 5):
        weights.copy_(torch.tensor([first, second]))
        replay()
        expected = expected - 0.1 * (first + 2 * second) / (first + second) * expected.cos()

    torch.testing.assert_close(flat(parameters), expected, rtol=1e-12, atol=0)
    assert opt.report.weight == first + second


def test_a_drop_in_follows_a_scheduler_through_a_tensor(device):
    ours, theirs = make_parameters(SHAPES, device=device), make_parameters(SHAPES)
    start, rate = flat(ours), torch.tensor(0.1, dtype=torch.float64, device=device)
    opt = gw.optim.Adam(ours.values(), lr=rate, capturable=True, backend="triton")
    adam = torch.optim.Adam(theirs.values(), lr=0.1)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (opt, adam)]
    for parameters in ours, theirs:
        set_gradients(parameters, 0)
    replay = capture(opt.step, device)

    for step in range(3):
        for parameters in ours, theirs:
            fill(parameters, step)
        replay()
        adam.step()
        for scheduler in schedulers:
            scheduler.step()

    assert_same_change(ours, theirs, start)
    assert opt.report.updates == 3


def test_a_drop_ins_graph_outlives_another_parameters_first_gradient(device):
    ours, theirs = make_parameters(SHAPES, device=device), make_parameters(SHAPES)
    start, opt = flat(ours), gw.optim.Adam(ours.values(), lr=0.1, backend="triton")
    adam = torch.optim.Adam(theirs.values(), lr=0.1)
    gradients = {name: randn(p.shape, 3).to(device) for name, p in ours.items()}

    def only(name):
        for parameters in ours, theirs:
            for key, p in parameters.items():
                p.grad = gradients[key].to(p.device) if key == name else None

    replays = {}
    for name in ours:
        only(name)
        replays[name] = capture(opt.step, device)
    for name in "p0", "p1", "p0":
        only(name)
        replays[name]()
        adam.step()

    assert_same_change(ours, theirs, start)
    assert [opt.state[p]["step"] for p in ours.values()] == [2, 1]


def test_replays_go_on_from_a_checkpoint_that_is_loaded_after_the_capture(device):
    (ours, opt), (theirs, plain) = (build(device, full_recipe()) for _ in range(2))
    replay = capture(opt.step, device)
    plain.step()
    plain.step()
    start = flat(theirs)

    opt.load_state_dict(through_disk(plain.state_dict()))
    for name, p in ours.items():
        p.detach().copy_(theirs[name].detach())
    replay()
    plain.step()

    assert_same_change(ours, theirs, start)
    assert opt.report.updates == 3


def test_replays_change_nothing_once_the_state_has_been_replaced(device):
    parameters, opt = build(device, [gw.adamw()])
    replay = capture(opt.step, device)
    state = opt.state[parameters["p0"]]
    state["exp_avg"] = state["exp_avg"].clone()

    with pytest.warns(RuntimeWarning, match="replays change nothing from now on"):
        opt.step()
    with unchanged(parameters, opt):
        replay()
    capture(opt.step, device)()

    assert opt.report.updates == 2


def test_an_edit_that_replays_cannot_see_raises(device):
    _, opt = build(device, [gw.adamw()])
    replay = capture(opt.step, device)
    opt.param_groups[0]["lr"] = 0.5
    replay()

    with pytest.raises(gw.RecipeError, match="lr of adamw was changed after"):
        _ = opt.report


@pytest.mark.parametrize(
    ("options", "message"), [({"nonfinite": "raise"}, "p1"), ({"max_skips": 1}, "2 steps in a row")]
)
def test_a_skipped_replay_raises_when_the_report_is_read(device, options, message):
    parameters, opt = build(device, [gw.adamw()], **options)
    replay, start = capture(opt.step, device), flat(parameters)
    fill(parameters, 0, poisoned=True)
    replay()
    replay()

    with pytest.raises(gw.NonFiniteError, match=message):
        _ = opt.report
    assert (opt.report.skipped, opt.report.culprit, opt.report.skips) == (True, "p1", 2)
    assert torch.equal(flat(parameters), start)


@gw.rule(on=gw.matrices)
def looks(g, p, s):
    return gw.ops.call(halve_if_large, g)


def halve_if_large(g):
    return g / 2 if g.norm() > 1 else g


REFUSED = {
    "no known end": lambda: ([gw.adamw(lr=lambda n: 0.1)], {}),
    r"scheduled for update 3: lr must be": lambda: (
        [gw.adamw(lr=gw.schedules.until(lambda n: 2.0 - n, 3))],
        {},
    ),
    "dynamic loss scale": lambda: ([gw.adamw()], {"loss_scale": "dynamic"}),
    r"accumulate\(": lambda: ([gw.accumulate(2), gw.adamw()], {}),
    r"sparse\(": lambda: ([gw.adamw(), gw.sparse(0.5, on=gw.matrices, every=2)], {}),
    "monitor": lambda: ([gw.monitor(), gw.adamw()], {}),
    "update_in_backward": lambda: ([gw.adamw()], {"update_in_backward": True}),
    "use Triton": lambda: ([gw.adamw()], {"backend": "torch"}),
    "from Python": lambda: ([gw.torch_optimizer(torch.optim.Adam)], {}),
    "the call of": lambda: ([gw.shampoo(on=gw.matrices), gw.adamw()], {}),
    "halve_if_large": lambda: ([looks(lr=0.1), gw.adamw()], {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_captured_is_refused_by_name(device, message):
    recipe, options = REFUSED[message]()
    parameters, opt = build(device, recipe, **options)

    with unchanged(parameters, opt), pytest.raises(gw.RecipeError, match=message):
        capture(opt.step, device)


def test_a_first_update_that_is_captured_refuses_trained_weights(device):
    model = torch.nn.Sequential(torch.nn.LayerNorm(32), torch.nn.LayerNorm(32)).to(device)
    for mean, layer in enumerate(model):
        torch.nn.init.normal_(layer.weight, mean, 0.01)
    opt = gw.Optimizer(model, gw.presets.pretrain(model, steps=5), backend="triton")

    with pytest.raises(gw.RecipeError, match="trained already"):
        capture(opt.step, device)


def test_a_scheduler_that_sets_a_python_number_is_refused(device):
    _, opt = build(device, [gw.adamw()])
    torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)

    with pytest.raises(gw.RecipeError, match="torch scheduler"):
        capture(opt.step, device)
