"""How often a window goes over the gradients outside autograd, and how often it waits."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gradweld as gw
from tests import host_route

SIZE = 5000


class Sweeps(TorchDispatchMode):
    """Counts the ops besides autograd's own that take a tensor as large as a gradient."""

    def __init__(self):
        super().__init__()
        self.tensors, self.has_fp32 = 0, False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_autograds = torch._C._current_graph_task_id() >= 0 and "foreach" not in op.__name__
        if not (is_autograds or op.is_view):
            large = [t for t in tree_leaves(args[:1]) if getattr(t, "shape", None) == (SIZE,)]
            self.tensors += len(large)
            made = [t for t in tree_leaves(result) if getattr(t, "shape", None) == (SIZE,)]
            self.has_fp32 |= any(t.dtype is torch.float32 for t in made)
        return result


def run_window(passes, way="mean", dtype=torch.float32, weight=int, **options):
    """Two trained tensors and one that nobody owns. It gives the sweeps of the second window."""
    tensors = [nn.Parameter(torch.ones(SIZE, dtype=dtype)) for _ in range(3)]
    opt = gw.Optimizer(tensors[:2], [gw.sgd(lr=0.01)], **options)
    total = weight(sum(range(2, passes + 2))) if way == "total" else None
    for _ in range(2):
        losses = [sum((p * p).sum() for p in tensors) for _ in range(passes)]
        with Sweeps() as sweeps:
            for number, loss in enumerate(losses, 1):
                with opt.no_sync(number < passes) if way == "no_sync" else nullcontext():
                    if way == "scale":
                        opt.scale(loss).backward()
                        opt.add_weight(weight(number + 1))
                    else:
                        opt.backward(loss, weight(number + 1), total=total)
            opt.step()
        opt.zero_grad()
        tensors[2].grad = None
    assert opt.report.updates == 2
    return sweeps


@pytest.mark.parametrize(
    ("passes", "way", "expected"),
    [(1, "mean", 0), (4, "total", 0), (4, "no_sync", 1), (4, "mean", 3), (4, "scale", 7)],
)
def test_the_sweeps_of_a_window(passes, way, expected):
    assert run_window(passes, way).tensors == 3 * expected


def test_a_sum_needs_no_sweep():
    assert run_window(4, average=False).tensors == 0


@pytest.mark.parametrize(("passes", "wide"), [(16, False), (17, True)])
def test_only_more_than_16_passes_of_16_bits_take_an_fp32_buffer(passes, wide):
    assert run_window(passes, dtype=torch.bfloat16).has_fp32 == wide


@pytest.mark.parametrize("weight", [int, torch.tensor])
@pytest.mark.parametrize("way", ["mean", "total", "no_sync", "scale"])
@pytest.mark.parametrize(("passes", "dtype"), [(3, torch.float32), (18, torch.bfloat16)])
def test_on_a_device_no_call_waits(passes, dtype, way, weight):
    with host_route.enabled():
        run_window(passes, way, dtype, weight)


def test_on_a_device_only_the_overflow_of_another_leaf_is_waited_for(monkeypatch):
    with host_route.enabled():
        run_window(3, loss_scale=8)
        monkeypatch.delitem(host_route.MAY_WAIT, "OtherLeaves.drop_if_overflowed")
        with pytest.raises(pytest.fail.Exception, match=r"backward\(\) would wait"):
            run_window(3, loss_scale=8)
