"""What a kernel over raw pointers could get wrong: tails, layouts, threads and long sums."""

import ctypes
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn

import gradweld as gw
from gradweld.compiler.lower.llvm import jit, threads
from tests.models import (
    assert_identical,
    assert_same_change,
    flat,
    make_net,
    make_parameters,
    randn,
    set_gradients,
    snapshot,
    tensors,
    train,
    twins,
)
from tests.processes import run_script
from tests.programs import launches
from tests.recipes import shrink_columns, unit_momentum

FENCE = 64
# Every tail of the widest unrolled loop, and both sides of the usual chunk sizes.
LENGTHS = [*range(131), *(2**k + d for k in (10, 12, 14, 15, 16) for d in (-1, 0, 1))]


def full_recipe():
    return [gw.clip_norm(1.0), gw.adamw(lr=0.1), gw.ema(0.9)]


def unit_recipe():
    return [unit_momentum(lr=0.1), shrink_columns(2.0, on=gw.matrices)]


def run(parameters, recipe, backend, relay=lambda g: g, steps=2):
    opt = gw.Optimizer(parameters, recipe, backend=backend)
    for step in range(steps):
        set_gradients(parameters, step)
        for p in tensors(parameters):
            p.grad = relay(p.grad)
        opt.step()
    return opt


def assert_same_results(parameters, opt, reference, reference_opt):
    """Element by element, since a norm would hide one wrong element of a tail."""
    ours, theirs = snapshot(parameters, opt), snapshot(reference, reference_opt)
    tolerance = 1e-12 if tensors(parameters)[0].dtype == torch.float64 else 2e-6
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def misaligned(tensor):
    """A copy at an odd address, as weights mapped from a safetensors file are."""
    if not tensor.is_cpu:
        pytest.skip("only host memory can be misaligned")
    memory = bytearray(tensor.nbytes + 1)
    copy = torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)
    copy.numpy()[...] = tensor.numpy()
    assert copy.data_ptr() % 2
    return copy


def strided(tensor):
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], dim=-1)[..., 0]


LAYOUTS = {
    "contiguous": lambda t: t,
    "misaligned": misaligned,
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "strided": strided,
}


def test_every_tail_length_and_empty_and_0d_tensors(compiled_backend, dtype, device):
    shapes = [(), (0, 3), (3, 0), (1, 1), *((n,) for n in LENGTHS)]
    parameters, reference = (make_parameters(shapes, dtype, device) for _ in range(2))

    opt = run(parameters, full_recipe(), compiled_backend)

    assert_same_results(parameters, opt, reference, run(reference, full_recipe(), "torch"))


@pytest.mark.parametrize(
    ("recipe", "shapes"),
    [
        (full_recipe, [(), *((n,) for n in range(70))]),
        (unit_recipe, [(3, n) for n in range(16, 50)]),
    ],
    ids=["elementwise", "by unit"],
)
def test_nothing_outside_a_tensor_is_written_or_used(
    recipe, shapes, compiled_backend, dtype, device
):
    fences = []

    def fenced(tensor, value):
        memory = tensor.new_full([tensor.numel() + 2 * FENCE], value)
        fences.extend((part, part.clone()) for part in (memory[:FENCE], memory[-FENCE:]))
        return memory[FENCE:-FENCE].view(tensor.shape).copy_(tensor)

    reference = make_parameters(shapes, dtype, device)
    parameters = {name: nn.Parameter(fenced(p.detach(), 7.0)) for name, p in reference.items()}
    opt = gw.Optimizer(parameters, recipe(), backend=compiled_backend)
    for state in opt.state.values():
        state.update({key: fenced(value, 7.0) for key, value in state.items() if value.ndim})

    for step in range(2):
        set_gradients(parameters, step)
        for p in parameters.values():
            p.grad = fenced(p.grad, torch.nan)
        opt.step()

    assert_identical(*zip(*fences, strict=True))
    assert_same_results(parameters, opt, reference, run(reference, recipe(), "torch"))


