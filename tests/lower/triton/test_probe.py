"""A kernel that is wrong on this device, or does not compile, never meets the weights."""

import functools

import pytest
import torch

import gradweld as gw
from gradweld.lower import backends
from gradweld.lower.triton import jit, ops, probe
from tests.models import flat, flat_gradient, make_parameters, set_gradients, unchanged

FAULTS = {"disagrees": "tl.fma({1}, {2}, {0})", "failed to compile": "tl.no_such_function({0})"}


@pytest.fixture(params=FAULTS)
def fault(request, monkeypatch):
    caches = (jit.sweep_kernel, probe.problem, backends._warn_once)
    monkeypatch.setitem(ops._EXPRESSIONS, "sub_product", FAULTS[request.param])
    for cache in caches:
        cache.cache_clear()
    yield request.param
    for cache in caches:
        cache.cache_clear()


def test_a_named_back_end_raises(fault, device):
    parameters = make_parameters([(50,)], device=device)
    opt = gw.Optimizer(parameters, [gw.sgd(lr=0.1)], backend="triton")
    set_gradients(parameters, 0)

    with unchanged(parameters, opt), pytest.raises(gw.RecipeError, match=fault):
        opt.step()


def test_auto_warns_and_falls_back(fault, device, monkeypatch):
    monkeypatch.setitem(backends._DEFAULTS, device.type, "triton")
    parameters = make_parameters([(50,)], device=device)
    opt = gw.Optimizer(parameters, [gw.sgd(lr=0.1)])
    set_gradients(parameters, 0)
    expected = flat(parameters) - 0.1 * flat_gradient(parameters)

    with pytest.warns(UserWarning, match=fault):
        opt.step()

    torch.testing.assert_close(flat(parameters), expected)
    assert "Off the fast path" in opt.explain()


def test_a_lack_of_memory_is_not_held_against_a_kernel(device, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    parameters = make_parameters([(50,)], device=device)
    opt = gw.Optimizer(parameters, [gw.sgd(lr=0.1)], backend="triton")
    set_gradients(parameters, 0)
    monkeypatch.setattr(probe, "problem", functools.cache(probe.problem.__wrapped__))

    with monkeypatch.context() as patch:
        patch.setattr(jit.Launch, "__call__", fail)
        with pytest.raises(torch.OutOfMemoryError):
            opt.step()
    opt.step()

    assert opt.report.updates == 1
