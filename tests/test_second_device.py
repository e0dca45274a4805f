"""The torch back end on an emulated device, beside the same run on the CPU."""

from unittest import mock

import pytest
import torch
from torch import nn

import gradweld as gw
from gradweld.interop import cuda
from tests.models import Net, assert_same_change, flat, randn
from tests.recipes import RECIPES
from tests.second_device import DEVICE, second_device

KINDS = pytest.mark.parametrize("kind", ["cuda", "mps"])
# These ask for products in fp64, which MPS lacks.
IN_FP64 = {name for name, make in RECIPES.items() if "float64" in repr(make())}


def train(weights, opt, steps=6):
    for step in range(steps):
        for number, weight in enumerate(weights):
            weight.grad = randn(weight.shape, 10 * step + number).to(weight.dtype).to(weight.device)
        opt.step()
    assert opt.report.updates
    return flat([weight.detach().cpu() for weight in weights])


def compare(kind, run, tolerance):
    """`run` takes a device and a number of steps."""
    with second_device(kind):
        found = run(DEVICE, 6)
    assert_same_change(found, run("cpu", 6), run("cpu", 0), tolerance)


def on_net(make):
    def run(device, steps):
        torch.manual_seed(0)
        model = Net().float().to(device)
        return train([*model.parameters()], make(model), steps) if steps else flat(model)

    return run


@KINDS
@pytest.mark.parametrize("name", sorted(RECIPES.keys() - IN_FP64))
def test_a_recipe(name, kind):
    compare(kind, on_net(lambda w: gw.Optimizer(w, RECIPES[name](), backend="torch", seed=0)), 1e-3)


@KINDS
@pytest.mark.parametrize("name", ["Adafactor", "AdamW", "ASGD"])
def test_a_drop_in(name, kind):
    compare(kind, on_net(lambda w: getattr(gw.optim, name)(w.parameters(), backend="torch")), 1e-3)


@KINDS
@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("preset", [gw.presets.pretrain, gw.presets.finetune])
def test_a_preset(preset, low_memory, kind):
    def run(device, steps):
        torch.manual_seed(0)
        layers = nn.Embedding(20, 16), nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 20)
        model = nn.Sequential(*layers).to(device)
        recipe = preset(model, steps=10, low_memory=low_memory)
        opt = gw.Optimizer(model, recipe, backend="torch", seed=0)
        return train([*model.parameters()], opt, steps) if steps else flat(model)

    compare(kind, run, 2e-2)


@KINDS
@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_the_norm_neither_overflows_nor_vanishes(size, kind):
    with second_device(kind):
        weights = [torch.zeros(n).to(DEVICE).requires_grad_() for n in (100, 4)]
        opt = gw.Optimizer(weights, [gw.clip_norm(1.0), gw.sgd(1.0)])
        weights[0].grad, weights[1].grad = (
            torch.full((100,), size).to(DEVICE),
            0 * weights[1].detach(),
        )
        opt.step()
        assert opt.report.grad_norm == pytest.approx(10 * size, rel=1e-5, abs=0)


@KINDS
def test_no_gradient_goes_to_the_host(kind):
    with second_device(kind) as device:
        weights = [torch.ones(64, 64).to(DEVICE).requires_grad_() for _ in range(2)]
        opt = gw.optim.AdamW(weights)
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        opt.step()
        device.downloaded = 0
        opt.step()
    assert device.downloaded < 100


@KINDS
def test_adamw_moves_at_most_150_bytes_for_each_parameter(kind):
    """Its tensors are those of a transformer's block of width 384."""
    matrices = [(1152, 384), (384, 384), (1536, 384), (384, 1536)]
    shapes = [*matrices, *(shape[:1] for shape in matrices), *[(384,)] * 4]
    with second_device(kind) as device:
        weights = [torch.ones(shape).to(DEVICE).requires_grad_() for shape in shapes]
        opt = gw.optim.AdamW(weights)
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        opt.step()
        device.moved = 0
        opt.step()
    assert 28 < device.moved / sum(weight.numel() for weight in weights) <= 150


def failing_eigh(monkeypatch, status):
    eigh = torch.linalg.eigh

    def failing(x):
        if x.dtype is torch.float32:
            raise RuntimeError(f"cusolver error: CUSOLVER_STATUS_{status}, when calling `syevd`")
        return eigh(x)

    monkeypatch.setattr(torch.linalg, "eigh", failing)


@KINDS
def test_a_decomposition_that_the_gpus_library_fails_is_made_in_fp64(kind, monkeypatch):
    run = on_net(lambda m: gw.Optimizer(m, [gw.shampoo(start=1, relative_eps=1e-2), gw.sgd(0.1)]))
    wanted = run("cpu", 2)
    failing_eigh(monkeypatch, "EXECUTION_FAILED")
    with second_device(kind):
        found = run(DEVICE, 2)
    assert_same_change(found, wanted, run("cpu", 0), 1e-3)


def test_a_gpu_librarys_lack_of_memory_is_raised(monkeypatch):
    failing_eigh(monkeypatch, "ALLOC_FAILED")
    with pytest.raises(RuntimeError, match="ALLOC_FAILED"):
        on_net(lambda m: gw.Optimizer(m, [gw.shampoo(start=1), gw.sgd(0.1)]))("cpu", 1)


@pytest.mark.parametrize(("hip", "dtype"), [(None, torch.float16), ("7.0", torch.bfloat16)])
def test_the_gram_form_avoids_fp16_where_that_may_flush(hip, dtype, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    with second_device("cuda"):
        x = torch.randn(512, 1024).to(DEVICE)
        assert gw.linalg.iteration.polar(x, [(1.5, -0.5, 0)], 1.0, 0, None, "auto").dtype == dtype


def test_a_capture_on_rocm_asks_amds_runtime(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0.51831")
    with mock.patch("ctypes.CDLL") as load:
        assert cuda._capture_mode_exchange() is load().hipThreadExchangeStreamCaptureMode
    assert "amdhip64" in load.call_args_list[0].args[0]
