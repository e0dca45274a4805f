"""Muon against torch's, which takes only matrices."""

import functools

import pytest
import torch
from torch import nn

import gradweld as gw
from gradweld.compiler import products
from gradweld.linalg.iteration import TABLES
from tests.models import (
    assert_same_change,
    flat,
    make_parameters,
    randn,
    set_gradients,
    through_disk,
)

SHAPES = [(6, 11), (11, 6), (8, 8), (1, 5)]
# With torch's products, whatever the weights' type and the processor.
muon = functools.partial(gw.muon, precision="bfloat16", gram=False)


def drive(weights, opt, steps):
    for step in steps:
        set_gradients(weights, step)
        opt.step()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.05, "momentum": 0.7, "weight_decay": 0.3},
        {"nesterov": False, "weight_decay": 0},
        {"adjust_lr_fn": "original"},
        {"adjust_lr_fn": "match_rms_adamw"},
        {"ns_steps": 2, "ns_coefficients": (2.0, -1.5, 0.5)},
        {"eps": 4.0},
    ],
    ids=str,
)
def test_options_and_defaults_are_torchs(options, backend, device):
    weights, reference = (make_parameters(SHAPES, device=device) for _ in range(2))
    start = flat(weights)

    drive(weights, gw.Optimizer(weights, [muon(**options)], backend=backend), range(6))
    drive(reference, torch.optim.Muon(reference.values(), **options), range(6))

    assert_same_change(weights, reference, start)


@pytest.mark.parametrize("nesterov", [False, True])
def test_it_is_torchs_in_fp32(nesterov, backend, device):
    # Whole gradients and a momentum of 3/4 keep the buffer exact. Otherwise its last bit could
    # tip the rounding to bf16 that both do, on some processors and not on others.
    options = {"lr": 0.1, "momentum": 0.75, "nesterov": nesterov}
    weights, reference = (make_parameters(SHAPES, torch.float32, device) for _ in range(2))
    start = flat(weights)

    for ps, opt in [
        (weights, gw.Optimizer(weights, [muon(**options)], backend=backend)),
        (reference, torch.optim.Muon(reference.values(), **options)),
    ]:
        for step in range(6):
            set_gradients(ps, step)
            for p in ps.values():
                p.grad.mul_(4).round_()
            opt.step()

    assert_same_change(weights, reference, start)


def experts():
    return nn.ParameterDict({"weight": nn.Parameter(randn((3, 7, 4), 0))})


def flattened(tensor):
    return [tensor.flatten(1)]


@pytest.mark.parametrize(
    ("make", "stacked", "matrices"),
    [
        (lambda: nn.Conv2d(2, 4, 3, bias=False), None, flattened),
        (
            lambda: nn.Conv2d(2, 20, 2, bias=False).to(memory_format=torch.channels_last),
            None,
            flattened,
        ),
        (lambda: nn.Conv1d(3, 5, 4, bias=False), None, flattened),
        (experts, None, list),
        (experts, False, flattened),
        (lambda: nn.Conv2d(2, 3, (5, 3), bias=False), True, lambda t: list(t.flatten(0, 1))),
    ],
    ids=["conv2d", "channels last", "conv1d", "experts", "flattened experts", "two stacked dims"],
)
def test_a_larger_tensor_is_one_matrix_or_a_stack(make, stacked, matrices, backend, device):
    module = make().to(device, torch.float64)
    reference = [nn.Parameter(m.clone()) for m in matrices(module.weight.detach())]
    start = flat(module)
    opt = gw.Optimizer(module, [muon(lr=0.05, stacked=stacked)], backend=backend)
    torch_opt = torch.optim.Muon(reference, lr=0.05)

    for step in range(4):
        set_gradients(module, step)
        for p, gradient in zip(reference, matrices(module.weight.grad), strict=True):
            p.grad = gradient.clone()
        opt.step()
        torch_opt.step()

    assert_same_change(module, reference, start)


def test_a_zero_gradient_leaves_only_the_decay(backend, device):
    weights = make_parameters([(4, 6)], device=device)
    start = flat(weights)
    weights["p0"].grad = torch.zeros_like(weights["p0"])

    gw.Optimizer(weights, [muon(lr=0.5)], backend=backend).step()

    assert_same_change(weights, [0.95 * start], start)


