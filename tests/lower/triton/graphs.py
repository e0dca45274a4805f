"""Capturing work for replays: in a CUDA graph, or on a CPU in a list of the recorded calls."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from gradweld.compiler.lower import reference
from gradweld.compiler.lower.triton import jit
from gradweld.interop import cuda


def capture(work, device):
    """The function that replays `work()`. As in a CUDA graph, capturing writes to nothing."""
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay
    recorder = _Recorder()
    with (
        mock.patch.object(cuda, "is_capturing", side_effect=lambda: recorder.is_on),
        mock.patch.object(cuda, "outside_capture", recorder.paused),
        mock.patch.object(jit.Launch, "__call__", lambda launch: recorder.launch(launch)),
        # The CPU stands for a device here, whose conditions Python cannot read.
        mock.patch.object(reference, "_same_as", return_value=None),
        recorder,
    ):
        work()
    return recorder.replay


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.is_on = True
        self._calls = []
        self._launch = jit.Launch.__call__

    @contextmanager
    def paused(self):
        was_on, self.is_on = self.is_on, False
        try:
            with _disable_current_modes():
                yield
        finally:
            self.is_on = was_on

    def launch(self, launch):
        if self.is_on:
            self._calls.append(partial(self._launch, launch))
        else:
            self._launch(launch)

    @torch.no_grad()
    def replay(self):
        for call in self._calls:
            call()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        call = partial(func, *args, **(kwargs or {}))
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return call()
        if func._schema.is_mutable:
            self._calls.append(call)
            return (kwargs or {}).get("out", args[0]) if func._schema.returns else None
        results = call()
        self._calls.append(partial(_write_again, call, results))
        return results


def _write_again(call, results):
    for old, new in zip(tree_leaves(results), tree_leaves(call()), strict=True):
        if isinstance(old, torch.Tensor):
            old.data.copy_(new)
