"""One Triton kernel that runs any list of ops on the values, so that they share a launch.

It reads its work from a table of 64-bit integers: a header, the tasks, and then the arrays of
positions that tasks refer to. Each program runs one of the first tasks, which must not depend on
each other. The program that finishes last runs all the other tasks, in order.
"""

from __future__ import annotations

import math

from gradweld.compiler.lower.triton.ops import HELPERS, expression

# The header: the number of tasks, and a count of the programs that have finished.
HEADER = 2
# A task is its kind, a count, its result's position, and six more integers.
WIDTH = 9
LANES = 1024
WARPS = 8
# A task of short reductions has up to this many of them, with up to this many terms each.
SEGMENTS, SHORT = 64, 128

# Their six integers are each argument's position and step. A step of 0 repeats one number.
ELEMENTWISE = (
    *("where", "mul", "sub", "add", "div", "minimum", "maximum", "lt", "le", "eq", "ne", "copy"),
    *("sqrt", "abs", "neg", "floor", "pow", "exp", "log", "tanh"),
)
# - take: where in the table its sources are.
# - receive: where in the table its targets are. Its position is one in the inbox, which it reads.
# - sum, max: one reduction of `count` terms, and where their sources are.
# - sums, maxima: `count` reductions. Where the sources and the bounds are, and the most terms of
#   any. Reductions with more terms than that are left to tasks of their own.
KINDS = (*ELEMENTWISE, "take", "receive", "sum", "max", "sums", "maxima")

_KERNEL = """
import triton
import triton.language as tl
{helpers}
{reductions}

@triton.jit
def run(task, table, values, inbox):
    kind = tl.load(task)
    count = tl.load(task + 1).to(tl.int32)
    out = tl.load(task + 2)
    a, b, c = tl.load(task + 3), tl.load(task + 4), tl.load(task + 5)
    d, e, f = tl.load(task + 6), tl.load(task + 7), tl.load(task + 8)
    if kind == {sum}:
        long_sum(values + out, count, values, table + a)
    elif kind == {max}:
        long_max(values + out, count, values, table + a)
    elif kind == {sums}:
        short_sum(values + out, count, values, table + a, table + b, c)
    elif kind == {maxima}:
        short_max(values + out, count, values, table + a, table + b, c)
    else:
        at = count * 0
        while at < count:
            i = at + tl.arange(0, {lanes})
            inside = i < count
            if kind == {take}:
                source = tl.load(table + a + i, inside, 0)
                tl.store(values + out + i, tl.load(values + source, inside), inside)
            elif kind == {receive}:
                target = tl.load(table + a + i, inside, 0)
                tl.store(values + target, tl.load(inbox + out + i, inside), inside)
            else:
                x = tl.load(values + a + i * b, inside, 1)
                y = tl.load(values + c + i * d, inside, 1)
                z = tl.load(values + e + i * f, inside, 1)
{elementwise}
                tl.store(values + out + i, x, inside)
            at += {lanes}


@triton.jit
def kernel(table, values, inbox):
    programs = tl.num_programs(0)
    number = tl.program_id(0)
    stop = number + 1
    while number < stop:
        run(table + {header} + number.to(tl.int64) * {width}, table, values, inbox)
        tl.debug_barrier()
        number += 1
        if number <= programs:
            if tl.atomic_add(table + 1, 1, sem="acq_rel") == programs - 1:
                tl.store(table + 1, 0)
                number = programs
                stop = tl.load(table).to(tl.int32)
"""

_REDUCTIONS = """
@triton.jit
def long_{op}(out, count, values, sources):
    total = tl.full(({lanes},), {start}, tl.float64)
    at = count * 0
    while at < count:
        i = at + tl.arange(0, {lanes})
        term = tl.load(values + tl.load(sources + i, i < count, 0), i < count, {start})
        total = {merge}
        at += {lanes}
    tl.store(out, {fold})


@triton.jit
def short_{op}(out, count, values, sources, bounds, most):
    segment = tl.arange(0, {segments})
    first = tl.load(bounds + segment, segment < count, 0)
    size = tl.load(bounds + segment + 1, segment < count, 0) - first
    wanted = (segment < count) & (size <= most)
    total = tl.full(({segments}, {terms}), {start}, tl.float64)
    at = most * 0
    while at < most:
        i = at + tl.arange(0, {terms})[None, :]
        inside = wanted[:, None] & (i < size[:, None])
        term = tl.load(values + tl.load(sources + first[:, None] + i, inside, 0), inside, {start})
        total = {merge}
        at += {terms}
    tl.store(out + segment, {fold_rows}, wanted)
"""


def source() -> str:
    branches = []
    for code, op in enumerate(ELEMENTWISE):
        args = ["x != 0" if op == "where" else "x", "y", "z"]
        value = "x" if op == "copy" else expression(op, args, "tl.float64")
        branches += [f"{'elif' if code else 'if'} kind == {code}:"]
        branches += [f"    x = ({value}).to(tl.float64)"]
    return _KERNEL.format(
        helpers=HELPERS,
        reductions=_reductions("sum", "add", 0.0, "tl.sum")
        + _reductions("max", "maximum", -math.inf, "largest"),
        elementwise="\n".join(" " * 16 + line for line in branches),
        header=HEADER,
        width=WIDTH,
        lanes=LANES,
        **{kind: code for code, kind in enumerate(KINDS)},
    )


def _reductions(op: str, merge: str, start: float, fold: str) -> str:
    return _REDUCTIONS.format(
        op=op,
        start=f"float('{start}')",
        merge=expression(merge, ["total", "term"], "tl.float64"),
        fold=f"{fold}(total, 0)",
        fold_rows=f"{fold}(total, 1)",
        lanes=LANES,
        segments=SEGMENTS,
        terms=LANES // SEGMENTS,
    )