@pytest.mark.parametrize("first", ["torch", "gradweld"])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_run_moves_between_the_two_and_back(first, steps):
    weights, reference = make_parameters(SHAPES), make_parameters(SHAPES)
    start = flat(weights)
    makers = [
        lambda: torch.optim.Muon(weights.values(), lr=0.05),
        lambda: gw.Optimizer(weights, [muon(lr=0.05)]),
    ]
    one, other = makers if first == "torch" else reversed(makers)

    opt = one()
    drive(weights, opt, range(steps))
    for make, leg in [(other, range(steps, 6)), (one, range(6, 9))]:
        saved, opt = through_disk(opt.state_dict()), make()
        opt.load_state_dict(saved)
        drive(weights, opt, leg)
    drive(reference, torch.optim.Muon(reference.values(), lr=0.05), range(9))

    assert_same_change(weights, reference, start)


def polar(x, table, safety=1.0):
    """On the singular values, which is what the matrix iteration amounts to."""
    u, values, v = torch.linalg.svd(x, full_matrices=False)
    values = values / (safety * values.norm() + 1e-7)
    for a, b, c in table:
        values = a * values + b * values**3 + c * values**5
    return u * values @ v


def direction(gradient, **options):
    """That of a first step without momentum or decay."""
    weight = nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient
    plain = {"lr": 1.0, "momentum": 0, "weight_decay": 0, "adjust_lr_fn": "unscaled"}
    gw.Optimizer([weight], [gw.muon(**plain | options)]).step()
    return -weight.detach()


@pytest.mark.parametrize("gram", [False, True])
@pytest.mark.parametrize("shape", [(5, 17), (17, 5), (6, 6)], ids=str)
@pytest.mark.parametrize("steps", [0, 1, 3, 7])
def test_a_table_acts_on_the_singular_values(steps, shape, gram):
    table = [(2.5 - 0.1 * step, -2.0, 0.6) for step in range(steps)]
    gradient = randn(shape, 0)

    found = direction(gradient, coefficients=table, safety=1.1, gram=gram)

    torch.testing.assert_close(found, polar(gradient, table, 1.1), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "spread"),
    [("jordan", 0.35), ("you", 0.05), ("Polar-Express", 0.15), ("deepseek", 0.01)],
)
def test_each_named_table_brings_the_singular_values_near_1(name, spread):
    found = torch.linalg.svdvals(direction(randn((16, 40), 0), coefficients=name))

    assert (found - 1).abs().max() < spread


@pytest.mark.parametrize(
    ("kind", "factor"), [("spectral_unclamped", 0.5), ("unit_rms", 4.0), ("original", 1.0)]
)
def test_the_other_scalings(kind, factor):
    gradient = randn((4, 16), 0)

    torch.testing.assert_close(direction(gradient, adjust_lr_fn=kind), factor * direction(gradient))


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [
        ("auto", 1e-4, 0.05),
        (torch.bfloat16, 2e-3, 0.05),
        ("float16", 1e-4, 5e-3),
        ("float32", 0, 1e-5),
    ],
    ids=str,
)
def test_the_type_of_the_products(precision, least, most):
    # So small that fp16 could not hold it.
    gradient = 1e-8 * randn((12, 30), 0)
    expected = direction(gradient, eps=1e-20)

    error = direction(gradient.float(), eps=1e-20, precision=precision) - expected

    assert least < error.norm() / expected.norm() < most


@pytest.mark.parametrize(
    ("precision", "shape", "gram"),
    [
        ("float32", (128, 320), True),
        ("float32", (128, 190), False),
        ("float32", (100, 320), False),
        ("bfloat16", (128, 320), False),
    ],
)
def test_the_gram_form_is_the_default_where_it_is_faster_and_stable(precision, shape, gram):
    gradient = randn(shape, 0, torch.float32)

    found = direction(gradient, precision=precision)

    assert found.equal(direction(gradient, precision=precision, gram=False)) is not gram


def error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("gram", [False, True])
@pytest.mark.parametrize("shape", [(300, 310), (420, 270), (2, 260, 256)], ids=str)
def test_products_in_panels_give_the_same(shape, gram):
    gradient = randn(shape, 0)
    expected = [polar(x, TABLES["jordan"].steps) for x in gradient.view(-1, *shape[-2:])]

    found = direction(gradient, safety=1.0, gram=gram)

    assert error(found, torch.stack(expected).view(shape)) < 1e-11


