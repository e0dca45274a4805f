"""Reading the pointer and layout of thousands of tensors in one call.

From Python that takes a third of a microsecond for each tensor, and more when they are out of the
cache. This is the same in a compiled loop over torch's stable C interface.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch

from gradweld.lower.llvm import jit
from gradweld.lower.llvm.builder import Builder, Typed

# The words written for each tensor: these, then sizes and strides.
_FACTS = ("dtype", "device_type", "device_index")
_AHEAD = 8


def width(ndim: int) -> int:
    """The words that describe a tensor of up to `ndim` dimensions."""
    return len(_FACTS) + 1 + 2 * ndim


@functools.cache
def function() -> tuple[Any, jit.Compiled]:
    """`f(handles, count, ndim, pointers, facts)`, and the code behind it.

    `handles` are `Tensor._cdata`, with padding to read ahead into.
    The result is 0 if each tensor is strided and has at most `ndim` dimensions.
    """
    compiled = jit.assemble(_module(), jit.host())
    word = ctypes.c_int64
    # PYFUNCTYPE keeps the GIL, so no other thread can change a tensor while it is read.
    return ctypes.PYFUNCTYPE(word, word, word, word, word, word)(compiled.address), compiled


def padded(count: int) -> int:
    return count + _AHEAD


def _module() -> str:
    library = ctypes.CDLL(torch._C.__file__)
    b = Builder(1)
    handles, pointers, facts = (Typed("ptr", f"%{n}") for n in ("handles", "pointers", "facts"))
    most = Typed("i64", "%ndim")
    scratch = b.let("ptr", "alloca i64")

    def require(condition: str) -> None:
        label = b.fresh()
        b.branch(label, b.let("i1", condition), "unfit")
        b.block(label)

    def ask(name: str, out: Typed) -> None:
        address = ctypes.cast(getattr(library, f"aoti_torch_get_{name}"), ctypes.c_void_p).value
        status = b.let("i32", f"call i32 inttoptr (i64 {address} to ptr)({handle}, {out})")
        require(f"icmp eq {status}, 0")

    row_words = b.binary("add", b.binary("mul", most, 2), width(0))
    with b.loop(Typed("i64", "%count"), step=1) as loop:
        # A tensor is a pointer to its implementation, so the address of a handle is a `Tensor*`.
        handle = b.offset("i64", handles, loop.counter)
        coming = b.pointer(b.word(handle, _AHEAD))
        for line in range(3):
            b.prefetch(b.offset("i8", coming, 64 * line))
        row = b.offset("i64", facts, b.binary("mul", loop.counter, row_words))
        ask("layout", scratch)
        require(f"icmp eq {b.load('i32', scratch)}, {library.aoti_torch_layout_strided()}")
        ask("data_ptr", b.offset("i64", pointers, loop.counter))
        for column, name in enumerate((*_FACTS, "dim")):
            ask(name, b.offset("i64", row, column))
        ndim = b.word(row, len(_FACTS))
        require(f"icmp sle {ndim}, {most.name}")
        for half, name in enumerate(("sizes", "strides")):
            ask(name, scratch)
            source, target = b.load("ptr", scratch), b.offset("i64", row, width(0) + half)
            with b.loop(ndim, step=1) as dims:
                slot = b.offset("i64", target, b.binary("mul", dims.counter, 2))
                b.store(b.word(source, dims.counter), slot)
    b.do("ret i64 0")
    b.block("unfit")
    b.do("ret i64 1")
    return b.function("i64 @kernel(ptr %handles, i64 %count, i64 %ndim, ptr %pointers, ptr %facts)")
