"""The memory limit: a bare loop that reads and writes as many bytes as a plan, and no more.

It shares no code with gradweld's kernels but the call into OpenMP.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from benchmarks.harness import Step
from gradweld.compiler.lower.llvm import jit, threads

_BLOCK = 65536
_VECTOR = "<16 x float>"


def mover(elements: int, passes: Sequence[tuple[int, int]]) -> Step:
    """`passes` gives for each pass the fp32 arrays that it reads, and of those, also writes."""
    blocks = elements // _BLOCK
    # Allocated as a step's are: gradient and weight by torch, state by numpy, in huge pages.
    count, size = max(reads for reads, _ in passes), blocks * _BLOCK
    arrays = [torch.ones(size) if n < 2 else _aligned_ones(size) for n in range(count)]
    job = np.array([0, blocks, *(array.data_ptr() for array in arrays), *[0] * 8], np.int64)
    kernels = [_compile(reads, writes, sink=2 + len(arrays)) for reads, writes in passes]

    def step() -> object:
        for kernel in kernels:
            job[0] = 0
            threads.run(kernel, job.ctypes.data, torch.get_num_threads())
        return arrays

    return step


def _aligned_ones(size: int) -> torch.Tensor:
    array = np.ones(size + 16, np.float32)
    return torch.from_numpy(array[-array.ctypes.data % 64 // 4 :][:size])


def _compile(reads: int, writes: int, sink: int) -> jit.Compiled:
    entry, body = [], []
    for n in range(reads):
        entry += [
            f"%w{n} = getelementptr i64, ptr %job, i64 {2 + n}",
            f"%p{n} = load ptr, ptr %w{n}",
        ]
        body += [
            f"%a{n} = getelementptr float, ptr %p{n}, i64 %i",
            f"%x{n} = load {_VECTOR}, ptr %a{n}, align 4",
            f"%s{n} = fadd {_VECTOR} %x{n}, {f'%s{n - 1}' if n else 'zeroinitializer'}",
        ]
    for n in range(reads - writes, reads):
        body += [f"%y{n} = fneg {_VECTOR} %x{n}", f"store {_VECTOR} %y{n}, ptr %a{n}, align 4"]
    newline = "\n"
    text = f"""
    define void @kernel(ptr %job) {{
    entry:
      {newline.join(entry)}
      %last = getelementptr i64, ptr %job, i64 1
      %blocks = load i64, ptr %last
      %sink = getelementptr i64, ptr %job, i64 {sink}
      br label %next
    next:
      %block = atomicrmw add ptr %job, i64 1 monotonic
      %start = mul i64 %block, {_BLOCK}
      %stop = add i64 %start, {_BLOCK}
      %more = icmp slt i64 %block, %blocks
      br i1 %more, label %loop, label %done
    loop:
      %i = phi i64 [%start, %next], [%j, %loop]
      %sum = phi {_VECTOR} [zeroinitializer, %next], [%total, %loop]
      {newline.join(body)}
      %total = fadd {_VECTOR} %sum, %s{reads - 1}
      %j = add i64 %i, 16
      %again = icmp slt i64 %j, %stop
      br i1 %again, label %loop, label %keep
    keep:
      store volatile {_VECTOR} %total, ptr %sink, align 4
      br label %next
    done:
      ret void
    }}"""
    return jit.assemble(text, jit.host())
