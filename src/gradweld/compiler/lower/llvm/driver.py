"""The native loop that runs a list of instructions: arithmetic on small values, and kernels.

It is compiled once, whatever the recipe. An instruction is a row of `WIDTH` 64-bit integers. The
first is the op's place in `OPS`, and the rest are:

| Op | Row |
|---|---|
| elementwise | count, out, and for each of up to three arguments its address and its step |
| take | count, out, source, index |
| sum, max | count, out, source, index, bounds |
| kernel | whether to use threads, the kernel's address, its job's address |

Values are fp64. A step is 1, or 0 for an argument that is one number.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

from gradweld.compiler.lower.llvm import jit
from gradweld.compiler.lower.llvm.builder import Builder, Typed
from gradweld.compiler.lower.llvm.ops import compute

_ARITY = {
    **dict.fromkeys(("neg", "abs", "sqrt", "exp", "log", "tanh", "floor", "copy"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "minimum", "maximum", "lt", "le", "eq", "ne"), 2),
    "where": 3,
}
OPS = (*_ARITY, "pow", "take", "sum", "max", "kernel")
WIDTH = 9


@functools.cache
def function(target: jit.Target) -> tuple[Any, jit.Compiled]:
    """`run(rows, count, parallel, threads)`, and the code behind it.

    `parallel` is the address of OpenMP's `GOMP_parallel`. If it is 0, `run` stops at a kernel that
    wants several threads. The result is the number of instructions done.
    """
    compiled = jit.assemble(_DriverEmitter().emit(), target)
    word = ctypes.c_int64
    return ctypes.CFUNCTYPE(word, *[word] * 4)(compiled.address), compiled


class _DriverEmitter:
    def __init__(self) -> None:
        self.b = Builder(1)
        self.real = self.b.vector("double")

    def emit(self) -> str:
        b = self.b
        with b.loop(Typed("i64", "%count"), step=1) as loop:
            self.number = loop.counter
            self.row = b.offset("i64", Typed("ptr", "%rows"), b.binary("mul", loop.counter, WIDTH))
            cases = " ".join(f"i64 {code}, label %op.{op}" for code, op in enumerate(OPS))
            b.do(f"switch {b.word(self.row, 0)}, label %next [{cases}]")
            special: dict[str, Callable[[str], None]] = {
                "pow": self._power,
                "take": self._take,
                "sum": self._reduce,
                "max": self._reduce,
                "kernel": self._kernel,
            }
            for op in OPS:
                b.block(f"op.{op}")
                special.get(op, self._elementwise)(op)
                b.branch("next")
            b.block("next")
        b.do("ret i64 %count")
        return b.function("i64 @kernel(ptr %rows, i64 %count, ptr %parallel, i64 %threads)")

    def _fields(self, count: int) -> list[Typed]:
        return [self.b.word(self.row, 1 + n) for n in range(count)]

    def _load(self, address: Typed, index: Typed) -> Typed:
        return self.b.load(self.real, self.b.offset("double", self.b.pointer(address), index))

    def _store(self, value: Typed, address: Typed, index: Typed) -> None:
        self.b.store(value, self.b.offset("double", self.b.pointer(address), index))

    def _arguments(self, fields: list[Typed], i: Typed) -> list[Typed]:
        pairs = zip(fields[::2], fields[1::2], strict=True)
        return [self._load(address, self.b.binary("mul", i, step)) for address, step in pairs]

    def _elementwise(self, op: str) -> None:
        b = self.b
        count, out, *fields = self._fields(2 + 2 * _ARITY[op])
        with b.loop(count, step=1) as loop:
            args = self._arguments(fields, loop.counter)
            if op == "where":
                args[0] = b.convert(args[0], "i1")
            result = args[0] if op == "copy" else compute(b, op, args)
            self._store(b.convert(result, "double"), out, loop.counter)

    def _power(self, op: str) -> None:
        """Tensors mostly agree in their count of steps, so the last power can mostly be reused."""
        b = self.b
        count, out, *fields = self._fields(6)
        # The last base, exponent and result. It starts as 1 ** 1 == 1.
        with b.loop(count, step=1, carried=[b.constant("double", 1)] * 3) as loop:
            args = self._arguments(fields, loop.counter)
            self._store(loop.values[2], out, loop.counter)
            base, exponent = (
                b.let("i1", f"icmp ne {self._bits(new)}, {self._bits(old).name}")
                for new, old in zip(args, loop.values, strict=False)
            )
            with b.when(b.binary("or", base, exponent)):
                self._store(compute(b, op, args), out, loop.counter)
            loop.update([*args, self._load(out, loop.counter)])

    def _bits(self, x: Typed) -> Typed:
        return self.b.let("i64", f"bitcast {x} to i64")

    def _take(self, _: str) -> None:
        b = self.b
        count, out, source, index = self._fields(4)
        with b.loop(count, step=1) as loop:
            value = self._load(source, b.word(b.pointer(index), loop.counter))
            self._store(value, out, loop.counter)

    def _reduce(self, op: str) -> None:
        b = self.b
        count, out, source, index, bounds = self._fields(5)
        with b.loop(count, step=1) as outer:
            bound = b.offset("i64", b.pointer(bounds), outer.counter)
            first = b.word(bound, 0)
            terms = b.offset("i64", b.pointer(index), first)
            start = b.constant("double", -math.inf if op == "max" else 0.0)
            with b.loop(b.binary("sub", b.word(bound, 1), first), step=1, carried=[start]) as inner:
                term = self._load(source, b.word(terms, inner.counter))
                merge = "maximum" if op == "max" else "add"
                inner.update([compute(b, merge, [inner.values[0], term])])
            self._store(inner.results[0], out, outer.counter)

    def _kernel(self, _: str) -> None:
        b = self.b
        threaded, address, job_address = self._fields(3)
        kernel, job = b.pointer(address), b.pointer(job_address)
        # The job starts with the counter of chunks taken.
        b.store(Typed("i64", "0"), job)
        several = b.let("i1", "icmp sgt i64 %threads, 1")
        b.branch("threaded", b.binary("and", b.convert(threaded, "i1"), several), "alone")
        b.block("threaded")
        b.branch("openmp", b.let("i1", "icmp ne ptr %parallel, null"), "stop")
        b.block("stop")
        b.do(f"ret {self.number}")
        b.block("openmp")
        threads = b.convert(Typed("i64", "%threads"), "i32")
        b.do(f"call void %parallel({kernel}, {job}, {threads}, i32 0)")
        b.branch("next")
        b.block("alone")
        b.do(f"call void {kernel.name}({job})")
