"""The kernel that runs the ops on small values, beside numpy."""

import math

import numpy as np
import pytest
import torch

import gradweld as gw
from gradweld.compiler.lower import backends
from gradweld.compiler.lower.llvm import driver
from gradweld.compiler.lower.triton import scalars
from gradweld.runtime.execute import tasks
from gradweld.runtime.program.commands import Op, Slot
from tests.models import flat, flat_gradient, make_parameters, set_gradients

NUMPY = {
    "where": lambda x, y, z: np.where(x != 0, y, z),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
ARITY = driver._ARITY | {"pow": 2}


def run(ops, given, device, serial=2**14):
    """All values, and the number of launches. It runs twice, as the steps of a program do."""
    size = max(op.out.range.stop for op in ops)
    values = torch.full((size,), -7.0, dtype=torch.float64, device=device)
    inbox = torch.zeros(len(given), dtype=torch.float64, device=device)
    steps = tasks.launches(ops, values, inbox, np.arange(len(given)), serial)
    for numbers in np.ones_like(given), given:
        inbox.copy_(torch.from_numpy(numbers))
        for step in steps:
            step()
    return values.cpu().numpy(), len(steps)


def test_it_has_every_op_of_the_host():
    assert set(driver.OPS) - {"kernel"} <= set(scalars.KINDS)


@pytest.mark.sampled
@pytest.mark.parametrize("name", scalars.ELEMENTWISE)
def test_each_elementwise_op_is_numpys(device, name):
    special = [0.0, 1.0, -2.0, 0.999, 3.5, 1e-30, math.inf, math.nan]
    x, y = (each.ravel() for each in np.meshgrid(special, special))
    size = len(x)
    args = (Slot(0, size), Slot(size, size), Slot(2 * size, 1))[: ARITY[name]]

    found, _ = run([Op(name, Slot(2 * size + 1, size), args)], np.array([*x, *y, 0.25]), device)

    with np.errstate(all="ignore"):
        wanted = (NUMPY.get(name) or getattr(np, name))(*(x, y, 0.25)[: ARITY[name]])
    np.testing.assert_allclose(found[-size:], wanted.astype(float), rtol=1e-13)


@pytest.mark.parametrize("name", ["sum", "max"])
@pytest.mark.parametrize(("serial", "launches"), [(2**14, 1), (1000, 3)])
def test_reductions_of_any_lengths_wait_for_their_terms(device, name, serial, launches):
    sizes = [0, 1, 17, 128, 129, 2500, 0, *[3] * 70, 200]
    bounds, random = np.cumsum([0, *sizes]), np.random.default_rng(0)
    size = int(bounds[-1])
    given, order = random.normal(size=size), random.permutation(size)
    given[order[[5, -1]]] = math.nan
    mixed, reduced = Slot(size, size), Slot(2 * size, len(sizes))
    ops = [
        Op("take", mixed, sources=order),
        Op(name, reduced, sources=mixed.positions(), bounds=bounds),
        Op("neg", Slot(reduced.range.stop, len(sizes)), (reduced,)),
    ]

    found, count = run(ops, given, device, serial)

    start = -math.inf if name == "max" else 0
    parts = np.split(given[order], bounds[1:-1])
    wanted = np.array([getattr(np, name)(part, initial=start) for part in parts])
    np.testing.assert_allclose(found[-len(sizes) :], -wanted, rtol=1e-12)
    assert count == launches


def test_torch_computes_the_small_values_if_the_kernel_is_wrong(device, monkeypatch):
    monkeypatch.setattr(tasks, "launches", lambda *_: [])
    monkeypatch.setattr(tasks, "problem", tasks.problem.__wrapped__)
    monkeypatch.setitem(backends._DEFAULTS, device.type, "triton")
    monkeypatch.setattr(backends, "_warned", set())
    parameters = make_parameters([(50,)], device=device)
    opt = gw.Optimizer(parameters, [gw.clip_norm(1.0), gw.sgd(lr=0.1)])
    set_gradients(parameters, 0)
    gradient = flat_gradient(parameters)
    expected = flat(parameters) - 0.1 * gradient / (gradient.norm() + 1e-6)

    with pytest.warns(UserWarning, match="small values disagrees"):
        opt.step()

    torch.testing.assert_close(flat(parameters), expected)
