"""What matters only where thousands of threads run at once, as far as a CPU can show it."""

import pytest
import torch

import gradweld as gw
from gradweld.compiler.lower import chunks
from gradweld.compiler.lower.triton import emit, jit
from tests.lower.triton.ahead_of_time import walks
from tests.models import assert_same_change, flat, make_parameters, set_gradients


def update_source(recipe, dtype=torch.float32, **options):
    source = emit.source(walks(recipe, dtype, options)[-1])
    return source[source.index("while at < whole") : source.index("while at < length")]


def test_all_loads_are_issued_before_the_first_root():
    source = update_source([gw.adamw(), gw.ema(0.9)])
    assert source.rindex("tl.load") < source.index("tl.sqrt_rn")


def test_only_a_store_that_could_overtake_a_load_waits_for_all_threads():
    @gw.rule(state=["last"])
    def difference(g, p, s):
        change, s.last = g - s.last, g
        return change

    assert "barrier" in update_source([difference(lr=0.1)])
    assert "barrier" in update_source([gw.adamw()], state_dtype=torch.int8)
    assert "barrier" not in update_source([gw.adamw(), gw.ema(0.9)], torch.bfloat16)


def test_a_reduction_across_lines_is_shared_among_many_programs(device, monkeypatch):
    tables, sweep = [], jit.Launch.sweep
    monkeypatch.setattr(jit.Launch, "sweep", lambda *args: tables.append(args[1]) or sweep(*args))
    ours, theirs = make_parameters([(65, 258)], device=device), make_parameters([(65, 258)])
    start = flat(ours)

    for parameters, backend in (ours, "triton"), (theirs, "torch"):
        set_gradients(parameters, 0)
        recipe = [gw.centralize(dim=1), gw.sgd(lr=0.1)]
        gw.Optimizer(parameters, recipe, backend=backend, nonfinite="ignore").step()

    assert_same_change(ours, theirs, start)
    sizes = tables[-2][:, [chunks.LINES, chunks.LENGTH]].tolist()
    assert sizes == [[64, 256], [64, 2], [1, 256], [1, 2]]


def test_constants_are_made_on_the_device_once(device, monkeypatch):
    parameters = make_parameters([(7,)], device=device)
    opt = gw.Optimizer(parameters, [gw.clip_norm(1.0), gw.sgd(lr=0.1)], backend="triton")
    set_gradients(parameters, 0)
    opt.step()

    monkeypatch.setattr(torch, "full", lambda *_, **__: pytest.fail("a constant was made again"))
    opt.step()
