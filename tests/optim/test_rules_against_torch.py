"""ASGD, Adafactor, Muon, NAdam, RAdam, Rprop and SparseAdam, side by side with torch's."""

import copy
import inspect
import os
import pickle

import pytest
import torch
from torch import nn

import gradweld as gw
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

# Positional arguments after the parameters, none of them at its default.
ARGUMENTS = {
    "ASGD": (0.05, 0.2, 0.6, 2, 0.1, False, True),
    "Adafactor": (0.05, -0.5, (1e-3, 0.1), 1.5, 0.1),
    "Muon": (0.05, 0.2, 0.8, False, (2.0, -1.5, 0.5), 1e-3, 3, "match_rms_adamw"),
    "NAdam": (0.01, (0.7, 0.8), 1e-3, 0.2, 0.5, True),
    "RAdam": (0.01, (0.7, 0.9), 1e-3, 0.2, True),
    "Rprop": (0.05, (0.3, 1.5), (0.01, 0.1)),
    "SparseAdam": (0.01, (0.7, 0.8), 1e-3, True),
}
SHAPES = [(6, 11), (11, 6), (8, 8)]


@pytest.fixture(params=ARGUMENTS)
def name(request):
    return request.param


@pytest.fixture(autouse=True)
def _wide_scalars():
    """torch keeps `eta`, `mu` and `mu_product` in the default type, and gradweld in fp64."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def rows(p, listed, seed):
    """A sparse gradient. Its first row is 0, and stays so unless it is listed again."""
    values = randn((len(listed), *p.shape[1:]), seed, p.dtype)
    values[:1] = 0
    index = torch.tensor([listed], dtype=torch.long)
    return torch.sparse_coo_tensor(index, values, p.shape, check_invariants=True)


def drive(name, weights, opt, steps, scheduler=None):
    """The last parameter gets its first gradient in step 3."""
    for step in steps:
        set_gradients(weights, step)
        if name == "SparseAdam":
            for p in weights:
                p.grad = rows(p, [(step + i) % 5 for i in (0, 1, 3, 1)], step)
        if step < 3:
            weights[-1].grad = None
        opt.step()
        if scheduler:
            scheduler.step()


def assert_same_run(name, run, dtype=torch.float64):
    """`run(weights, cls)` returns its optimizer."""
    ours, theirs = (list(make_parameters(SHAPES, dtype).values()) for _ in range(2))
    start = flat(ours)
    opt, reference = run(ours, getattr(gw.optim, name)), run(theirs, getattr(torch.optim, name))

    assert_same_change(ours, theirs, start)
    tolerance = 1e-10 if dtype is torch.float64 else 1e-5
    for p, q in zip(ours, theirs, strict=True):
        assert opt.state[p].keys() == reference.state[q].keys() | {"step"}
        for key, expected in reference.state[q].items():
            found, expected = (torch.as_tensor(x).double() for x in (opt.state[p][key], expected))
            assert found.shape == expected.shape, key
            assert (found - expected).norm() <= tolerance * expected.norm(), key


def test_every_class_of_torch_but_lbfgs_is_there():
    theirs = {name for name in torch.optim.__all__ if name[0].isupper()} - {"LBFGS", "Optimizer"}

    assert set(gw.optim.__all__) == theirs
    assert {getattr(gw.optim, name).__module__ for name in theirs} == {"gradweld.optim"}


def test_the_signature_and_the_groups_are_torchs(name):
    classes = getattr(gw.optim, name), getattr(torch.optim, name)
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]
        for cls in classes
    )
    weights = list(make_parameters(SHAPES).values())
    (group,), (expected,) = (cls(weights).param_groups for cls in classes)

    assert ours[:-1] == theirs
    assert_identical({key: group.get(key, "absent") for key in expected}, expected)


@pytest.mark.parametrize("given", ["defaults", "positional", "in groups"])
def test_weights_and_state_are_torchs(name, given, backend, dtype):
    def run(weights, cls):
        options = {"backend": backend} if issubclass(cls, gw.Optimizer) else {}
        # Some of these mean nothing to some classes, which must then ignore them.
        keys = {"weight_decay": 0.3, "maximize": True, "lr": 0.1} if given == "in groups" else {}
        # At some default rates, a step in fp32 is mostly the rounding of the weight.
        keys |= {"lr": 0.1} if given == "defaults" and dtype is torch.float32 else {}
        arguments = ARGUMENTS[name] if given == "positional" else ()
        opt = cls([{"params": weights, **keys}], *arguments, **options)
        drive(name, weights, opt, range(10))
        return opt

    assert_same_run(name, run, dtype)


@pytest.mark.sampled
def test_triton_gives_the_same(name):
    pytest.importorskip("triton")
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("these tensors are on the CPU, where Triton needs its interpreter")

    def run(weights, cls):
        options = {"backend": "triton"} if issubclass(cls, gw.Optimizer) else {}
        opt = cls(weights, *ARGUMENTS[name], **options)
        drive(name, weights, opt, range(7))
        return opt

    assert_same_run(name, run)


EDITS = {
    "ASGD": {"lambd": 0.05, "alpha": 1.0, "t0": 5, "weight_decay": 0, "maximize": False},
    "Adafactor": {"beta2_decay": -1.0, "eps": (None, 2.0), "d": 1.0, "weight_decay": 0},
    "Muon": {"nesterov": True, "ns_steps": 4, "momentum": 0.3, "adjust_lr_fn": None},
    "NAdam": {"betas": (0.0, 0.5), "momentum_decay": 0, "decoupled_weight_decay": False},
    "RAdam": {"betas": (0.5, 0.6), "eps": 0.1, "decoupled_weight_decay": False},
    "Rprop": {"etas": (0.8, 2.0), "step_sizes": (0.03, 1.0), "maximize": True},
    "SparseAdam": {"betas": (0.2, 0.5), "eps": 0.1, "maximize": False},
}


def test_edits_of_a_group_act_on_the_next_step(name, backend):
    def run(weights, cls):
        options = {"backend": backend} if issubclass(cls, gw.Optimizer) else {}
        opt = cls(weights, *ARGUMENTS[name], **options)
        drive(name, weights, opt, range(2))
        opt.param_groups[0]["lr"] = 0.07
        drive(name, weights, opt, range(2, 7))
        opt.param_groups[0].update(EDITS[name])
        drive(name, weights, opt, range(7, 11))
        return opt

    assert_same_run(name, run)


@pytest.mark.parametrize("cycle", [False, True])
def test_a_scheduler_acts_from_before_the_first_step(name, cycle):
    def run(weights, cls):
        opt = cls(weights, *ARGUMENTS[name])
        momentum = cycle and not {"betas", "momentum"}.isdisjoint(opt.defaults)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            opt, 0.2, total_steps=12, cycle_momentum=momentum
        )
        drive(name, weights, opt, range(10), scheduler)
        return opt

    assert_same_run(name, run)


@pytest.mark.sampled
@pytest.mark.parametrize("first", [0, 2, 4])
@pytest.mark.parametrize("starts_in_torch", [False, True])
def test_a_checkpoint_moves_both_ways(name, first, starts_in_torch):
    def run(weights, cls):
        pair, saved = [cls, getattr(torch.optim, name)], None
        for leg, steps in enumerate([range(first), range(first, 7), range(7, 9), range(9, 10)]):
            opt = pair[(leg + starts_in_torch) % 2 if leg < 3 else 0](weights, *ARGUMENTS[name])
            if saved:
                opt.load_state_dict(saved)
            drive(name, weights, opt, steps)
            saved = through_disk(opt.state_dict())
        return opt

    assert_same_run(name, run)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alone(name, copier):
    weights = list(make_parameters(SHAPES).values())
    opt = getattr(gw.optim, name)([{"params": weights, "weight_decay": 0.3}], *ARGUMENTS[name])
    drive(name, weights, opt, range(2))
    copied = copier((weights, opt))

    drive(name, *copied, range(2, 5))
    drive(name, weights, opt, range(2, 5))

    assert_identical(copied[0], weights)


@pytest.mark.parametrize("nesterov", [False, True])
def test_muon_rounds_as_torch_does_in_fp32(nesterov, backend):
    ours, theirs = (make_parameters([(96, 160), (160, 96)], torch.float32) for _ in range(2))
    start, options = flat(ours), {"lr": 0.1, "nesterov": nesterov}
    opt = gw.optim.Muon(ours.values(), **options, backend=backend)
    reference = torch.optim.Muon(theirs.values(), **options)

    for step in range(6):
        for weights, each in (ours, opt), (theirs, reference):
            set_gradients(weights, step)
            each.step()

    assert_same_change(ours, theirs, start)
    for p, q in zip(ours.values(), theirs.values(), strict=True):
        assert_identical(opt.state[p]["momentum_buffer"], reference.state[q]["momentum_buffer"])


@pytest.mark.parametrize(
    ("name", "weight", "options", "message"),
    [
        ("Muon", torch.ones(3), {}, "2D"),
        ("Muon", torch.ones(2, 3, 4), {}, "2D"),
        ("Muon", torch.ones(2, 2, dtype=torch.cfloat), {}, "complex"),
        ("Adafactor", torch.ones(2, dtype=torch.cfloat), {}, "complex"),
        ("SparseAdam", torch.ones(2, dtype=torch.cfloat), {}, "complex"),
        ("Rprop", torch.ones(2), {"etas": (1.0, 1.2)}, "etas"),
        ("Rprop", torch.ones(2), {"etas": (0.5, 0.9)}, "etas"),
        ("Rprop", torch.ones(2), {"etas": (0.0, 1.2)}, "etas"),
        ("SparseAdam", torch.ones(2), {"lr": 0}, "lr"),
        ("SparseAdam", torch.ones(2), {"eps": 0.0}, "eps"),
        ("SparseAdam", torch.ones(2), {"betas": (0.9, 1.0)}, "betas"),
        ("SparseAdam", torch.ones(2).to_sparse(), {}, "dense"),
        ("NAdam", torch.ones(2), {"momentum_decay": -0.1}, "momentum_decay"),
        ("NAdam", torch.ones(2), {"betas": (1.0, 0.9)}, "betas"),
        ("RAdam", torch.ones(2), {"eps": -1e-8}, "eps"),
        ("ASGD", torch.ones(2), {"weight_decay": -0.1}, "weight_decay"),
        ("ASGD", torch.ones(2), {"lr": torch.ones(2)}, "lr"),
        ("Adafactor", torch.ones(2), {"d": 0.5}, "d must"),
        ("Adafactor", torch.ones(2), {"beta2_decay": 0.1}, "beta2_decay"),
        ("Muon", torch.ones(2, 2), {"adjust_lr_fn": "other"}, "adjust_lr_fn"),
        ("Muon", torch.ones(2, 2), {"ns_steps": 100}, "ns_steps"),
    ],
)
def test_what_torch_refuses_is_refused(name, weight, options, message):
    with pytest.raises(gw.RecipeError, match=message):
        getattr(gw.optim, name)([nn.Parameter(weight)], **options)

    p = nn.Parameter(weight)
    p.grad = weight.to_sparse() if name == "SparseAdam" else weight
    with pytest.raises((ValueError, RuntimeError)):
        getattr(torch.optim, name)([p], **options).step()


def listed(indices, values, dtype):
    index, values = torch.tensor(indices, dtype=torch.long), torch.tensor(values, dtype=dtype)
    values = values.reshape(-1, 2) if len(indices) == 1 else values
    return torch.sparse_coo_tensor(index, values, (4, 2), check_invariants=True)


SECOND_GRADIENTS = {
    "a row of zeros": ([[1]], [0.0, -0.0]),
    "repeats that cancel": ([[2, 0, 2]], [1.0, 2.0, 3.0, 4.0, -1.0, -2.0]),
    "single elements": ([[0, 3, 3], [1, 0, 0]], [0.0, 1.0, 2.0]),
    "no rows": ([[]], []),
}


@pytest.mark.parametrize("case", SECOND_GRADIENTS)
@pytest.mark.parametrize("kind", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_sparse_adam_moves_what_is_listed_and_nothing_else(case, kind, backend):
    p, q = nn.Parameter(torch.zeros(4, 2, dtype=kind)), nn.Parameter(torch.zeros(4, 2))
    opt, reference = (
        gw.optim.SparseAdam([p], 0.5, backend=backend),
        torch.optim.SparseAdam([q], 0.5),
    )
    moved = []

    for weight, each in (p, opt), (q, reference):
        weight.grad = torch.ones_like(weight).to_sparse()
        each.step()
        before = weight.detach().clone()
        weight.grad = listed(*SECOND_GRADIENTS[case], weight.dtype)
        each.step()
        moved.append(weight != before)

    assert_identical(*moved)
    for key in ("exp_avg", "exp_avg_sq"):
        found = opt.state[p][key]
        torch.testing.assert_close(found, reference.state[q][key].to(found), rtol=1e-6, atol=0)


@pytest.mark.parametrize("sparse_steps", [0, 2])
def test_sparse_adam_refuses_a_dense_gradient_before_any_write(sparse_steps, backend):
    weights = list(make_parameters(SHAPES).values())
    opt = gw.optim.SparseAdam(weights, backend=backend)
    drive("SparseAdam", weights, opt, range(3, 3 + sparse_steps))
    weights[0].grad, weights[1].grad = rows(weights[0], [1, 2], 0), torch.ones_like(weights[1])

    for _ in range(2):
        with unchanged(weights, opt), pytest.raises(gw.RecipeError, match=r"#1 is dense.*sparse="):
            opt.step()


@pytest.mark.parametrize("in_backward", [False, True])
def test_sparse_adam_trains_an_embedding_beside_another_rule(in_backward):
    model = nn.Sequential(nn.Embedding(9, 4, padding_idx=0, sparse=True), nn.Linear(4, 1))
    reference, start = copy.deepcopy(model), flat(model)
    recipe = [gw.sparse_adam(0.1, on=nn.Embedding), gw.adamw(0.1)]
    opt = gw.Optimizer(model, recipe, loss_scale=64.0, update_in_backward=in_backward)
    sparse, dense = (layer.parameters() for layer in reference)
    theirs = torch.optim.SparseAdam(sparse, 0.1), torch.optim.AdamW(dense, 0.1)

    for tokens in torch.tensor([[1, 2, 2, 0], [2, 1, 5, 7], [1, 8, 8, 3]]):
        # The first token is masked, so its row is listed with a gradient of 0.
        opt.backward(model(tokens)[1:].square().mean(), weight=3)
        reference(tokens)[1:].square().mean().backward()
        for each in opt, *theirs:
            each.step()
            each.zero_grad()

    assert_same_change(model, reference, start)


@pytest.mark.parametrize("copier", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_adafactor_takes_its_default_eps_from_a_narrow_weight(copier, narrow, backend):
    p = nn.Parameter(torch.zeros(6, 11, dtype=narrow))
    q = nn.Parameter(p.detach().double())
    # These gradients are below eps, which then sets the size of the step.
    gradient = (1e-4 * randn(p.shape, 0)).to(narrow)
    p, opt = copier((p, gw.optim.Adafactor([p], 1.0, eps=(None, 1.0), backend=backend)))
    reference = torch.optim.Adafactor([q], 1.0, eps=(torch.finfo(narrow).eps, 1.0))
    p.grad, q.grad = gradient, gradient.double()

    opt.step()
    reference.step()

    assert_same_change([p], [q], 0, torch.finfo(narrow).eps)


@pytest.mark.parametrize("k", [2, 3], ids=["full windows", "flushed"])
def test_sparse_adam_moves_what_any_accumulated_call_listed(k, backend):
    p, q = (nn.Parameter(randn((6, 3), 0)) for _ in range(2))
    start = flat([p])
    recipe = [gw.accumulate(k, average=False), gw.sparse_adam(0.1)]
    opt, reference = gw.Optimizer([p], recipe, backend=backend), torch.optim.SparseAdam([q], 0.1)

    for window in [[[5, 0, 1], [4, 2, 3]], [[0, 4], [1]], [[2], [5, 3]]]:
        gradients = [rows(p, each, i) for i, each in enumerate(window)]
        for p.grad in gradients:
            opt.step()
        opt.zero_grad()
        opt.flush()
        q.grad = gradients[0] + gradients[1]
        reference.step()

    assert_same_change([p], [q], start)


@pytest.mark.parametrize("name", ["ASGD", "NAdam", "RAdam", "Rprop", "SparseAdam"])
def test_a_config_names_the_rule_as_torch_does(name):
    def run(weights, cls):
        recipe = gw.from_config([{name: {"lr": "5e-2"}}])
        opt = gw.Optimizer(weights, recipe) if issubclass(cls, gw.Optimizer) else cls(weights, 0.05)
        drive(name, weights, opt, range(5))
        return opt

    assert_same_run(name, run)


def test_a_group_may_turn_off_the_momentum_under_nesterov():
    ours, theirs = (list(make_parameters(SHAPES).values()) for _ in range(2))
    start = flat(ours)

    for weights, cls in (ours, gw.optim.SGD), (theirs, torch.optim.SGD):
        groups = [{"params": weights[:1], "momentum": 0}, {"params": weights[1:]}]
        drive("SGD", weights, cls(groups, 0.1, momentum=0.9, nesterov=True), range(4))

    assert_same_change(ours, theirs, start)


@pytest.mark.parametrize("edit", [{"momentum": 0}, {"dampening": 0.3}], ids=str)
def test_nesterov_follows_values_that_no_constructor_takes(edit):
    def run(weights, cls):
        opt = cls(weights[:2], 0.1, momentum=0.9, nesterov=True)
        drive("SGD", weights, opt, range(2))
        opt.param_groups[0].update(edit)
        drive("SGD", weights, opt, range(2, 5))
        return weights

    ours, theirs = (list(make_parameters(SHAPES).values()) for _ in range(2))
    start = flat(ours)

    assert_same_change(run(ours, gw.optim.SGD), run(theirs, torch.optim.SGD), start)
