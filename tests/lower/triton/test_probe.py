"""A kernel that is wrong on this device, or does not compile, never meets the weights."""

import functools

import pytest
import torch

import gradweld as gw
from gradweld.compiler.lower import backends
from gradweld.compiler.lower.triton import emit, jit, ops, probe
from gradweld.runtime.execute import tasks
from gradweld.runtime.program.commands import Sweep
from tests.models import flat, flat_gradient, make_parameters, set_gradients, unchanged
from tests.programs import commands, executors

FAULTS = {"disagrees": "tl.fma({1}, {2}, {0})", "failed to compile": "tl.no_such_function({0})"}


@pytest.fixture(params=FAULTS)
def fault(request, monkeypatch):
    caches = (jit.sweep_kernel, probe.problem)
    monkeypatch.setattr(backends, "_warned", set())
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


def test_without_a_c_compiler_the_torch_back_end_takes_over_with_one_warning(device, monkeypatch):
    def fail(launch):
        failed.append(launch)
        raise RuntimeError(f"gcc failed on launcher{len(failed)}.c")

    def trained(**options):
        parameters = make_parameters([(6, 5), (7,), (9,)], device=device)
        recipe = [gw.clip_norm(1.0), gw.adafactor(on=gw.matrices), gw.adamw()]
        opt = gw.Optimizer(parameters, recipe, **options)
        for seed in range(2):
            set_gradients(parameters, seed)
            opt.step()
        return flat(parameters), executors(opt)[0]

    failed = []
    monkeypatch.setattr(jit.Launch, "__call__", fail)
    monkeypatch.setitem(backends._DEFAULTS, device.type, "triton")
    monkeypatch.setattr(backends, "_warned", set())
    for module in probe, tasks:
        monkeypatch.setattr(module, "problem", module.problem.__wrapped__)

    with pytest.warns(UserWarning, match="gcc failed") as caught:
        weights, executor = trained()

    assert (len(caught), len(failed) > 1, executor.asynchronous) == (1, True, False)
    assert torch.equal(weights, trained(backend="torch")[0])


# Each replaces a piece of the kernel's source, and shows only in some places or for some values.
SUBTLE_FAULTS = {
    "the last element of a line": ("tl.minimum(length - at,", "tl.minimum(length - at - 1,"),
    "a write past the end": ("tl.minimum(length - at,", "tl.minimum(length - at + 1,"),
    "a closed gate": ("tl.load(scalars) != 0", "tl.load(scalars) >= 0"),
    "the second program": ("tl.program_id(0)", "(tl.program_id(0) & 2)"),
    "a chunk's offset": ("start = tl.load(row + 2) +", "start ="),
    "negative values": ("= tl.load(at0)", "= tl.abs(tl.load(at0))"),
}


@pytest.mark.parametrize("place", SUBTLE_FAULTS)
def test_the_probe_finds_a_fault_that_spares_most_elements(place, device, monkeypatch):
    parameters = make_parameters([(50,)], torch.float32)
    opt = gw.Optimizer(parameters, [gw.sgd(lr=0.1)], nonfinite="ignore")
    set_gradients(parameters, 0)
    opt.step()
    walk, source = commands(opt, Sweep)[-1].walk, emit.source
    assert probe.problem(walk, device) is None
    monkeypatch.setattr(emit, "source", lambda walk: source(walk).replace(*SUBTLE_FAULTS[place]))
    monkeypatch.setattr(jit, "sweep_kernel", jit.sweep_kernel.__wrapped__)

    assert "disagrees" in probe.problem.__wrapped__(walk, device)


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


def test_the_kernel_that_computes_a_calls_arguments_is_probed(device, monkeypatch):
    probed, launched, sweep = set(), set(), jit.Launch.sweep
    monkeypatch.setattr(probe, "problem", lambda walk, _: probed.add(walk))
    monkeypatch.setattr(jit.Launch, "sweep", lambda w, *a: launched.add(w) or sweep(w, *a))
    parameters = make_parameters([(4, 6)], device=device)
    set_gradients(parameters, 0)

    gw.Optimizer(parameters, [gw.muon()], backend="triton").step()

    assert len(launched) == 3
    assert launched <= probed
