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

# The words written for each tensor: these, its dispatch keys, then sizes and strides.
_FACTS = ("dim", "dtype", "device_index")
_AHEAD = 8
_SEARCHED = 32


def width(ndim: int) -> int:
    """The words that describe a tensor of up to `ndim` dimensions."""
    return len(_FACTS) + 1 + 2 * ndim


@functools.cache
def function() -> tuple[Any, jit.Compiled]:
    """`f(handles, count, ndim, extents, pointers, facts)`, and the code behind it.

    `handles` are `Tensor._cdata`, with padding to read ahead into. `extents` has for each tensor
    the bytes of an element and of its span. The result is 0 if each tensor is strided, has at
    most `ndim` dimensions, and has that span within its storage.
    """
    compiled = jit.assemble(_module(), jit.host())
    word = ctypes.c_int64
    # PYFUNCTYPE keeps the GIL, so no other thread can change a tensor while it is read.
    return ctypes.PYFUNCTYPE(word, *[word] * 6)(compiled.address), compiled


def padded(count: int) -> int:
    return count + _AHEAD


def _keys_word() -> int:
    """Where in a `TensorImpl` its dispatch keys lie, which differs between versions of torch."""
    probe = torch.ones(1, device="cpu")
    words = (ctypes.c_uint64 * _SEARCHED).from_address(probe._cdata)
    keys: Any = torch._C._dispatch_keys(probe)
    return next(i for i, word in enumerate(words) if word == keys.raw_repr())


def _module() -> str:
    library = ctypes.CDLL(torch._C.__file__)
    b = Builder(1)
    arrays = [Typed("ptr", f"%{name}") for name in ("handles", "extents", "pointers", "facts")]
    handles, extents, pointers, facts = arrays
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
        for column, name in enumerate(_FACTS):
            ask(name, b.offset("i64", row, column))
        # They tell of the device, a lazy negation and a subclass. The C interface has no such call.
        keys = b.word(b.pointer(b.word(handle, 0)), _keys_word())
        b.store(keys, b.offset("i64", row, len(_FACTS)))

        extent = b.offset("i64", extents, b.binary("mul", loop.counter, 2))
        ask("storage_offset", scratch)
        start = b.binary("mul", b.word(scratch, 0), b.word(extent, 0))
        ask("storage_size", scratch)
        require(f"icmp sle {b.binary('add', start, b.word(extent, 1))}, {b.word(scratch, 0).name}")

        ndim = b.word(row, 0)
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
    return b.function(f"i64 @kernel({handles}, i64 %count, {most}, {extents}, {pointers}, {facts})")
