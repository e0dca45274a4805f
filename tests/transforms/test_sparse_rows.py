"""Sparse gradients: steps on the listed rows alone, `gw.lazy` and row-wise Adagrad."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradweld as gw
from gradweld.runtime.program.commands import Rows
from tests.models import (
    assert_identical,
    assert_same_change,
    flat,
    randn,
    snapshot,
    through_disk,
    unchanged,
)
from tests.programs import commands

ROWS, WIDTH = 300, 16
# The lookups of each step. Their number grows past the first room, and one step has none.
COUNTS = [20, 7, 150, 0, 30]


class Model(nn.Module):
    def __init__(self, sparse=True, dtype=torch.float64, device="cpu"):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(randn((ROWS, WIDTH), 0), False, sparse=sparse)
        self.head = nn.Parameter(randn(WIDTH, 1))
        self.to(device, dtype)

    def forward(self, index):
        return (self.table(index.to(self.head.device)) * self.head).sin().sum()


def lookups(step):
    # From a part of the table, so that rows repeat within a step and between steps.
    return torch.randint(200, (COUNTS[step],), generator=torch.Generator().manual_seed(step))


def train(model, opt, steps=range(5)):
    for step in steps:
        model(lookups(step)).backward()
        opt.step()
        opt.zero_grad()


def runs_on_rows(opt):
    return bool(commands(opt, Rows))


class Largest(TorchDispatchMode):
    """The most elements in any dense tensor that an op makes."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = not (func.is_view or func._schema.is_mutable)
        if is_new and isinstance(result, torch.Tensor) and not result.is_sparse:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("SGD", {}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
        ("Adagrad", {"maximize": True}),
        ("SparseAdam", {}),
    ],
)
def test_drop_ins_give_torchs_results_on_the_rows_alone(name, values, backend, device, dtype):
    ours, theirs = Model(dtype=dtype, device=device), Model(dtype=dtype)
    start = flat(ours)
    opt = getattr(gw.optim, name)([ours.table.weight], lr=0.1, backend=backend, **values)

    train(ours, opt)
    train(theirs, getattr(torch.optim, name)([theirs.table.weight], lr=0.1, **values))

    assert runs_on_rows(opt)
    assert_same_change(ours, theirs, start)


@gw.rule(state=["last"])
def remembers(g, p, s):
    s.last = g
    return g


@gw.rule
def by_largest(g, p, s, absolute=True):
    return g / (gw.ops.amax(gw.ops.abs(g) if absolute else g) + 1)


RECIPES = {
    "global clip": (True, lambda: [gw.clip_norm(0.5), gw.adagrad(lr=0.1)]),
    "own clip": (True, lambda: [gw.clip_norm(0.5, per="tensor"), gw.sgd(lr=0.1)]),
    "clipped values": (True, lambda: [gw.clip_value(0.1), gw.sgd(lr=0.1)]),
    "row-wise": (True, lambda: [gw.rowwise_adagrad(lr=0.1)]),
    "largest size": (True, lambda: [by_largest(lr=0.1)]),
    "largest value": (False, lambda: [by_largest(lr=0.1, absolute=False)]),
    "decay": (False, lambda: [gw.adagrad(lr=0.1, weight_decay=0.1)]),
    "late decay": (False, lambda: [gw.sgd(lr=0.1, weight_decay=lambda n: 0.1 * (n > 1))]),
    "momentum": (False, lambda: [gw.sgd(lr=0.1, momentum=0.9)]),
    "state": (False, lambda: [remembers(lr=0.1)]),
    "average": (False, lambda: [gw.sgd(lr=0.1), gw.ema(0.5, "weights")]),
    "constraint": (False, lambda: [gw.sgd(lr=0.1), gw.max_norm(3.0)]),
    "centralized": (False, lambda: [gw.centralize(dim=1), gw.sgd(lr=0.1)]),
    "monitor": (False, lambda: [gw.monitor(), gw.sgd(lr=0.1)]),
    "adafactor": (False, lambda: [gw.adafactor()]),
}


@pytest.mark.parametrize("name", RECIPES)
def test_rows_suffice_only_where_the_result_is_the_dense_one(name, compiled_backend, device):
    suffice, recipe = RECIPES[name]
    ours, theirs = Model(device=device), Model(sparse=False)
    start = flat(ours)
    opt = gw.Optimizer(ours, recipe(), backend=compiled_backend)
    dense = gw.Optimizer(theirs, recipe(), backend="torch")

    train(ours, opt)
    train(theirs, dense)

    assert runs_on_rows(opt) == suffice
    assert ("only the listed rows" if suffice else "made dense") in " ".join(opt.explain().split())
    assert_same_change(ours, theirs, start)
    assert opt.report.grad_norm == pytest.approx(dense.report.grad_norm, rel=1e-12)
    found, wanted = opt.state[ours.table.weight], dense.state[theirs.table.weight]
    torch.testing.assert_close(dict(found), dict(wanted), check_device=False)


