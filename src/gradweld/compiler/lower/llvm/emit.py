"""Writing a kernel as LLVM IR, in explicit vectors.

The function takes a pointer to five integers: a counter of the chunks taken so far, their number,
the addresses of the chunk table and of the pointer table, and how many chunks to take at a time.
Any number of threads may run it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from gradweld.compiler.ir.node import BLOCK
from gradweld.compiler.lower import chunks
from gradweld.compiler.lower.chunks import Walk
from gradweld.compiler.lower.llvm.builder import SCALAR_TYPES, Builder, Typed
from gradweld.compiler.lower.llvm.ops import compute
from gradweld.compiler.plan.kernel import Instruction

# The same on every machine, since it fixes the order of a sum. LLVM splits it to fit registers.
LANES = 16


def module(walk: Walk, cpu: str = "") -> str:
    """The kernel's IR, tuned for the processor that LLVM calls `cpu`."""
    return _KernelEmitter(walk, prefetch_distance(cpu)).emit()


def prefetch_distance(cpu: str) -> int:
    """How many bytes ahead to prefetch.

    The hardware's own prefetcher stops at each page and each new tensor. AMD's Zen is fastest with
    a shorter distance than Intel's Xeon.
    """
    return 512 if cpu.startswith("znver") else 2048


class _LineStart(NamedTuple):
    """Where the current line starts."""

    streams: list[Typed]
    smalls: list[Typed]
    first_index: Typed
    index_step: Typed


class _Vector(NamedTuple):
    at: Typed
    mask: Typed | None
    # By instruction.
    values: dict[int, Typed]


