"""How little a step does besides its kernels."""

import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradweld as gw
from gradweld.compiler.lower.llvm import driver
from gradweld.runtime.execute import eager
from gradweld.runtime.execute.native import Stretch
from gradweld.runtime.program.commands import Op, Slot
from tests.models import make_parameters, set_gradients


def warm(count, **options):
    params = make_parameters([(8, 8), (8,)] * (count // 2), torch.float32)
    opt = gw.Optimizer(params, [gw.clip_norm(1.0), gw.adamw(0.01), gw.ema(0.9)], **options)
    for step in range(2):
        set_gradients(params, step)
        opt.step()
    set_gradients(params, 2)
    return opt


def python_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code) if event == "call" else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


class Ops(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **(kwargs or {}))


def torch_ops(function):
    with Ops() as ops:
        function()
    return ops.count


def test_a_step_on_the_cpu_is_one_native_call_and_no_torch_op():
    opt = warm(6)

    assert python_calls(opt.step).count(Stretch.__call__.__code__) == 1
    assert torch_ops(opt.step) == 0


def test_the_python_calls_of_a_step_do_not_grow_with_the_tensors():
    few, many = (len(python_calls(warm(count).step)) for count in (6, 200))

    assert few == many


def test_the_torch_back_end_makes_no_more_ops_for_more_small_tensors():
    few, many = (torch_ops(warm(count, backend="torch").step) for count in (6, 200))

    assert 0 < few == many


class Values:
    """What `Stretch` needs of an executor's buffers."""

    def __init__(self, values):
        self.host, self.pointers = values.copy(), np.zeros(1, np.int64)


SPECIAL = [0.0, -0.0, 1.0, -2.5, 0.3, 7.0, 1e-310, 1e300, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("name", [name for name in driver.OPS if name != "kernel"])
def test_scalar_ops_agree_between_native_code_and_torch(name):
    left, right = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    size = len(left)
    values = np.concatenate([left, right, right[::-1], np.zeros(size)])
    *args, out = (Slot(i * size, size) for i in range(4))
    if name in ("take", "sum", "max"):
        sources = np.random.default_rng(0).integers(0, 3 * size, size if name == "take" else 200)
        bounds = np.linspace(0, 200, size + 1).astype(np.int64)
        op = Op(name, out, sources=sources, bounds=None if name == "take" else bounds)
    else:
        op = Op(name, out, tuple(args[: driver._ARITY.get(name, 2)]))
    native, in_torch = Values(values), torch.tensor(values)

    Stretch([op], native)()
    eager.op(op, in_torch)()

    actual, expected = native.host[out.range], in_torch.numpy()[out.range]
    assert np.nan_to_num(expected).any()
    np.testing.assert_allclose(actual, expected, rtol=1e-14, atol=0, equal_nan=True)


def test_autograd_hears_of_exactly_the_weights_that_were_written(backend):
    params = make_parameters([(3,), (3,)])
    opt = gw.Optimizer(params, [gw.sgd(0.1)], backend=backend, loss_scale="dynamic")

    def written(*factors):
        before = [p._version for p in params.values()]
        used = (f * p.sum() for f, p in zip(factors, params.values(), strict=True) if f)
        opt.backward(sum(used))
        opt.step()
        opt.zero_grad()
        return [p._version > old for p, old in zip(params.values(), before, strict=True)]

    assert written(1, 0) == [True, False]
    assert written(0, 1) == [False, True]
    assert written(1, np.nan) == [False, False]
    assert written(1, 1) == [True, True]