def listed_only(model, make, steps=range(5)):
    """torch's dense optimizer, after which the rows that were not looked up are put back."""
    weight, opt = model.table.weight, make([model.table.weight])
    for step in steps:
        idle = torch.ones(ROWS, dtype=torch.bool).index_fill_(0, lookups(step), False)
        old = {"weight": weight.detach().clone()} | copy.deepcopy(opt.state[weight])
        train(model, opt, [step])
        for key, new in ({"weight": weight.detach()} | opt.state[weight]).items():
            if new.shape == weight.shape:
                new[idle] = old[key][idle] if key in old else 0


@pytest.mark.parametrize("watched", [False, True], ids=["on rows", "made dense"])
@pytest.mark.parametrize("place", [0, 1])
def test_lazy_adamw_is_torchs_on_the_listed_rows(place, watched, backend, device):
    ours, theirs = Model(device=device), Model(sparse=False)
    start = flat(ours)
    recipe = [gw.adamw(lr=0.1, weight_decay=0.5)]
    recipe.insert(place, gw.lazy())
    opt = gw.Optimizer([ours.table.weight], [gw.monitor()] * watched + recipe, backend=backend)

    train(ours, opt)
    listed_only(theirs, lambda weights: torch.optim.AdamW(weights, 0.1, weight_decay=0.5))

    assert runs_on_rows(opt) != watched
    assert_same_change(ours, theirs, start)


@pytest.mark.parametrize("decay", [0.0, 0.3])
def test_rowwise_adagrad_follows_its_formula(decay, backend, device):
    model, reference = Model(device=device), Model(sparse=False)
    start, weight, sums = flat(model), reference.table.weight, torch.zeros(ROWS, 1).double()
    recipe = [gw.rowwise_adagrad(lr=0.1, weight_decay=decay), *[gw.lazy()] * bool(decay)]
    opt = gw.Optimizer([model.table.weight], recipe, backend=backend)

    train(model, opt)
    for step in range(5):
        rows = lookups(step).unique()
        g = torch.autograd.grad(reference(lookups(step)), weight)[0][rows]
        sums[rows] += g.square().mean(1, keepdim=True)
        step = 0.1 * g / (sums[rows].sqrt() + 1e-8)
        weight.detach()[rows] = (1 - 0.1 * decay) * weight.detach()[rows] - step

    assert runs_on_rows(opt)
    assert_same_change(model, reference, start)
    torch.testing.assert_close(opt.state[model.table.weight]["sum"].cpu(), sums)


def test_lazy_holds_back_normuons_number_for_each_row():
    model, key = Model(), "row_mean_square"
    weight = model.table.weight
    opt = gw.Optimizer([weight], [gw.muon(normuon=0.9), gw.lazy()])
    train(model, opt, [0])
    before = opt.state[weight][key].clone()

    train(model, opt, [1])

    moved = (opt.state[weight][key] != before).flatten().nonzero().flatten()
    assert torch.equal(moved, lookups(1).unique())


@pytest.mark.parametrize(
    ("rule", "key"), [(gw.schedule_free_adamw(), "z"), (gw.prodigy(), "first_weight")], ids=str
)
def test_under_lazy_state_that_starts_as_the_weights_does_so_in_all_rows(rule, key, backend):
    model = Model()
    weight, start = model.table.weight, model.table.weight.detach().clone()
    opt = gw.Optimizer([weight], [rule, gw.lazy()], backend=backend)

    train(model, opt)

    assert torch.equal(opt.state[weight][key][200:], start[200:])
    assert (weight - start).abs().max() < 0.2


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (gw.soap(), "mixes the rows"),
        (gw.shampoo(), "mixes the rows"),
        (gw.galore(), "mixes the rows"),
        (gw.torch_optimizer(torch.optim.Adam), "such as gw.adam"),
    ],
    ids=["soap", "shampoo", "galore", "torch_optimizer"],
)
def test_lazy_refuses_state_that_it_cannot_hold_back(rule, message):
    with pytest.raises(gw.RecipeError, match=message):
        gw.Optimizer([Model().table.weight], [rule, gw.lazy()])


def test_under_lazy_constraints_spare_idle_rows_and_an_average_does_not():
    model = Model()
    weight, start = model.table.weight, model.table.weight.detach().clone()
    opt = gw.Optimizer(
        [weight], [gw.lazy(), gw.sgd(lr=0.1), gw.max_norm(1.0), gw.ema(0.5, "weights")]
    )

    train(model, opt, [0])

    moved = (weight != start).any(1).nonzero().flatten()
    assert torch.equal(moved, lookups(0).unique())
    assert (weight[moved].norm(dim=1) <= 1 + 1e-9).all()
    torch.testing.assert_close(opt.state[weight]["ema"], (weight + start).detach() / 2)


