"""A driver for Triton that compiles for an sm_90 GPU, and runs the PTX on this CPU."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from gradweld.compiler.lower.triton import jit
from tests.lower.triton.ptx.translate import translate

_FAULTS = {-1: "a misaligned address", -2: "threads that do not meet at a barrier"}


def install():
    triton.runtime.driver.set_active(Driver())
    # So that gradweld gives CPU tensors to Triton.
    jit.interpreting = lambda: True


class Launcher:
    # Blocks, warps and threads run from the last to the first.
    in_reverse = False

    def __init__(self, _, metadata):
        self._warps = metadata.num_warps
        ptx = get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")
        self._launch = _compiled(Path(ptx).read_text()).launch

    def __call__(self, blocks, *rest):
        # Before the kernel's own come two more sizes, the stream, the function, metadata and hooks.
        addresses = [tensor.data_ptr() for tensor in rest[8:]]
        arguments = (ctypes.c_uint64 * (len(addresses) + 2))(*addresses)
        if fault := self._launch(blocks, self._warps, self.in_reverse, arguments):
            raise RuntimeError(f"the kernel has {_FAULTS[fault]}")


class _Modules:
    def load_binary(self, name, kernel, shared, device):
        """The module, the function, its registers, its spills, and the most threads."""
        return 1, kernel, 0, 0, 1024

    def unload_module(self, module):
        pass

    def get_device_properties(self, device):
        return {"max_shared_mem": 2**16}


class Driver:
    utils = _Modules()
    launcher_cls = Launcher

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


@functools.cache
def _compiled(ptx):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        flags = ["-O0", "-fwrapv", "-ffp-contract=off", "-w", "-shared", "-fPIC"]
        command = ["cc", *flags, "-xc", "-", "-o", library, "-lm"]
        subprocess.run(command, input=translate(ptx), text=True, check=True)
        return ctypes.CDLL(library)