class _KernelEmitter:
    def __init__(self, walk: Walk, ahead: int) -> None:
        self.walk = walk
        self.ahead = ahead
        self.kernel = walk.kernel
        # The elements of one turn of the loop. With int8 state that is a block, of several vectors.
        self.turn = BLOCK if self.kernel.blocked else LANES
        self.stages = _stages(self.kernel.code)
        self.b = Builder(LANES)
        self.real = SCALAR_TYPES[self.kernel.real]
        self.types = {"real": self.real, "bool": "i1", "bits": "i32"}
        self.units = len(self.kernel.units)
        # Values that do not change along a line, by instruction.
        self.steady: dict[int, Typed] = {}

    def emit(self) -> str:
        b = self.b
        count, table, pointers, share = (b.word(Typed("ptr", "%job"), i) for i in (1, 2, 3, 4))
        b.branch("next")
        b.block("next")
        first = b.let("i64", f"atomicrmw add ptr %job, {share} monotonic")
        b.branch("work", b.let("i1", f"icmp slt {first}, {count.name}"), "done")
        b.block("done")
        b.do("ret void")
        b.block("work")
        with b.loop(b.intrinsic("smin", share, b.binary("sub", count, first)), step=1) as loop:
            number = b.binary("add", first, loop.counter)
            row = b.offset("i64", b.pointer(table), b.binary("mul", number, self.walk.columns))
            self._chunk(row, b.pointer(pointers))
            b.branch("closed")
            b.block("closed")
        b.branch("next")
        return b.function("void @kernel(ptr %job)")

    def _chunk(self, row: Typed, pointers: Typed) -> None:
        b, kernel = self.b, self.kernel
        scalars = b.pointer(b.word(row, chunks.SCALARS))

        def scalar(number: int) -> Typed:
            return b.load("double", b.offset("double", scalars, number))

        if kernel.gated:
            b.branch("open", b.let("i1", f"fcmp une {scalar(0)}, 0.0"), "closed")
            b.block("open")
        for i, instruction in enumerate(kernel.code):
            wanted = self.types[instruction.kind]
            if instruction.op == "scalar":
                self.steady[i] = b.splat(b.convert(scalar(instruction.attr), wanted))
            elif instruction.op == "const":
                self.steady[i] = b.constant(wanted, instruction.attr)

        words = [b.word(row, column) for column in range(self.walk.columns)]
        bases = [
            b.pointer(b.word(pointers, words[self.walk.stream(n)]))
            for n in range(len(kernel.streams))
        ]
        with b.loop(words[chunks.LINES], step=1) as loop:
            self._line(loop.counter, words, bases)

    def _line(self, line: Typed, words: list[Typed], bases: list[Typed]) -> None:
        b, kernel, along = self.b, self.kernel, self.walk.along

        def stepped(start: Typed, step: Typed) -> Typed:
            return b.binary("add", start, b.binary("mul", line, step))

        start = stepped(words[chunks.OFFSET], words[chunks.PITCH])
        block = stepped(words[chunks.BLOCK], words[chunks.BLOCKS_PER_LINE])
        streams = [
            b.offset(SCALAR_TYPES[dtype], bases[n], block if n in kernel.blocked else start)
            for n, dtype in enumerate(kernel.streams)
        ]
        smalls = []
        for n in range(len(along)):
            address, step = words[self.walk.small(n) : self.walk.small(n) + 2]
            smalls.append(b.offset("double", b.pointer(address), b.binary("mul", line, step)))
        for i, instruction in enumerate(kernel.code):
            if instruction.op == "unit" and not along[instruction.attr]:
                value = b.load("double", smalls[instruction.attr])
                self.steady[i] = b.splat(b.convert(value, self.types[instruction.kind]))
        index = stepped(words[chunks.INDEX], words[chunks.INDEX_PER_LINE])
        place = _LineStart(streams, smalls, index, words[chunks.INDEX_PER_ELEMENT])

        length = words[chunks.LENGTH]
        whole = b.binary("and", length, -self.turn)
        starts = [
            b.constant(self._sum_type(n), _identity(op))
            for n, (op, _, _) in enumerate(kernel.reductions)
        ]
        with b.loop(whole, step=self.turn, carried=starts) as body:
            body.update(self._turn(place, body.counter, None, body.values))
        # The tail runs the same instructions under a mask, so its results are the same.
        rest = b.binary("sub", length, whole)
        with b.loop(rest, step=self.turn, carried=body.results) as tail:
            tail.update(self._turn(place, whole, rest, tail.values))

        for n, (op, _, _) in enumerate(kernel.reductions):
            if not along[self.units + n]:
                cell = smalls[self.units + n]
                folded = b.convert(b.fold(tail.results[n], partial(self._merge, op)), "double")
                b.store(self._merge(op, b.load("double", cell), folded), cell)

    def _turn(
        self, place: _LineStart, at: Typed, rest: Typed | None, sums: list[Typed]
    ) -> list[Typed]:
        """Returns the running reductions. In a tail, `rest` counts the elements that exist.

        Each vector is taken as far as it can go before the next, or the registers would run out.
        """
        b, code = self.b, self.kernel.code
        vectors = []
        for start in range(0, self.turn, LANES):
            mask = None
            if rest is not None:
                left = b.splat(b.convert(b.binary("sub", rest, start), "i32"))
                mask = b.let(b.vector("i1"), f"icmp slt {b.iota()}, {left.name}")
            vectors.append(_Vector(b.binary("add", at, start), mask, dict(self.steady)))
        by_block, stages = dict[int, Typed](), self.stages
        for stage in range(max(stages) + 1):
            own = [i for i in range(len(code)) if stages[i] == stage and i not in self.steady]
            for i in own:
                args = code[i].args
                if code[i].op == "block_max":
                    by_block[i] = self._block_max(vectors, args[0])
                elif code[i].op == "load" and code[i].attr in self.kernel.blocked:
                    scale = b.load("float", self._block_entry(code[i].attr, place, at))
                    by_block[i] = b.splat(b.convert(scale, self.real))
                elif args and all(arg in by_block or arg in self.steady for arg in args):
                    by_block[i] = self._value(code[i], self.steady | by_block)
            for vector in vectors:
                vector.values.update(by_block)
                for i in (i for i in own if i not in by_block):
                    vector.values[i] = (
                        self._value(code[i], vector.values)
                        if code[i].args
                        else self._leaf(code[i], place, vector.at, vector.mask)
                    )
                if stage == max(stages):
                    sums = self._finish(place, vector, sums)
        return sums

    def _value(self, instruction: Instruction, values: dict[int, Typed]) -> Typed:
        args = [values[arg] for arg in instruction.args]
        return compute(self.b, instruction.op, args, self.types[instruction.kind])

    def _finish(self, place: _LineStart, vector: _Vector, sums: list[Typed]) -> list[Typed]:
        """Stores one vector's values, and adds its terms to the running reductions."""
        b, kernel, (at, mask, values) = self.b, self.kernel, vector
        for stream, i in kernel.stores:
            entry = SCALAR_TYPES[kernel.streams[stream]]
            value = b.convert(values[i], entry)
            if stream in kernel.blocked:
                first = b.let(entry, f"extractelement {value}, i32 0")
                b.store(first, self._block_entry(stream, place, at))
            else:
                b.store(value, b.offset(entry, place.streams[stream], at), mask)

        sums = list(sums)
        for n, (op, i, _) in enumerate(kernel.reductions):
            term = b.convert(values[i], self._sum_type(n))
            if mask is not None:
                term = compute(b, "where", [mask, term, b.constant(term.element, _identity(op))])
            if self.walk.along[self.units + n]:
                cells = b.offset("double", place.smalls[self.units + n], at)
                b.store(self._add(op, b.load(b.vector("double"), cells, mask), term), cells, mask)
            else:
                sums[n] = self._add(op, sums[n], term)
        return sums

    def _sum_type(self, number: int) -> str:
        """Reductions run in fp64, but a line's maximum or count is exact without it."""
        op, i, _ = self.kernel.reductions[number]
        term = self.kernel.code[i]
        counts = term.op == "to_real" and self.kernel.code[term.args[0]].kind == "bool"
        exact = (op == "max" or counts) and not self.walk.along[self.units + number]
        return self.real if exact else "double"

    def _leaf(
        self, instruction: Instruction, place: _LineStart, at: Typed, mask: Typed | None
    ) -> Typed:
        b = self.b
        if instruction.op == "index":
            first = b.binary("add", place.first_index, b.binary("mul", at, place.index_step))
            steps = b.binary("mul", b.iota(), b.splat(b.convert(place.index_step, "i32")))
            return b.binary("add", b.splat(b.convert(first, "i32")), steps)
        if instruction.op == "load":
            dtype = self.kernel.streams[instruction.attr]
            entry, base = SCALAR_TYPES[dtype], place.streams[instruction.attr]
        else:
            entry, base = "double", place.smalls[instruction.attr]
        address = b.offset(entry, base, at)
        if mask is None and instruction.op == "load":
            size = LANES * self.kernel.streams[instruction.attr].itemsize
            for ahead in range(self.ahead, self.ahead + size, 64):
                b.prefetch(b.offset("i8", address, ahead))
        value = b.load(b.vector(entry), address, mask)
        return b.convert(value, self.types[instruction.kind])

    def _block_entry(self, stream: int, place: _LineStart, at: Typed) -> Typed:
        return self.b.offset("float", place.streams[stream], self.b.binary("udiv", at, BLOCK))

    def _block_max(self, vectors: list[_Vector], sizes: int) -> Typed:
        # Sizes are not negative, so their bits order as they do, with NaN on top.
        b, parts = self.b, []
        for _, mask, values in vectors:
            bits = compute(b, "as_bits", [values[sizes]])
            parts.append(compute(b, "where", [mask, bits, b.constant("i32", 0)]) if mask else bits)
        larger = partial(b.intrinsic, "umax")
        largest = b.fold(reduce(larger, parts), larger)
        return compute(b, "as_real", [b.splat(largest)], self.real)

    def _add(self, op: str, total: Typed, term: Typed) -> Typed:
        if op == "sumsq":
            return compute(self.b, "add_product", [total, term, term])
        return self._merge(op, total, term)

    def _merge(self, op: str, x: Typed, y: Typed) -> Typed:
        return compute(self.b, "maximum" if op == "max" else "add", [x, y])


def _identity(op: str) -> float:
    return -math.inf if op == "max" else 0.0


def _stages(code: Sequence[Instruction]) -> list[int]:
    """For each instruction, how many maxima over a whole block must come before it, in a row."""
    stages: list[int] = []
    for op, _, args, _ in code:
        stages.append(max((stages[arg] for arg in args), default=0) + (op == "block_max"))
    # A value waits for its first use, unless it is needed earlier. Noise then takes no register.
    for i in reversed(range(len(code))):
        uses = [stages[j] - (x.op == "block_max") for j, x in enumerate(code) if i in x.args]
        stages[i] = min(uses) if uses and code[i].op != "block_max" else stages[i]
    return stages
