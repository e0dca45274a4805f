"""Every operator, function and reduction of a user's transform, against plain torch."""

import math

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import flat, make_parameters, randn, set_gradients
from tests.recipes import NO_FORMULAS

# Each formula runs twice: with `gw.ops` on traced values, and with `torch` on tensors.
FORMULAS = {
    "add, sub": lambda o, a, b: (a + b) - (2 - a) + (1 + b),
    "mul, div": lambda o, a, b: 3 * a * b + a / (b * b + 1) + 2 / (a * a + 1),
    "neg, pos, abs": lambda o, a, b: -a + (+b) * abs(a) + o.abs(b),
    "floordiv, mod": lambda o, a, b: a // 0.5 + 10 * (b % 0.25) + a % -2 + 3 // (abs(b) + 1),
    "whole powers": lambda o, a, b: a**2 + b**3 + a**0 + a**5 + (abs(b) + 1) ** -2,
    "roots": lambda o, a, b: abs(a) ** 0.5 + (abs(b) + 1) ** -0.5 + abs(a) ** 0.3,
    "traced exponent": lambda o, a, b: 2**a + (abs(a) + 1) ** b,
    "lt, le": lambda o, a, b: 1.0 * (a < b) + 2.0 * (a <= b),
    "gt, ge": lambda o, a, b: 1.0 * (a > b) + 2.0 * (a >= b),
    "eq, ne": lambda o, a, b: 1.0 * (a == b) + 2.0 * (a != 0),
    "and, or": lambda o, a, b: a * ((a > 0) & (b > 0)) + b * ((a > 1) | (b < 0)),
    "xor, not": lambda o, a, b: a * ((a > 0) ^ (b > 0)) + b * ~(a > 0),
    "sqrt, rsqrt": lambda o, a, b: o.sqrt(abs(a)) + o.rsqrt(abs(b) + 1),
    "square": lambda o, a, b: o.square(a),
    "exp": lambda o, a, b: o.exp(a),
    "log": lambda o, a, b: o.log(abs(a)),
    "tanh": lambda o, a, b: o.tanh(a),
    "floor": lambda o, a, b: o.floor(a),
    "sign": lambda o, a, b: o.sign(a),
    "minimum": lambda o, a, b: o.minimum(a, b),
    "maximum": lambda o, a, b: o.maximum(a, b),
    "minimum, maximum of NaN": lambda o, a, b: o.minimum(o.sqrt(a), b) + o.maximum(a, o.sqrt(b)),
    "clamp": lambda o, a, b: o.clamp(a, -0.5, 0.25) + o.clamp(b, min=0) + o.clamp(b, max=-1),
    "where": lambda o, a, b: o.where(a > b, a, 2.0),
    "where hides NaN": lambda o, a, b: o.where(a > 0, o.log(a), b),
    "lerp": lambda o, a, b: o.lerp(a, b, 0.25) + o.lerp(a, b, 0.75) * o.lerp(a, b, a),
    "isfinite": lambda o, a, b: 1.0 * o.isfinite(o.log(a)),
}

REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "norm": torch.linalg.vector_norm,
    "amax": torch.amax,
    "amin": torch.amin,
}

SHAPES = [(), (1,), (37,), (19, 33), (1, 20), (17, 18, 19), (20, 17, 3, 3)]


def evaluate(formula, parameters, backend):
    """Steps once, and gives `formula(g, p)` of each parameter as the kernel computed it."""

    @gw.rule(state=["result"])
    def record(g, p, s):
        s.result = formula(g, p)
        return 0

    opt = gw.Optimizer(parameters, [record(lr=0.0)], backend=backend)
    opt.step()
    return [opt.state[p]["result"] for p in parameters]


def assert_close(actual, expected):
    tolerance = 1e-12 if actual.dtype == torch.float64 else 1e-5
    expected = expected.detach().to(actual).expand_as(actual)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_every_op_is_covered():
    named = {name for formula in FORMULAS.values() for name in formula.__code__.co_names}

    assert set(gw.ops.__all__) - NO_FORMULAS <= named | REDUCTIONS.keys()


