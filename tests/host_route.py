"""The route that a step takes on CUDA, over the CPU's kernels. `pytest --host-route` turns it on.

The small values stay in a copy that stands for the device's, and outcomes are read late. Every
tensor that is not pinned or made from an array stands for one on the device. A training call in
which gradweld reads such a tensor fails the test, since on a GPU it would wait.
"""

import ctypes
import functools
import math
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradweld as gw
from gradweld.compiler.lower import backends
from gradweld.engine.gradients.weights import checked_weight
from gradweld.engine.monitor.losses import WindowLoss
from gradweld.engine.monitor.monitor import Monitor
from gradweld.engine.step import Engine
from gradweld.interop import cuda
from gradweld.interop.tensors import arena
from gradweld.runtime.execute import native, prepare, tasks
from gradweld.runtime.execute.device import DeviceExecutor
from gradweld.runtime.execute.executor import Executor
from gradweld.runtime.program.commands import Sweep

TRAINING_CALLS = ("backward", "scale", "add_weight", "unscale", "step", "flush", "zero_grad")
# The functions and modules that may wait, as docs/reference/gpu.md says.
MAY_WAIT = {
    "gradweld.recipe.arguments": "an argument that is a tensor",
    "gradweld.transforms.sparse": "a round of `sparse`",
    "JointCall.__call__": "a torch optimizer as a rule",
    "announce_step": "DDP's `join()`",
    "export": "tensors that a transform hands to Python, as in a round of `sparse`",
    "is_clear": "gradients that other code has zeroed",
    "Strays.found_them_cleared": "a plain backward pass after a weighted one",
    "OtherLeaves.drop_if_overflowed": "a leaf outside the optimizer, under a loss scale",
    "Peers._hear_at_once": "the first exchange of weights",
    "Peers._tell": "a pipeline, or DDP's `join()`",
    "run_schedule": "a pipeline",
    "RanksExecutor._hear_at_once": "a step on several ranks that is unlike the last",
    "Tie.summed": "a weight that pipeline stages share",
    "ListedRows.take": "a sparse gradient",
    "StackedFunction._attempt": "a decomposition",
    "Monitor.measured": "a monitor's histograms",
    "notice_skip": "an outside GradScaler, which has waited itself",
}

_aten = torch.ops.aten
_WAITING_OPS = {_aten._linalg_check_errors, _aten.is_nonzero}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

# The arguments of `enabled` while it is, for the ranks of a world.
setting = None
# The training call that is running.
_call = None


@contextmanager
def enabled(prompt=False):
    """Optimizers that are built in here take the route.

    With `prompt`, an outcome is read at once if it brings a warning, an error or a monitor's
    figures, as tests for any device expect.
    """
    replacements = [
        (sys.modules[__name__], "setting", {"prompt": prompt}),
        (backends, "ASYNCHRONOUS", {*backends.ASYNCHRONOUS, "llvm"}),
        (native, "Stretch", functools.partial(_stretch, native.Stretch)),
        (tasks, "problem", lambda device: None),
        (tasks, "launches", functools.partial(_small_ops, native.Stretch)),
        _wrapped(DeviceExecutor, "_steps", _steps),
        _wrapped(prepare.Executors, "step", _excusing),
        _wrapped(Executor, "_set_scale", _excusing),
        _wrapped(cuda.Download, "start", _start_download),
        _wrapped(cuda.Download, "wait", _wait_for_download),
        *(_wrapped(torch.Tensor, name, _reading) for name in ("tolist", "numpy", "cpu")),
        _wrapped(torch, "from_numpy", _on_host),
        _wrapped(cuda, "pinned", _on_host),
        (torch.Tensor, "is_cpu", property(_is_cpu)),
        (torch.Tensor, "is_cuda", property(_is_cuda)),
        *(_wrapped(gw.Optimizer, name, _watching) for name in TRAINING_CALLS),
    ]
    with ExitStack() as stack:
        for replacement in replacements + [_wrapped(Engine, "step", _announcing)] * prompt:
            stack.enter_context(mock.patch.object(*replacement))
        yield


def _announcing(original, engine, *args, **kwargs):
    original(engine, *args, **kwargs)
    if (call := engine.outcomes.pending) is not None:
        if engine.observer(Monitor) is not None or any(map(_has_news, call.executors)):
            _excusing(engine.outcomes.settle)


def _has_news(executor):
    values, outputs = _memory(executor.buffers.values), executor.program.outputs
    squared_norm, *_, wrote = values[outputs.summary.range]
    return not (math.isfinite(squared_norm) and (wrote or not outputs.status.size))


def _wrapped(owner, name, wrapper):
    original = getattr(owner, name)
    return owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k))


