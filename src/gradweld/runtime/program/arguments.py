"""The kernels that compute a call's arguments."""

from __future__ import annotations

from dataclasses import replace

from gradweld.compiler.ir.node import Node
from gradweld.compiler.plan.kernel import Instruction, Kernel, Pass


def with_gate(sweep: Pass, gate: Node) -> Pass:
    """The gate becomes the last scalar."""
    kernel = replace(sweep.kernel, scalars=sweep.kernel.scalars + 1)
    return replace(sweep, kernel=kernel, scalars=(*sweep.scalars, gate))


def storing(kernel: Kernel) -> Kernel | None:
    """The kernel, made to store its results in new streams: zeros if the last scalar is 0.

    None if it has no results that a compiled kernel can store.
    """
    if not kernel.results or any(kernel.code[i].kind != "real" for i in kernel.results):
        return None
    gate, zero, first = range(len(kernel.code), len(kernel.code) + 3)
    code = (
        Instruction("scalar", "bool", attr=kernel.scalars - 1),
        Instruction("const", "real", attr=0.0),
        *(Instruction("where", "real", (gate, result, zero)) for result in kernel.results),
    )
    return replace(
        kernel,
        streams=kernel.streams + (kernel.real,) * len(kernel.results),
        code=kernel.code + code,
        stores=tuple((len(kernel.streams) + n, first + n) for n in range(len(kernel.results))),
        results=(),
    )