@pytest.mark.sampled
@pytest.mark.parametrize("recipe", [full_recipe, unit_recipe])
@pytest.mark.parametrize("gradient_layout", LAYOUTS)
@pytest.mark.parametrize("weight_layout", LAYOUTS)
def test_any_layout_gives_the_same_update(weight_layout, gradient_layout, recipe, backend, device):
    reference = make_parameters([(18, 17, 3, 7)], torch.float32, device)
    weight = nn.Parameter(LAYOUTS[weight_layout](reference["p0"].detach().clone()))
    place = weight.data_ptr(), weight.stride()

    opt = run([weight], recipe(), backend, relay=LAYOUTS[gradient_layout])

    assert_same_results([weight], opt, reference, run(reference, recipe(), "torch"))
    assert (weight.data_ptr(), weight.stride()) == place


def test_the_gaps_of_a_strided_weight_are_left_alone(backend, device):
    matrix = randn((40, 6), 0, device=device)
    before = matrix.clone()

    run([nn.Parameter(matrix[:, 1]), nn.Parameter(matrix[:, 3:5])], full_recipe(), backend)

    assert (matrix != before).any(0).tolist() == [False, True, False, True, True, False]


def test_a_gradient_of_stride_zero(backend, device):
    p = nn.Parameter(torch.zeros(50, 3, device=device))
    opt = gw.Optimizer([p], [gw.sgd(lr=1.0)], backend=backend)

    p.grad = torch.ones_like(p)
    opt.step()
    p.grad = torch.tensor([1.0, 2.0, 3.0], device=device).expand(50, 3)
    opt.step()

    assert p.tolist() == [[-2, -3, -4]] * 50


def test_misaligned_weights_stay_on_the_fast_path():
    model = make_net(torch.float32)
    aligned = gw.Optimizer(model, full_recipe()).explain()
    for p in model.parameters():
        p.data = misaligned(p.data)

    assert gw.Optimizer(model, full_recipe()).explain() == aligned


def move_storage(model):
    for p in model.parameters():
        p.data = p.data.clone()


def transpose_in_place(model):
    # The same pointer, shape and version; only the strides tell.
    weight = model.hidden.weight
    values = weight.detach().clone()
    weight.data = weight.data.view(36, 19).t().copy_(values)


@pytest.mark.parametrize(
    "change",
    [move_storage, transpose_in_place, lambda m: m.to(memory_format=torch.channels_last)],
    ids=["new storage", "new strides", "channels_last"],
)
def test_weights_may_move_between_steps(change, backend, device):
    model, reference = twins(device=device)
    start = flat(model)
    opt = gw.Optimizer(model, [gw.adamw(lr=0.01)], backend=backend)

    train(model, opt, 2)
    change(model)
    train(model, opt, range(2, 4))
    train(reference, torch.optim.AdamW(reference.parameters(), lr=0.01), 4)

    assert_same_change(model, reference, start)


def test_weights_may_change_dtype_between_steps(backend, device):
    model, reference = twins(torch.float32, device)
    start = flat(model)
    opt = gw.Optimizer(model, [gw.adamw(lr=0.01)], backend=backend)

    train(model, opt, 2)
    train(model.double(), opt, range(2, 4))
    train(reference, torch.optim.AdamW(reference.parameters(), lr=0.01), 4)

    assert_same_change(model, reference, start)


def test_one_norm_spans_tensors_of_different_dtypes(backend, device):
    parameters = [
        nn.Parameter(torch.zeros(n, dtype=dtype, device=device))
        for n, dtype in [(9, torch.float32), (16, torch.float64)]
    ]
    for p in parameters:
        p.grad = torch.ones_like(p)

    gw.Optimizer(parameters, [gw.clip_norm(1.0), gw.sgd(lr=1.0)], backend=backend).step()

    assert flat(parameters).tolist() == pytest.approx([-1 / 5] * 25)


@pytest.mark.parametrize("openmp", [True, False], ids=["openmp", "thread pool"])
@pytest.mark.parametrize("recipe", [full_recipe, unit_recipe])
def test_llvm_gives_the_same_bits_on_any_number_of_threads(recipe, openmp, dtype, monkeypatch):
    used, launch, parallel = set(), threads.run, threads.openmp()
    monkeypatch.setattr(threads, "run", lambda *args: used.add(args[-1]) or launch(*args))
    if openmp and parallel is not None:
        noted = ctypes.CFUNCTYPE(None, *parallel.argtypes)(
            lambda *args: used.add(args[2]) or parallel(*args)
        )
    monkeypatch.setattr(threads, "openmp", lambda: noted if openmp and parallel else None)

    def result(count):
        torch.set_num_threads(count)
        parameters = make_parameters([(601, 517), (100_003,), (33, 65)], dtype)
        opt = run(parameters, recipe(), "llvm")
        torch.set_num_threads(1)
        return snapshot(parameters, opt), opt.report.grad_norm

    expected = result(1)
    for count in (2, 3):
        assert_identical(result(count), expected)
    assert max(used) > 1, "the tensors are too small to be shared out"