def test_ndim_and_epsilon_are_those_of_each_parameter(backend, dtype, device):
    parameters = [nn.Parameter(randn(shape, 0, dtype, device)) for shape in [(3,), (2, 3, 2)]]
    set_gradients(parameters, 0)

    results = evaluate(lambda g, p: gw.ops.ndim() * gw.ops.epsilon() + 0 * g, parameters, backend)

    for result, p in zip(results, parameters, strict=True):
        assert (result == p.ndim * torch.finfo(dtype).eps).all()


@pytest.mark.parametrize("name", FORMULAS)
def test_elementwise(name, backend, dtype, device):
    # Zeros, ties and whole numbers are where the variants of an op differ.
    edges = torch.cartesian_prod(*[torch.tensor([-2, -0.5, 0, 0.5, 1]).to(device, dtype)] * 2)
    a, b = torch.cat([edges, randn((50, 2), 0, dtype, device)]).t().contiguous()
    p = nn.Parameter(b.clone())
    p.grad = a

    (result,) = evaluate(lambda g, p: FORMULAS[name](gw.ops, g, p), [p], backend)

    assert_close(result, FORMULAS[name](torch, a, b))


@pytest.mark.parametrize("name", FORMULAS)
def test_elementwise_on_numbers_alone(name):
    @gw.rule
    def constant(g, p, s, a, b):
        return FORMULAS[name](gw.ops, a, b)

    p = nn.Parameter(torch.zeros(3, dtype=torch.float64))
    p.grad = torch.zeros_like(p)
    gw.Optimizer([p], [constant(lr=1.0, a=0.7, b=-1.3)]).step()

    assert_close(-p.detach(), FORMULAS[name](torch, *p.new_tensor([0.7, -1.3])))


def by_unit(reduce, x, dim):
    if x.ndim < 2:
        return reduce(x)
    return reduce(x, dim=[d for d in range(x.ndim) if d != dim % x.ndim], keepdim=True)


# Short rows may run in torch whatever the back end, with a warning. The result must not differ.
@pytest.mark.filterwarnings("ignore:.*too short to tile")
@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(
    ("over", "dim"),
    [("global", 0), ("tensor", 0), ("unit", 0), ("unit", 1), ("unit", 2), ("unit", -1)],
)
def test_reductions(name, over, dim, backend, dtype, device):
    shapes = [shape for shape in SHAPES if len(shape) < 2 or dim < len(shape)]
    parameters = list(make_parameters(shapes, dtype, device).values())
    set_gradients(parameters, 0)
    reduce = REDUCTIONS[name]
    # All of one sign, and not 0 for zeros, so that any padding of a tail would show.
    shift = 20 if name == "amin" else -20
    values = [(p.grad + p.detach() + shift).double() for p in parameters]

    results = evaluate(
        lambda g, p: getattr(gw.ops, name)(g + p + shift, over=over, dim=dim), parameters, backend
    )

    for result, x in zip(results, values, strict=True):
        scope = flat(values) if over == "global" else x
        assert_close(result, by_unit(reduce, x, dim) if over == "unit" else reduce(scope))


@pytest.mark.parametrize("shape", [(3, 70_001), (4_099, 67)], ids=str)
def test_reductions_that_feed_each_other_across_many_chunks(shape, backend, device):
    def formula(g, p):
        centred = g - gw.ops.mean(g, over="unit")
        scaled = centred / gw.ops.norm(centred, over="unit", dim=1)
        return scaled / gw.ops.amax(scaled * p, over="global") + gw.ops.mean(scaled * scaled)

    (p,) = make_parameters([shape], device=device).values()
    set_gradients([p], 0)

    (result,) = evaluate(formula, [p], backend)

    centred = p.grad - p.grad.mean(1, keepdim=True)
    scaled = centred / centred.norm(dim=0, keepdim=True)
    assert_close(result, scaled / (scaled * p).max() + scaled.square().mean())


@pytest.mark.parametrize("over", ["unit", "tensor", "global"])
def test_amax_keeps_a_nan(over, backend, device):
    p = nn.Parameter(torch.ones(1, 100, device=device))
    p.grad = torch.ones_like(p)
    p.grad[0, 41] = -1

    (result,) = evaluate(lambda g, p: gw.ops.amax(gw.ops.sqrt(g), over=over), [p], backend)

    assert math.isnan(result[0, 0])