def test_weighted_micro_batches_give_the_whole_batchs_clipped_update():
    ours, theirs = Model(), Model(sparse=False)
    start, index = flat(ours), lookups(2)
    opt = gw.Optimizer(ours, [gw.clip_norm(0.1), gw.adagrad(lr=0.1, eps=0.01)], loss_scale=64.0)

    for part in index.split([100, 3, 47]):
        opt.backward(ours(part), len(part), summed=True)
    opt.step()
    (theirs(index) / len(index)).backward()
    nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
    torch.optim.Adagrad(theirs.parameters(), lr=0.1, eps=0.01).step()

    assert runs_on_rows(opt)
    assert_same_change(ours, theirs, start)


def test_the_guard_sees_the_rows(backend, device):
    model = Model(device=device)
    opt = gw.Optimizer(model, [gw.rowwise_adagrad()], backend=backend)
    train(model, opt, [0])
    model(lookups(1)).backward()
    model.table.weight.grad._values()[3, 2] = math.nan

    with unchanged(model, opt), pytest.warns(RuntimeWarning, match="table.weight"):
        opt.step()


def test_sparse_dense_and_absent_gradients_may_take_turns():
    ours, theirs = Model(), Model(sparse=False)
    start = flat(ours)
    opts = [gw.Optimizer(model, [gw.rowwise_adagrad(lr=0.1)]) for model in (ours, theirs)]

    for step, kind in enumerate(["sparse", "absent", "dense", "sparse", "sparse"]):
        ours.table.sparse = kind == "sparse"
        for model, opt in zip((ours, theirs), opts, strict=True):
            model(lookups(step)).backward()
            if kind == "absent":
                model.table.weight.grad = None
            opt.step()
            opt.zero_grad()

    assert_same_change(ours, theirs, start)


@pytest.mark.parametrize(
    "options",
    [{"state_dtype": torch.int8}, {"rounding": "exact"}, {"state_dtype": torch.bfloat16}],
    ids=["int8", "exact", "bf16"],
)
def test_16_bit_tables_follow_fp32_and_resume_bit_for_bit(options):
    def build(dtype, **options):
        model = Model(dtype=torch.bfloat16).to(dtype)
        return model, gw.Optimizer([model.table.weight], [gw.lazy(), gw.adam(lr=0.2)], **options)

    (model, opt), (resumed, again) = (build(torch.bfloat16, **options) for _ in range(2))
    wide, wide_opt = build(torch.float32)
    start = flat(model)
    train(model, opt, [0, 1, 2])
    resumed.load_state_dict(model.state_dict())
    again.load_state_dict(through_disk(opt.state_dict()))
    for each in (model, opt), (resumed, again):
        train(*each, [3, 4])
    train(wide, wide_opt)

    assert runs_on_rows(opt)
    assert_identical(snapshot(resumed, again), snapshot(model, opt))
    assert torch.equal(flat(model)[WIDTH * 201 :], start[WIDTH * 201 :])
    assert_same_change(model, wide, start, tolerance=0.2)


@pytest.mark.parametrize("recipe", [[gw.rowwise_adagrad()], [gw.lazy(on="table.*"), gw.adamw()]])
def test_a_step_makes_nothing_as_large_as_the_table(recipe):
    model = Model()
    opt = gw.Optimizer(model, [gw.clip_norm(1.0), recipe])
    train(model, opt, [0])

    with Largest() as largest:
        opt.backward(model(lookups(1)), 7)
        opt.step()

    assert 0 < largest.elements <= 64 * WIDTH


def test_the_backward_pass_may_update_the_rows():
    ours, theirs = Model(), Model(sparse=False)
    start = flat(ours)

    train(ours, gw.Optimizer(ours, [gw.adagrad(lr=0.1)], update_in_backward=True))
    train(theirs, torch.optim.Adagrad(theirs.parameters(), lr=0.1))

    assert_same_change(ours, theirs, start)


def test_lazy_refuses_a_dense_gradient_and_an_accumulator():
    model = Model()
    opt = gw.Optimizer(model, [gw.lazy(), gw.adam()])
    model(lookups(0)).backward()

    with unchanged(model, opt), pytest.raises(gw.RecipeError, match="head is dense"):
        opt.step()
    with pytest.raises(gw.RecipeError, match=r"lazy, on table\.weight.*opt\.backward"):
        gw.Optimizer(model, [gw.accumulate(2), gw.lazy(on="table.*"), gw.adam()])
    gw.Optimizer(model, [gw.accumulate(2, on="head"), gw.lazy(on="table.*"), gw.adam()])