@pytest.fixture(params=[True, False], ids=["native bf16", "no bf16"])
def any_cpu(request, monkeypatch):
    monkeypatch.setattr(products, "has_native_bf16", lambda: request.param)


def test_on_a_real_gradient_the_default_is_as_accurate_as_torchs(any_cpu):
    model = nn.Sequential(nn.Embedding(128, 128), nn.Linear(128, 320), nn.GELU())
    model.append(nn.Linear(320, 128))
    text = torch.tensor(list((gw.muon.__doc__ + gw.soap.__doc__).encode())) % 128
    nn.functional.cross_entropy(model(text[:-1]), text[1:]).backward()

    for gradient in model[1].weight.grad, model[3].weight.grad:
        expected = polar(gradient.double(), TABLES["jordan"].steps)
        theirs = nn.Parameter(torch.zeros_like(gradient))
        theirs.grad = gradient.clone()
        torch.optim.Muon([theirs], lr=1.0, momentum=0).step()
        theirs = -theirs.detach() / max(1, len(gradient) / gradient.shape[1]) ** 0.5

        assert error(direction(gradient), expected) <= error(theirs, expected)


@pytest.mark.sampled
@pytest.mark.parametrize("name", TABLES)
def test_no_spectrum_makes_the_default_overshoot(name, any_cpu):
    """Rounding does not average out where few rows mix. Pairing early steps gave 3.7 here."""
    table, right = TABLES[name], torch.linalg.qr(randn((256, 128), 0)).Q.T
    gradients = [torch.ones(128, 256, dtype=torch.float64)]
    for seed in range(40):
        left = torch.block_diag(*torch.linalg.qr(randn((32, 4, 4), seed)).Q)
        gradients.append(left * (randn((128,), seed) * seed / 10).exp() @ right)
    stack = torch.stack(gradients)
    exact = torch.stack([polar(x, table.steps, table.safety) for x in stack])

    found = direction(stack.float(), coefficients=name)

    assert torch.linalg.svdvals(found).max() < 1.06 * torch.linalg.svdvals(exact).max()


@pytest.mark.parametrize("variable", ["ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", None])
def test_where_bf16_would_be_emulated_the_products_are_in_fp32(variable, monkeypatch):
    gradient = randn((12, 30), 0, torch.float32)
    expected = direction(gradient, precision="float32").bfloat16().float()
    # oneDNN reads the variable once, and must not keep this value for later tests.
    direction(randn((64, 64), 0, torch.float32), precision="bfloat16")
    if variable is not None:
        monkeypatch.setenv(variable, "avx2")

    with torch.backends.mkldnn.flags(enabled=variable is not None, allow_tf32=None):
        assert direction(gradient).equal(expected)


def test_the_gram_form_is_not_forced_into_bf16():
    gradient = randn((12, 30), 0, torch.float32)
    with pytest.raises(gw.RecipeError, match="diverges in bf16"):
        direction(gradient, precision="bfloat16", gram=True)

    # The result alone waits in bf16.
    expected = direction(gradient, precision="float32", gram=True).bfloat16().float()

    assert direction(gradient, gram=True).equal(expected)


@pytest.mark.parametrize("given", ["polar", (1.0, 2.0, 3.0), [(1.0, 2.0)]], ids=str)
def test_a_table_that_is_none_is_refused(given):
    with pytest.raises(gw.RecipeError, match="coefficients must be one of 'jordan'"):
        direction(randn((3, 3), 0), coefficients=given)


def test_a_group_has_a_later_argument_only_if_it_was_given():
    """A distributed checkpoint from before these arguments must have every key of the group."""
    plain, pinned = (
        gw.Optimizer(make_parameters(SHAPES), [rule]).state_dict()["param_groups"][0]
        for rule in (gw.muon(), gw.muon(gram=True, cautious_decay=True))
    )

    assert pinned.keys() - plain.keys() == {"gram", "cautious_decay"}
    assert not {"precision", "normuon"} & {*plain, *plain["gradweld_rule"]["declared"]}
