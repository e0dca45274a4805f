"""A native loop that compares thousands of tensors with how they were laid out before.

From Python that takes microseconds for each tensor. This reads torch's own records of a tensor,
its `TensorImpl` and `StorageImpl`. Where their fields lie is found by looking at a probe, and
`tensors/watch.py` tries the result against Python before it relies on it.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any, NamedTuple

import torch

from gradweld.compiler.lower.llvm import jit
from gradweld.compiler.lower.llvm.builder import Builder, Typed
from gradweld.interop import torch_private

# A tensor's row starts with its type and device, dispatch keys, storage offset, storage size,
# address, storage deleter and number of dimensions. Then come its sizes and strides.
FIXED = 7
# torch keeps the sizes and strides of up to this many dimensions inside the `TensorImpl`.
_INLINE_DIMS = 5
# How many tensors ahead each of the three records is prefetched.
_AHEAD = 4


class _Fields(NamedTuple):
    """Where each field lies, in 64-bit words."""

    # In the Python object:
    impl: int
    # In the `TensorImpl`:
    storage: int
    ndim: int
    offset: int
    kind: int
    keys: int
    # In the `StorageImpl`:
    data: int
    nbytes: int


@functools.cache
def function() -> tuple[Any, jit.Compiled]:
    """`compare(job, tensors, skip, first, stop)`, and the code behind it.

    It compares `tensors[i - skip]` with row `i`, for each i from `first` to `stop`, and rewrites
    the row. The result is the number of rows that changed. `job` points to these words:

    - whether a tensor may move without counting as changed
    - the words in a row, and the address of the rows
    - the address of each tensor's offset in its storage, in bytes
    - the addresses of three results for each tensor: its pointer, 1.0 unless it is None, and
      whether its row changed
    - a place for the number of tensors that are not None
    """
    compiled = jit.assemble(_module(_find_fields()), jit.host())
    word = ctypes.c_int64
    # PYFUNCTYPE keeps the GIL, so no other thread can change a tensor while it is read.
    signature = ctypes.PYFUNCTYPE(word, word, ctypes.py_object, word, word, word)
    return signature(compiled.address), compiled


def _find_fields() -> _Fields:
    probe = torch.ones(11, 13, 17, dtype=torch.float32, device="cpu")[3:]
    storage = probe.untyped_storage()
    impl, storage_impl = map(torch_private.record_address, (probe, storage))

    def find(address: int, count: int, *wanted: int) -> int:
        words = (ctypes.c_uint64 * count).from_address(address)[:]
        return next(i for i in range(count) if tuple(words[i : i + len(wanted)]) == wanted)

    # The offset and the number of elements come just before the type and the device.
    offset = find(impl, 24, int(probe.storage_offset()), probe.numel())
    ndim = find(impl, 24, probe.ndim, *probe.shape)
    assert find(impl, 24, *probe.stride()) == ndim + 1 + _INLINE_DIMS
    return _Fields(
        impl=find(id(probe), 6, impl),
        storage=find(impl, 24, storage_impl),
        ndim=ndim,
        offset=offset,
        kind=offset + 2,
        keys=find(impl, 24, torch_private.dispatch_keys(probe)),
        data=find(storage_impl, 9, storage.data_ptr()),
        nbytes=find(storage_impl, 9, storage.nbytes()),
    )


def _module(at: _Fields) -> str:
    b = Builder(1)
    job, first, stop = Typed("ptr", "%job"), Typed("i64", "%first"), Typed("i64", "%stop")
    may_move, width, rows, offsets, pointers, present, changed = (b.word(job, n) for n in range(7))
    found, differs = b.let("ptr", "alloca i64"), b.let("ptr", "alloca i64")
    zero, one = Typed("i64", "0"), Typed("i64", "1")
    b.store(zero, found)
    get_item = ctypes.cast(ctypes.pythonapi.PyList_GetItem, ctypes.c_void_p).value

    def tensor_at(number: Typed) -> tuple[Typed, Typed]:
        """The Python object, and whether it is a tensor rather than None."""
        index = b.binary("sub", number, Typed("i64", "%skip"))
        item = b.let("i64", f"call i64 inttoptr (i64 {get_item} to ptr)(ptr %tensors, {index})")
        return b.pointer(item), b.let("i1", f"icmp ne {item}, {id(None)}")

    def prefetch(number: Typed, depth: int) -> None:
        """Fetches the record that is `depth` pointers from a coming tensor's Python object."""
        coming = b.binary("add", number, (3 - depth) * _AHEAD)
        with b.when(b.let("i1", f"icmp slt {coming}, %stop")):
            record, exists = tensor_at(coming)
            with b.when(exists):
                if depth == 2:
                    # The autograd record follows the storage, and `.grad` is read from it next.
                    impl = b.pointer(b.word(record, at.impl))
                    b.prefetch(b.pointer(b.word(impl, at.storage + 1)))
                for field in (at.impl, at.storage)[:depth]:
                    record = b.pointer(b.word(record, field))
                used = [
                    [at.impl],
                    [at.storage, at.ndim, at.ndim + 8, at.keys],
                    [at.data, at.nbytes],
                ]
                for field in used[depth]:
                    b.prefetch(b.offset("i64", record, field))

    def record(cell: Typed, value: Typed) -> None:
        with b.when(b.let("i1", f"icmp ne {b.word(cell, 0)}, {value.name}")):
            b.store(value, cell)
            b.store(one, differs)

    def choose(condition: Typed, x: Typed, y: Typed) -> Typed:
        return b.let(x.type, f"select {condition}, {x}, {y}")

    with b.loop(b.binary("sub", stop, first), step=1, carried=[zero]) as loop:
        number = b.binary("add", first, loop.counter)
        for depth in range(3):
            prefetch(number, depth)
        tensor, exists = tensor_at(number)
        b.store(b.convert(exists, "double"), b.offset("double", b.pointer(present), number))
        b.store(zero, differs)
        with b.when(exists):
            b.store(b.binary("add", b.word(found, 0), 1), found)
            # Until the row is complete, the tensor counts as changed.
            b.store(one, differs)
            impl = b.pointer(b.word(tensor, at.impl))
            storage, ndim = b.word(impl, at.storage), b.word(impl, at.ndim)
            needed = b.binary("add", b.binary("mul", ndim, 2), FIXED)
            fits = b.let("i1", f"icmp sle {needed}, {width.name}")
            with b.when(b.binary("and", b.convert(storage, "i1"), fits)):
                b.store(zero, differs)
                row = b.offset("i64", b.pointer(rows), b.binary("mul", number, width))
                data = b.word(b.pointer(storage), at.data)
                pointer = b.binary("add", data, b.word(b.pointer(offsets), number))
                b.store(pointer, b.offset("i64", b.pointer(pointers), number))
                moves = b.convert(may_move, "i1")
                facts = [
                    # The type and the device are the low five bytes. Cached flags follow.
                    b.binary("and", b.word(impl, at.kind), 2**40 - 1),
                    b.word(impl, at.keys),
                    b.word(impl, at.offset),
                    b.word(b.pointer(storage), at.nbytes),
                    choose(moves, b.convert(b.convert(data, "i1"), "i64"), data),
                    # A lazy clone makes the memory copy-on-write by giving it another deleter.
                    choose(moves, zero, b.word(b.pointer(storage), at.data + 1)),
                    ndim,
                ]
                for column, fact in enumerate(facts):
                    record(b.offset("i64", row, column), fact)
                inside = b.offset("i64", impl, at.ndim + 1)
                inline = b.let("i1", f"icmp sle {ndim}, {_INLINE_DIMS}")
                sizes = choose(inline, inside, b.load("ptr", inside))
                strides = b.offset(
                    "i64", sizes, choose(inline, Typed("i64", f"{_INLINE_DIMS}"), ndim)
                )
                with b.loop(ndim, step=1) as dims:
                    pair = b.offset("i64", row, b.binary("mul", dims.counter, 2))
                    record(b.offset("i64", pair, FIXED), b.word(sizes, dims.counter))
                    record(b.offset("i64", pair, FIXED + 1), b.word(strides, dims.counter))
        result = b.word(differs, 0)
        b.store(result, b.offset("i64", b.pointer(changed), number))
        loop.update([b.binary("add", loop.values[0], result)])
    b.store(b.word(found, 0), b.offset("i64", job, 7))
    b.do(f"ret {loop.results[0]}")
    return b.function("i64 @kernel(ptr %job, ptr %tensors, i64 %skip, i64 %first, i64 %stop)")
