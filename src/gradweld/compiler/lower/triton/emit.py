"""Writing a kernel as the source of a Triton function, in which each program takes one chunk."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from gradweld.compiler.ir.node import BLOCK
from gradweld.compiler.lower import chunks
from gradweld.compiler.lower.chunks import Walk
from gradweld.compiler.lower.triton.ops import HELPERS, expression
from gradweld.compiler.plan.kernel import Instruction, Kernel

# 16-bit floats are loaded as their bits, which a codec in the program decodes.
_TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.bfloat16: "tl.int16",
    torch.float16: "tl.int16",
    torch.int16: "tl.int16",
    torch.int8: "tl.int8",
    torch.bool: "tl.int8",
}


def warps(walk: Walk) -> int:
    """Kernels over units walk rows, which are often short."""
    return 1 if any(walk.kernel.extents) else 4


def lanes(walk: Walk) -> int:
    """The elements that a program handles at once: 128 bits of its widest stream for each thread.

    More would fill the registers, and streams of two widths would meet in shared memory.
    """
    kernel = walk.kernel
    sizes = [dtype.itemsize for n, dtype in enumerate(kernel.streams) if n not in kernel.blocked]
    is_narrow = set(sizes) == {2}
    return 32 * warps(walk) * (8 if is_narrow else 4)


def _tail_lanes(walk: Walk) -> int:
    """Under a mask each element has an address of its own, so a thread takes as few as it can."""
    return max(32 * warps(walk), BLOCK * bool(walk.kernel.blocked or walk.kernel.uses("block_max")))


def source(walk: Walk) -> str:
    return _TritonEmitter(walk).emit()


class _TritonEmitter:
    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.kernel = walk.kernel
        self.lanes = lanes(walk)
        self.real = _TYPES[self.kernel.real]
        self.types = {"real": self.real, "bool": "tl.int1", "bits": "tl.int32"}
        self.units = len(self.kernel.units)
        # The reductions that have one result for a whole line.
        self.totals = [n for n, along in enumerate(walk.along[self.units :]) if not along]
        self._lines: list[str] = []
        self._depth = 0

    def emit(self) -> str:
        self._write("import triton", "import triton.language as tl", HELPERS, "@triton.jit")
        with self._block("def kernel(table, pointers):"):
            self._write(
                f"row = table + tl.program_id(0).to(tl.int64) * {self.walk.columns}",
                f"scalars = {_word(chunks.SCALARS)}.to(tl.pointer_type(tl.float64))",
                f"lines = {_word(chunks.LINES)}",
            )
            if self.kernel.gated:
                self._write("lines = tl.where(tl.load(scalars) != 0, lines, 0)")
            self._chunk()
        return "\n".join(self._lines) + "\n"

    def _chunk(self) -> None:
        self._write(f"length = {_word(chunks.LENGTH)}")
        for i, instruction in enumerate(self.kernel.code):
            if instruction.op == "scalar":
                value = self._cast(f"tl.load(scalars + {instruction.attr})", instruction)
                self._write(f"steady{i} = {value}")
        for n in range(len(self.kernel.streams)):
            self._write(f"base{n} = tl.load(pointers + {_word(self.walk.stream(n))})")
        self._write("line = lines * 0")
        with self._block("while line < lines:"):
            self._line()
            self._write("line += 1")

    def _line(self) -> None:
        kernel, walk = self.kernel, self.walk
        self._write(
            f"start = {_stepped(chunks.OFFSET, chunks.PITCH)}",
            f"block = {_stepped(chunks.BLOCK, chunks.BLOCKS_PER_LINE)}",
            f"index = {_stepped(chunks.INDEX, chunks.INDEX_PER_LINE)}",
        )
        for n, dtype in enumerate(kernel.streams):
            first = "block" if n in kernel.blocked else "start"
            self._write(f"address{n} = base{n} + {first} * {dtype.itemsize}")
        for n in range(len(walk.along)):
            column = walk.small(n)
            pointer = f"{_word(column)}.to(tl.pointer_type(tl.float64))"
            self._write(f"small{n} = {pointer} + line * {_word(column + 1)}")
        for i, instruction in enumerate(kernel.code):
            if instruction.op == "unit" and not walk.along[instruction.attr]:
                value = self._cast(f"tl.load(small{instruction.attr})", instruction)
                self._write(f"steady{i} = {value}")

        # Whole vectors at aligned addresses go first, in wide loads. The second loop takes what
        # is left, under a mask: the tail, or all of a line that is not aligned.
        wide = [n for n in range(len(kernel.streams)) if n not in kernel.blocked]
        addresses = " | ".join(f"address{n}" for n in wide) or "start * 0"
        self._write(
            f"whole = tl.where((({addresses}) & 15) == 0, length - length % {lanes(walk)}, 0)",
            "at = length * 0",
        )
        self._loop("whole", lanes(walk), masked=False)
        self._loop("length", _tail_lanes(walk), masked=True)

        for n in self.totals:
            op, cell = kernel.reductions[n][0], f"small{self.units + n}"
            self._write(f"folded = {_merge(op, f'of_whole{n}', f'of_length{n}')}")
            self._write(f"cell = tl.load({cell})")
            self._write(f"tl.store({cell}, {_merge(op, 'cell', 'folded')})")
        if kernel.reductions:
            # The next line may add to the same cells, from other threads.
            self._write("tl.debug_barrier()")

    def _loop(self, limit: str, lanes: int, masked: bool) -> None:
        self.lanes, reductions = lanes, self.kernel.reductions
        self._write(f"lane = tl.arange(0, {lanes})")
        for n in self.totals:
            if self._is_narrow_norm(n):
                zero = self._constant("tl.float32", 0.0)
                self._write(*(f"{name}{n} = {zero}" for name in ("small_", "total", "large_")))
            else:
                self._write(f"total{n} = {self._identity(n)}")
        with self._block(f"while at < {limit}:"):
            self._vector(masked)
            self._write(f"at += {lanes}")
        for n in self.totals:
            total = f"total{n}"
            if self._is_narrow_norm(n):
                total = f"in_range(small_{n}, total{n}, large_{n})"
            fold = "largest" if reductions[n][0] == "max" else "tl.sum"
            self._write(f"of_{limit}{n} = {fold}({total}, 0)")

    def _is_narrow_norm(self, reduction: int) -> bool:
        """Most cards are slow at fp64, so such a sum stays in fp32. See `in_range`."""
        is_norm = self.kernel.reductions[reduction][0] == "sumsq"
        return is_norm and reduction in self.totals and self.kernel.real is torch.float32

    def _vector(self, masked: bool) -> None:
        kernel = self.kernel
        mask = ", mask=inside" if masked else ""
        self._write(f"inside = lane < tl.minimum(length - at, {self.lanes}).to(tl.int32)")
        if kernel.blocked:
            self._write(
                f"blocks = tl.arange(0, {self.lanes // BLOCK})",
                f"begun = blocks * {BLOCK} < length - at",
            )
        for n, dtype in enumerate(kernel.streams):
            pointer = f"tl.pointer_type({_TYPES[dtype]})"
            # One address for all lanes, and small offsets: wide ones would fill the registers.
            first = f"at // {BLOCK}" if n in kernel.blocked else "at"
            address = f"(address{n} + {first} * {dtype.itemsize})"
            if n in kernel.blocked:
                self._write(f"at{n} = {address}.to({pointer}) + blocks")
            elif masked:
                self._write(f"at{n} = {address}.to({pointer}) + lane")
            else:
                # A pointer from a table has no known alignment. The hint must be on a value of
                # its own, or it would also hold for the other loop.
                self._write(f"at{n} = tl.multiple_of(({address} & -16).to({pointer}), 16) + lane")
        # Loads go first, to be in flight together. ptxas moves none above a division or a root.
        for i in sorted(range(len(kernel.code)), key=lambda i: bool(kernel.code[i].args)):
            self._write(f"v{i} = {self._value(i, masked)}")

        if _store_may_overtake_load(kernel):
            self._write("tl.debug_barrier()")
        for n, i in kernel.stores:
            value, where = f"v{i}.to({_TYPES[kernel.streams[n]]})", mask
            if n in kernel.blocked:
                value, where = self._tops(value), ", mask=begun" * masked
            self._write(f"tl.store(at{n}, {value}{where})")
        for n, (op, i, _) in enumerate(kernel.reductions):
            if self._is_narrow_norm(n):
                self._write(f"part = tl.where(inside, v{i}, 0)" if masked else f"part = v{i}")
                sums = f"small_{n}, total{n}, large_{n}"
                self._write(f"{sums} = with_square(part, {sums})")
                continue
            term = f"v{i}.to(tl.float64)"
            self._write(
                f"term = tl.where(inside, {term}, {self._identity(n)})"
                if masked
                else f"term = {term}"
            )
            if self.walk.along[self.units + n]:
                cells = f"small{self.units + n} + at + lane"
                self._write(f"cells = tl.load({cells}{mask})")
                self._write(f"tl.store({cells}, {_add(op, 'cells')}{mask})")
            else:
                self._write(f"total{n} = {_add(op, f'total{n}')}")

    def _value(self, i: int, masked: bool) -> str:
        instruction = self.kernel.code[i]
        op, args = instruction.op, [f"v{arg}" for arg in instruction.args]
        mask = ", mask=inside, other=0" if masked else ""
        if op == "load" and instruction.attr in self.kernel.blocked:
            scales = f"tl.load(at{instruction.attr}{', mask=begun, other=0' * masked})"
            return self._cast(self._spread(scales), instruction)
        if op == "load":
            return self._cast(f"tl.load(at{instruction.attr}{mask})", instruction)
        if op == "unit" and self.walk.along[instruction.attr]:
            return self._cast(f"tl.load(small{instruction.attr} + at + lane{mask})", instruction)
        if op in ("scalar", "unit"):
            return f"tl.broadcast_to(steady{i}, ({self.lanes},))"
        if op == "const":
            return self._constant(self.types[instruction.kind], instruction.attr)
        if op == "index":
            step = _word(chunks.INDEX_PER_ELEMENT)
            return f"(index + at * {step}).to(tl.int32) + lane * {step}.to(tl.int32)"
        if op == "block_max":
            sizes = f"tl.where(inside, {args[0]}, 0)" if masked else args[0]
            return self._cast(self._spread(self._tops(sizes)), instruction)
        return expression(op, args, self.real)

    def _tops(self, sizes: str) -> str:
        """The largest of each block, in fp32. Their bits order as they do, with NaN on top."""
        bits = expression("as_bits", [sizes], self.real)
        tops = f"tl.max(tl.reshape({bits}, {self.lanes // BLOCK, BLOCK}), 1)"
        return f"{tops}.to(tl.float32, bitcast=True)"

    def _spread(self, by_block: str) -> str:
        spread = f"tl.broadcast_to({by_block}[:, None], {self.lanes // BLOCK, BLOCK})"
        return f"tl.reshape({spread}, ({self.lanes},))"

    def _cast(self, value: str, instruction: Instruction) -> str:
        if instruction.kind == "bool":
            return f"({value} != 0)"
        return f"{value}.to({self.types[instruction.kind]})"

    def _constant(self, type: str, value: float) -> str:
        if not type.startswith("tl.float"):
            return f"tl.full(({self.lanes},), {int(value)}, {type})"
        # By its bits, which keeps infinities, NaN and the sign of zero.
        width = type.removeprefix("tl.float")
        with np.errstate(over="ignore"):
            bits = np.array(value, f"float{width}").view(f"int{width}").item()
        return f"{self._constant(f'tl.int{width}', bits)}.to({type}, bitcast=True)"

    def _identity(self, reduction: int) -> str:
        is_max = self.kernel.reductions[reduction][0] == "max"
        return self._constant("tl.float64", -math.inf if is_max else 0.0)

    def _write(self, *lines: str) -> None:
        self._lines += ["    " * self._depth + line for line in lines]

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self._write(head)
        self._depth += 1
        yield
        self._depth -= 1


def _store_may_overtake_load(kernel: Kernel) -> bool:
    """The thread that writes an entry need not be the one that reads it.

    Only a value that follows from the old one is sure to wait for it, and a block's scale has many
    readers.
    """
    sources: list[set[int]] = []
    for instruction in kernel.code:
        own = {instruction.attr} if instruction.op == "load" else set()
        sources.append(own.union(*(sources[arg] for arg in instruction.args)))
    loaded = set[int]().union(*sources)
    return any(n in kernel.blocked or n in loaded - sources[i] for n, i in kernel.stores)


def _word(column: int) -> str:
    return f"tl.load(row + {column})"


def _stepped(start: int, step: int) -> str:
    return f"{_word(start)} + line * {_word(step)}"


def _merge(op: str, x: str, y: str) -> str:
    return expression("maximum" if op == "max" else "add", [x, y], "tl.float64")


def _add(op: str, total: str) -> str:
    return f"tl.fma(term, term, {total})" if op == "sumsq" else _merge(op, total, "term")
