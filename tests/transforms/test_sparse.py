"""`gw.sparse`: the mask, its rounds of dropping and growing, and its checkpoints."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import gradweld as gw
from tests.models import (
    assert_identical,
    assert_same_change,
    flat,
    make_net,
    make_parameters,
    randn,
    set_gradients,
    snapshot,
    through_disk,
    train,
    twins,
    unchanged,
)


class Layer:
    """One sparse tensor, its optimizer, and what the callback received."""

    def __init__(self, density=0.25, *, before=(), shape=(12, 16), engine=None, **options):
        engine = dict(engine or {})
        self.p = make_parameters([shape], device=engine.pop("device", "cpu"))["p0"]
        self.rounds = []
        sparse = gw.sparse(density, callback=lambda *given: self.rounds.append(given), **options)
        self.opt = gw.Optimizer({"w": self.p}, [list(before), gw.sgd(lr=0.1), sparse], **engine)

    @property
    def mask(self):
        return self.opt.state[self.p]["mask"].clone()

    def gradient(self, seed):
        return randn(self.p.shape, seed, device=self.p.device)

    def backward(self, seed, weight=1):
        self.opt.backward((self.p * self.gradient(seed)).sum(), weight)

    def step(self, *seeds):
        """A step for each seed."""
        for seed in seeds:
            self.backward(seed)
            self.opt.step()
            self.opt.zero_grad()


@pytest.fixture
def engine(backend, device):
    return {"backend": backend, "device": device}


def top(scores, among, count):
    chosen = torch.zeros_like(among)
    chosen.view(-1)[scores.masked_fill(~among, -math.inf).flatten().topk(count).indices] = True
    return chosen


def blocks(tensor, size):
    return nn.functional.avg_pool2d(tensor.double().abs().flatten(1)[None], size)[0]


@pytest.mark.parametrize("density", [0.1, 0.5, 0.95, 1])
@pytest.mark.parametrize("method", ["rigl", "set", "static"])
def test_the_number_of_active_weights_is_exact(method, density, engine):
    layer = Layer(density, shape=(10, 20), method=method, every=2, engine=engine)
    first = layer.mask

    for step in range(5):
        assert layer.mask.sum() == round(200 * density)
        assert not layer.p[~layer.mask].any()
        layer.step(step)

    assert layer.mask.equal(first) == (method == "static" or density == 1)


def test_density_alone_is_enough_and_vectors_stay_dense():
    model = make_net()
    set_gradients(model, 0)

    gw.Optimizer(model, [gw.sgd(lr=0.1), gw.sparse(0.2)]).step()

    for p in model.parameters():
        assert p.count_nonzero() == round(p.numel() * (0.2 if p.ndim > 1 else 1))


RULES = {
    "adam": [gw.adam(lr=0.01, amsgrad=True)],
    "adagrad": [gw.adagrad(initial_accumulator_value=0.1)],
    "adamax": [gw.adamax()],
    "centralize": [gw.centralize(), gw.sgd(lr=0.1, momentum=0.9)],
    "muon": [gw.muon(lr=0.02), gw.sgd(momentum=0.5)],
    "schedule_free": [gw.schedule_free_adamw()],
}


@pytest.mark.parametrize("rule", RULES)
def test_inactive_and_newly_grown_weights_and_all_their_state_are_zero(rule, backend, device):
    model = make_net(device=device)
    after = [gw.standardize(), gw.ema(0.9)] if rule != "schedule_free" else []
    opt = gw.Optimizer(model, [RULES[rule], gw.sparse(0.3, every=2), after], backend=backend)
    p = model.hidden.weight

    for step in range(5):
        old = opt.state[p]["mask"].clone()
        train(model, opt, [step])
        state = {key: value for key, value in opt.state[p].items() if value.shape == p.shape}
        kept = old & state.pop("mask")
        assert kept.equal(old) == (step % 2 == 0)
        assert state
        state |= {"weight": p, "average": opt.averaged_state_dict()["hidden.weight"]}
        for key, value in state.items():
            assert value[kept].any(), key
            assert not value[~kept].any(), key


def test_rigl_is_masked_adamw_with_rounds_of_dropping_and_growing(backend, dtype, device):
    model, reference = twins(dtype, device)
    recipe = [gw.clip_norm(0.2), gw.adamw(lr=0.01), gw.sparse(0.3, every=3, on="hidden.weight")]
    opt = gw.Optimizer(model, recipe, backend=backend)
    torch_opt = torch.optim.AdamW(reference.parameters(), lr=0.01)
    p, mask = reference.hidden.weight, opt.state[model.hidden.weight]["mask"].clone()
    p.detach().mul_(mask)
    start, dense = flat(reference), []

    def before_step():
        dense.append(p.grad.clone())
        p.grad *= mask
        assert clip_grad_norm_(reference.parameters(), 0.2) > 0.2

    @torch.no_grad()
    def after_step():
        if len(dense) % 3 == 0:
            count = math.ceil(0.3 * mask.sum().item())
            dropped, grown = top(-p.abs(), mask, count), top(dense[-1].abs(), ~mask, count)
            mask.logical_xor_(dropped | grown)
            for tensor in (p, torch_opt.state[p]["exp_avg"], torch_opt.state[p]["exp_avg_sq"]):
                tensor[dropped] = 0

    train(model, opt, 8)
    train(reference, torch_opt, 8, before_step=before_step, after_step=after_step)

    assert_identical(opt.state[model.hidden.weight]["mask"], mask)
    assert_same_change(model, reference, start)


def test_the_callback_gets_the_windows_dense_gradient_and_what_changed(engine):
    options = engine | {"loss_scale": 1024}
    layer = Layer(every=2, drop=0.25, before=[gw.clip_value(0.1)], engine=options)
    layer.step(0)
    assert not layer.rounds
    old = layer.mask

    layer.backward(1, weight=3)
    layer.backward(2, weight=1)
    layer.opt.step()

    mean = (3 * layer.gradient(1) + layer.gradient(2)) / 4
    ((name, gradient, dropped, grown),) = layer.rounds
    assert name == "w"
    torch.testing.assert_close(gradient, mean, rtol=1e-10, atol=1e-12)
    assert_identical(grown, top(mean.abs(), ~old, 12))
    assert_identical(dropped, old & ~layer.mask)
    assert_identical(layer.mask, (old & ~dropped) | grown)


@pytest.mark.parametrize("k", [2, 3], ids=["whole window", "flushed"])
def test_under_accumulate_growth_ranks_by_the_gradient_of_all_the_calls(k, engine):
    layer = Layer(every=1, drop=0.25, before=[gw.accumulate(k)], engine=engine)
    old = layer.mask

    layer.step(1, 2)
    layer.opt.flush()

    mean = (layer.gradient(1) + layer.gradient(2)) / 2
    assert_identical(layer.mask & ~old, top(mean.abs(), ~old, 12))


def test_rounds_count_updates_and_not_calls(engine):
    layer = Layer(every=2, before=[gw.accumulate(2)], engine=engine)
    counts = []

    for step in range(8):
        layer.step(step)
        counts.append(len(layer.rounds))

    assert counts == [0, 0, 0, 1, 1, 1, 1, 2]


@pytest.mark.parametrize("why", ["nan", "weight 0"])
def test_a_step_that_makes_no_update_holds_no_round(why, engine):
    layer = Layer(every=1, engine=engine | {"loss_scale": "dynamic"})
    layer.opt.backward(layer.p.sum() * (math.nan if why == "nan" else 1), weight=why == "nan")

    with unchanged([layer.p], layer.opt):
        layer.opt.step()

    assert not layer.rounds


@pytest.mark.parametrize("shape", [(12, 16), (12, 4, 2, 2)], ids=["matrix", "convolution"])
def test_blocks_are_dropped_and_grown_whole_by_their_sums(shape, engine):
    layer = Layer(0.5, shape=shape, block=4, every=1, engine=engine)
    old = blocks(layer.mask, 4) == 1
    updated = layer.p.detach() - 0.1 * layer.gradient(0)
    assert (old.sum(), layer.mask.sum()) == (6, 96)

    layer.step(0)

    dropped, grown = top(-blocks(updated, 4), old, 2), top(blocks(layer.gradient(0), 4), ~old, 2)
    assert_identical(blocks(layer.mask, 4), ((old & ~dropped) | grown).double())


def test_set_grows_at_random_by_the_seed_and_not_by_the_gradient(engine):
    mask = torch.arange(192).view(12, 16) % 4 == 0

    def grown(seed, gradient):
        layer = Layer(None, mask=mask, method="set", every=1, engine=engine | {"seed": seed})
        layer.step(gradient)
        return layer.mask.cpu() & ~mask

    assert grown(0, 0).sum() == 15
    assert grown(0, 0).equal(grown(0, 1))
    assert not grown(0, 0).equal(grown(1, 0))


def test_set_draws_anew_in_each_round(engine):
    layer = Layer(0.1, method="set", every=1, drop=1.0, engine=engine)

    layer.step(*range(60))

    # With one draw for all rounds, two sets of weights would take turns.
    assert sum(grown for *_, grown in layer.rounds).count_nonzero() > 0.9 * layer.p.numel()


def test_the_first_mask_depends_on_the_seed_and_the_name():
    def masks(seed):
        weights = make_parameters([(12, 16)] * 2)
        gw.Optimizer(weights, [gw.sgd(), gw.sparse(0.5)], seed=seed)
        return [p != 0 for p in weights.values()]

    assert_identical(masks(0), masks(0))
    assert not masks(0)[0].equal(masks(1)[0])
    assert not torch.equal(*masks(0))


def test_the_drop_falls_along_a_cosine_and_then_stops(engine):
    layer = Layer(every=2, drop=0.5, until=10, engine=engine)

    layer.step(*range(14))

    expected = [math.ceil(24 * (1 + math.cos(math.pi * n / 10)) / 2) for n in (2, 4, 6, 8)]
    assert [dropped.sum() for _, _, dropped, _ in layer.rounds] == expected


def test_the_drop_may_be_a_schedule():
    layer = Layer(every=1, drop=lambda n: 0.5 - n / 4)

    layer.step(0, 1, 2)

    assert [grown.sum() for *_, grown in layer.rounds] == [24, 12, 0]


def test_given_masks_select_their_parameters_and_are_not_written():
    model = make_net()
    mask = randn((5, 19), 0) > 0
    given = mask.clone()
    opt = gw.Optimizer(model, [gw.sgd(), gw.sparse(mask={"head.weight": given}, every=1)])
    assert_identical(model.head.weight != 0, mask)

    train(model, opt, 2)

    assert model.hidden.weight.all()
    assert_identical(given, mask)


def test_dense_weights_loaded_late_are_masked_by_the_first_update():
    model = make_net()
    opt = gw.Optimizer(model, [gw.sgd(), gw.sparse(0.2), gw.ema(0.9)])
    model.load_state_dict(make_net(seed=1).state_dict())

    train(model, opt, 1)

    assert model.head.weight.count_nonzero() == 19
    assert opt.averaged_state_dict()["head.weight"].count_nonzero() == 19


@pytest.mark.parametrize("order", ["weights, build, state", "weights, state", "state, weights"])
@pytest.mark.parametrize("method", ["rigl", "set"])
@pytest.mark.parametrize("steps", [3, 4], ids=["just after a round", "between rounds"])
@pytest.mark.slow_in_torch
def test_a_run_resumes_whenever_the_weights_are_loaded(order, method, steps, backend, device):
    def build(model):
        recipe = [gw.adamw(lr=0.01), gw.sparse(0.3, method, every=3, until=12)]
        return gw.Optimizer(model, recipe, backend=backend)

    model, resumed = make_net(device=device), make_net(device=device, seed=1)
    opt = build(model)
    train(model, opt, steps)
    weights, state = through_disk([model.state_dict(), opt.state_dict()])
    assert state["state"][0]["mask"].dtype is torch.bool

    resumed_opt = None if "build" in order else build(resumed)
    for action in order.split(", "):
        if action == "weights":
            resumed.load_state_dict(weights)
        elif action == "build":
            resumed_opt = build(resumed)
        else:
            resumed_opt.load_state_dict(state)
    train(model, opt, range(steps, 8))
    train(resumed, resumed_opt, range(steps, 8))

    assert_identical(snapshot(resumed, resumed_opt), snapshot(model, opt))


def test_a_sparse_model_without_its_optimizers_checkpoint_keeps_its_weights():
    weights = make_parameters([(12, 16)])
    opt = gw.Optimizer(weights, [gw.sgd(lr=0.1), gw.sparse(0.25, every=1)])
    set_gradients(weights, 0)
    opt.step()
    trained = flat(weights)

    opt = gw.Optimizer(weights, [gw.sgd(lr=0.0), gw.sparse(0.25)], seed=7)
    opt.step()

    assert_identical(flat(weights), trained)