def test_the_norm_of_forty_million_values_is_accurate(backend, device):
    block = randn(40_000, 0, torch.float32, device)
    p = nn.Parameter(torch.zeros(40_000_000, device=device))
    p.grad = block.repeat(1000)
    opt = gw.Optimizer([p], [gw.clip_norm(1.0), gw.sgd(lr=1.0)], backend=backend)

    opt.step()

    norm = block.double().norm().item() * 1000**0.5
    assert opt.report.grad_norm == pytest.approx(norm, rel=1e-6)
    assert p[-1].item() == pytest.approx(-block[-1].item() / norm, rel=1e-6)


@pytest.mark.parametrize("size", [1e20, 1e-25])
def test_gradients_whose_squares_leave_fp32_have_a_true_norm(size, backend, device):
    p = nn.Parameter(torch.zeros(100, device=device))
    p.grad = torch.full_like(p, size)
    opt = gw.Optimizer([p], [gw.clip_norm(1.0), gw.sgd(lr=1.0)], backend=backend)

    opt.step()

    assert opt.report.grad_norm == pytest.approx(10 * size, rel=1e-6, abs=0)
    assert p.tolist() == pytest.approx([-min(size, 0.1)] * 100, rel=1e-6, abs=0)


def test_launches_and_compiles_do_not_grow_with_the_model():
    run(make_parameters([(3, 3)]), full_recipe(), "llvm", steps=1)
    compiled = jit.compile.cache_info().misses

    opt = run(make_parameters([(n, 5) for n in range(1, 200)]), full_recipe(), "llvm", steps=1)

    assert launches(opt) == 2
    assert jit.compile.cache_info().misses == compiled


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_step_needs_no_compiler_and_no_model_sized_temporary():
    script = """
        import torch, gradweld as gw
        torch.compile = None

        def peak_kb():  # Unlike ru_maxrss, this is not inherited from pytest.
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

        def step(size):
            p = torch.nn.Parameter(torch.ones(size))
            p.grad = torch.ones(size)
            opt = gw.Optimizer([p], [gw.clip_norm(1.0), gw.adamw(), gw.ema(0.9)], backend="llvm")
            for state in opt.state[p].values():
                state.mul_(1)  # Untouched pages do not count yet.
            before = peak_kb()
            opt.step()
            assert p[-1] < 1
            return peak_kb() - before

        step(10)  # Loads LLVM.
        print(step(10_000_000))
    """
    command = ["env", "PATH=", sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 16 * 1024


def test_a_named_back_end_never_falls_back():
    # A process of its own, since in this one Triton's interpreter may accept CPU tensors.
    script = """
        import os
        os.environ.pop("TRITON_INTERPRET", None)
        import pytest, torch, gradweld as gw

        p = torch.nn.Parameter(torch.zeros(1))
        p.grad = torch.ones(1)
        with pytest.raises(gw.RecipeError, match='backend="triton" cannot run weight'):
            gw.Optimizer({"weight": p}, [gw.sgd(lr=1.0)], backend="triton").step()
        print(p.item())
        gw.Optimizer({"weight": p}, [gw.sgd(lr=1.0)], backend="torch").step()
        print(p.item())
    """
    assert run_script(script).split() == ["0.0", "-1.0"]


def test_a_meta_tensor_is_refused_under_a_named_back_end():
    p = nn.Parameter(torch.zeros(3, device="meta"))
    p.grad = torch.zeros_like(p)

    with pytest.raises(gw.RecipeError, match="meta"):
        gw.Optimizer({"weight": p}, [gw.sgd()], backend="llvm").step()


@pytest.mark.slow
def test_the_last_of_more_than_two_billion_elements_is_updated(compiled_backend, device):
    p = nn.Parameter(torch.zeros(2**31 + 5, device=device))
    p.grad = torch.zeros_like(p)
    p.grad[-1] = 1

    gw.Optimizer([p], [gw.sgd(lr=1.0)], backend=compiled_backend).step()

    assert p[-2:].tolist() == [0, -1]
