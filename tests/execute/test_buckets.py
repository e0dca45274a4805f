"""The torch back end's count of ops, each of which is a launch on an accelerator."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradweld as gw
from gradweld.runtime.execute import buckets
from tests.models import make_parameters, set_gradients


class Ops(TorchDispatchMode):
    """Counts the ops that give or write tensors, by whether those are single numbers."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and isinstance(result, torch.Tensor):
            self.counts["tensors" if result.ndim else "numbers"] += 1
        return result


def counted(shapes):
    parameters = make_parameters(shapes, torch.float32)
    opt = gw.Optimizer(parameters, [gw.clip_norm(1.0), gw.adamw(), gw.ema(0.9)], backend="torch")
    set_gradients(parameters, 0)
    opt.step()
    with Ops() as ops:
        opt.step()
    return ops.counts


def test_ops_grow_with_the_buckets_and_scalars_are_prepared_once(monkeypatch):
    monkeypatch.setattr(buckets, "_ON_CPU", 1000)
    large, small = [(1000,)], [(100,)] * 10

    few, many = counted(large + small), counted(5 * (large + small))

    assert many["numbers"] == few["numbers"]
    assert many["tensors"] == 5 * few["tensors"]
    # There are 10 buckets.
    assert many["tensors"] < 10 * 50