def _memory(tensor):
    """As `tensor.numpy()`, which would count as a wait."""
    kind = ctypes.c_double if tensor.is_floating_point() else ctypes.c_int64
    return np.ctypeslib.as_array((kind * len(tensor)).from_address(tensor.data_ptr()))


def _steps(original, executor, commands):
    steps = []
    for command in commands:
        is_compiled = isinstance(command, Sweep) and command.backend == "llvm"
        steps += executor._on_host([command]) if is_compiled else original(executor, [command])
    return steps


def _stretch(original, work, buffers):
    """A sweep sees only what has been sent to the device: its values and its pointers."""
    if not isinstance(work[0] if work else None, Sweep) or not _on_device(buffers.values):
        return original(work, buffers)
    pointers = buffers.pointers_on(buffers.values.device)
    there = SimpleNamespace(host=_memory(buffers.values), pointers=_memory(pointers.tensor))
    run = original(work, there)
    return lambda: (pointers.update(buffers.pointers), run())


def _small_ops(stretch, ops, values, inbox, received, serial):
    there = SimpleNamespace(host=_memory(values), pointers=np.zeros(0))
    return [*tasks.in_torch([], values, inbox, received, serial), stretch(ops, there)]


def _on_host(original, *args):
    tensor = original(*args)
    # The arena gives the state its memory, on a CPU from arrays.
    if next(_callers()).f_globals["__name__"] != arena.__name__:
        tensor.untyped_storage().is_on_host = True
    return tensor


def _on_device(tensor):
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return isinstance(tensor, torch.Tensor)
    return not hasattr(tensor.untyped_storage(), "is_on_host")


class _Call(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits, self.downloads, self.is_excused = [], [], False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if _would_wait(func, args, kwargs or {}):
            self.note(func)
        return func(*args, **(kwargs or {}))

    def note(self, what):
        frames = list(_callers())
        names = [(frame.f_globals["__name__"], frame.f_code.co_qualname) for frame in frames]
        if _is_ours(frames[0]) and not any(name in MAY_WAIT for each in names for name in each):
            self.waits.append(f"{what} at {' < '.join(map(_place, frames[:4]))}")


def _would_wait(func, args, kwargs):
    if func.overloadpacket is _aten.index:
        return any(i is not None and i.dtype is torch.bool and _on_device(i) for i in args[1])
    if func.overloadpacket is _aten.copy_:
        is_async = kwargs.get("non_blocking") or args[2:] == (True,)
        return _on_device(args[0]) != _on_device(args[1]) and not is_async
    waits = func.overloadpacket in _WAITING_OPS or not _WAITING_TAGS.isdisjoint(func.tags)
    return waits and "output_size" not in kwargs and _on_device(args[0])


def _callers():
    """The running frames but torch's and this file's. Autograd's engine does count as a caller."""
    frame = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        is_torch = module.partition(".")[0] == "torch" and module != "torch.autograd.graph"
        if module and module != __name__ and not is_torch:
            yield frame
        frame = frame.f_back


def _place(frame):
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith("gradweld.")


def _watching(original, *args, **kwargs):
    """A call that raises may wait, to say what is wrong."""
    global _call
    if _call is not None or torch.compiler.is_compiling():
        return original(*args, **kwargs)
    _call = call = _Call()
    try:
        with call:
            result = original(*args, **kwargs)
    finally:
        _call = None
    if call.waits and not call.is_excused:
        pytest.fail(f"{original.__name__}() would wait for a GPU: " + ", ".join(set(call.waits)))
    return result


def _excusing(original, *args, **kwargs):
    """A step may wait if it builds its program, or if that keeps its values on the host."""
    if _call is not None:
        _call.is_excused = True
    return original(*args, **kwargs)


def _reading(original, tensor, *args, **kwargs):
    if _call is not None and _on_device(tensor):
        _call.note(f"{original.__name__}()")
    return original(tensor, *args, **kwargs)


def _is_cpu(tensor):
    on_device = _is_ours(sys._getframe(1)) and _on_device(tensor)
    return tensor.device.type == "cpu" and not on_device


def _is_cuda(tensor):
    """Only a window's weight and loss may pass for CUDA's: other code would use streams."""
    askers = checked_weight.__code__, WindowLoss.close.__code__
    return sys._getframe(1).f_code in askers and _on_device(tensor)


def _start_download(original, download):
    if _call is not None:
        _call.downloads.append(download)
    original(download)


def _wait_for_download(original, download):
    """An earlier step's outcome may be read."""
    if _call is not None and download in _call.downloads:
        _call.note("reading this step's outcome")
    with mock.patch.object(sys.modules[__name__], "_call", None):
        return original(download)
