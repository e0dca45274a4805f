"""Kernels: the elementwise work of one pass, as a flat list that any back end can lower."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.node import BLOCK, ELEMENT, SCALAR, Kind, Node
from gradweld.compiler.plan.codecs import is_blocked


class Instruction(NamedTuple):
    """An elementwise op on earlier instructions, or a leaf.

    A leaf is `const`, `index`, or the `attr`-th `load`, `scalar` or `unit` of the kernel.
    """

    op: str
    kind: Kind
    args: tuple[int, ...] = ()
    attr: Any = None


@dataclass(frozen=True)
class Kernel:
    """Holds no name and no value, so equal arithmetic is compiled once."""

    real: torch.dtype
    streams: tuple[torch.dtype, ...]
    # The streams that have one entry for each block of a row, and not one for each element.
    blocked: frozenset[int]
    # How many numbers it reads for each tensor. If it is gated, the first says whether to run.
    scalars: int
    gated: bool
    # The dimensions along which each of its other small operands varies.
    units: tuple[tuple[int, ...], ...]
    code: tuple[Instruction, ...]
    # (stream, instruction)
    stores: tuple[tuple[int, int], ...]
    # (op, instruction, kept dimensions)
    reductions: tuple[tuple[str, int, tuple[int, ...]], ...]
    # Instructions whose values the caller wants as tensors. Only the torch back end has these.
    results: tuple[int, ...]

    def uses(self, op: str) -> bool:
        return any(instruction.op == op for instruction in self.code)

    @property
    def extents(self) -> tuple[tuple[int, ...], ...]:
        return (*self.units, *(kept for _, _, kept in self.reductions))

    @property
    def traffic(self) -> tuple[float, float]:
        """The bytes read and written for each element."""
        sizes = [
            t.itemsize / (BLOCK if n in self.blocked else 1) for n, t in enumerate(self.streams)
        ]
        read = sum(sizes[instruction.attr] for instruction in self.code if instruction.op == "load")
        return read, sum(sizes[stream] for stream, _ in self.stores)


@dataclass(frozen=True, eq=False)
class Pass:
    """A kernel, and what its numbered operands stand for."""

    kernel: Kernel
    # A stream's name, or the `result` node that it is.
    streams: tuple[str | Node, ...]
    scalars: tuple[Node, ...]
    units: tuple[Node, ...]
    reductions: tuple[Node, ...]


def inside(node: Node) -> bool:
    """Whether a kernel computes `node` from its arguments, and does not get it from outside."""
    return node.extent is ELEMENT and node.op != "result"


def build(
    real: torch.dtype,
    dtypes: Mapping[str, torch.dtype],
    *,
    stores: Sequence[tuple[str, Node]] = (),
    reductions: Sequence[Node] = (),
    results: Sequence[Node] = (),
    gate: Node | None = None,
) -> Pass:
    streams: dict[str | Node, int] = {}
    scalars: dict[Node, int] = {} if gate is None else {gate: 0}
    units: dict[Node, int] = {}
    places: dict[Node, int] = {}
    code: list[Instruction] = []

    def number(table: dict[Any, int], key: Any) -> int:
        return table.setdefault(key, len(table))

    roots = [*(node for _, node in stores), *(node.args[0] for node in reductions), *results]
    for node in ir.walk(roots, inside):
        op, attr = node.op, node.attr
        args: tuple[Node, ...] = ()
        if op in ("load", "result"):
            op, attr = "load", number(streams, attr if op == "load" else node)
        elif node.extent == SCALAR and op != "const":
            op, attr = "scalar", number(scalars, node)
        elif node.extent:
            op, attr = "unit", number(units, node)
        else:
            op, args = _contract(node)
        places[node] = len(code)
        code.append(Instruction(op, node.kind, tuple(places[arg] for arg in args), attr))

    stored = tuple((number(streams, name), places[node]) for name, node in stores)
    kernel = Kernel(
        real=real,
        streams=tuple(dtypes[s] if isinstance(s, str) else s.attr.dtype or real for s in streams),
        blocked=frozenset(n for name, n in streams.items() if is_blocked(name)),
        scalars=len(scalars),
        gated=gate is not None,
        units=tuple(node.extent or () for node in units),
        code=tuple(code),
        stores=stored,
        reductions=tuple((n.op, places[n.args[0]], n.extent or ()) for n in reductions),
        results=tuple(places[node] for node in results),
    )
    return Pass(kernel, tuple(streams), tuple(scalars), tuple(units), tuple(reductions))


def _contract(node: Node) -> tuple[str, tuple[Node, ...]]:
    # Left to a compiler, the choice of which product to fuse would vary from kernel to kernel,
    # and so would the last bit. The right one is what torch fuses in `add_(x, alpha=...)`.
    if node.op in ("add", "sub") and node.kind == "real":
        left, right = node.args
        if right.op == "mul" and right.extent is ELEMENT:
            return f"{node.op}_product", (left, *right.args)
    return node.op, node.args
