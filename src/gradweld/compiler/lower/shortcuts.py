"""Rewriting a kernel for torch, in which every op is a pass over memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from gradweld.compiler.plan import formats
from gradweld.compiler.plan.kernel import Instruction, Kernel


@functools.lru_cache(maxsize=1024)
def shortened(kernel: Kernel, on_cpu: bool) -> Kernel:
    """Chains of comparisons become one `clamp` or `floored`, and nothing unused is left.

    Only a CPU is slow on subnormal numbers, so elsewhere state gets no floor.
    """
    code: list[Instruction] = []
    places: list[int] = []
    for instruction in kernel.code:
        instruction = instruction._replace(args=tuple(places[arg] for arg in instruction.args))
        if instruction.op == "where" and instruction.kind == "real":
            instruction = _clamp(instruction, code) or _floor(instruction, code) or instruction
        is_dropped = instruction.op == "floored" and not on_cpu
        places.append(instruction.args[0] if is_dropped else len(code))
        code.append(instruction)

    roots = [*(i for _, i in kernel.stores), *(i for _, i, _ in kernel.reductions), *kernel.results]
    used = {places[i] for i in roots}
    for i in reversed(range(len(code))):
        used.update(code[i].args if i in used else ())
    new = {old: number for number, old in enumerate(sorted(used))}
    return replace(
        kernel,
        code=tuple(code[i]._replace(args=tuple(new[arg] for arg in code[i].args)) for i in new),
        stores=tuple((stream, new[places[i]]) for stream, i in kernel.stores),
        reductions=tuple((op, new[places[i]], kept) for op, i, kept in kernel.reductions),
        results=tuple(new[places[i]] for i in kernel.results),
    )


def _clamp(where: Instruction, code: Sequence[Instruction]) -> Instruction | None:
    """`limit if x < limit else x`, or the same from above. `attr` has both limits."""
    condition, limit, x = where.args
    test, bound, inner = code[condition], code[limit], code[x]
    if test.op != "lt" or bound.op != "const" or not 0 < abs(bound.attr) < 2.0**127:
        return None
    if test.args == (x, limit):
        return Instruction("clamp", "real", (x,), (bound.attr, None))
    if test.args != (limit, x):
        return None
    if inner.op == "clamp" and inner.attr[1] is None:
        return inner._replace(attr=(inner.attr[0], bound.attr))
    return Instruction("clamp", "real", (x,), (None, bound.attr))


def _floor(where: Instruction, code: Sequence[Instruction]) -> Instruction | None:
    """The expression of `formats.floored`, once its clamps have been found."""
    positive, raised, rest = (code[arg] for arg in where.args)
    if (positive.op, raised.op, rest.op) != ("lt", "clamp", "where"):
        return None
    (zero, x), floor = positive.args, raised.attr[0]
    if floor not in formats.FLOORS or (code[zero].op, code[zero].attr) != ("const", 0):
        return None
    found = raised, code[rest.args[0]], code[rest.args[1]], rest.args[2]
    wanted = (
        Instruction("clamp", "real", (x,), (floor, None)),
        Instruction("lt", "bool", (x, zero)),
        Instruction("clamp", "real", (x,), (None, -floor)),
        x,
    )
    return Instruction("floored", "real", (x,), floor) if found == wanted else None
