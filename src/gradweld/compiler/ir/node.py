"""Interned expression nodes: equal expressions are one object, so sharing comes free."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

# "real" is the type of the arithmetic (fp32 or fp64); "bits" is a wrapping 32-bit integer.
Kind = Literal["real", "bool", "bits"]

# The dimensions along which a value varies. Only ELEMENT values are computed inside kernels.
Extent = tuple[int, ...] | None
SCALAR: tuple[int, ...] = ()
ELEMENT: Extent = None

# The elements that share a scale in int8 state.
BLOCK = 64

REDUCTIONS = frozenset({"sum", "sumsq", "max"})
_PREDICATES = frozenset({"lt", "le", "eq", "ne"})
_CONVERSIONS: dict[str, Kind] = {
    "to_real": "real",
    "to_bits": "bits",
    "as_real": "real",
    "as_bits": "bits",
}


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Build nodes with this module's functions, which intern them.

    Besides the elementwise ops of `meaning`, `op` is one of:

    - `const`: the number `attr`.
    - `input`: a small value that the runtime supplies under the key `attr`.
    - `load`: the elements of the stream `attr`, such as the weight or a moment.
    - `index`: each element's position in the whole, unsharded tensor.
    - `block_max`: the largest value in each element's block of `BLOCK` along a row.
    - `sum`, `sumsq`, `max`: a reduction down to this node's extent.
    - `total`: a reduction of one number per tensor over all tensors; `attr` is a `Total`.
    - `call`: a function of whole matrices that runs in torch; `attr` is a `TracedCall`.
    - `result`: one result of the call that is its argument; `attr` is a `CallResult`.
    - `stored`: the `TracedState` in `attr`, which has a shape of its own. Only calls read it.
    """

    op: str
    args: tuple[Node, ...]
    attr: Any
    kind: Kind
    extent: Extent


_nodes: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def make(op: str, args: tuple[Node, ...], attr: Any, kind: Kind, extent: Extent) -> Node:
    # As keys, 0.0 and -0.0 are equal, and NaN is unequal to itself.
    key = (op, args, repr(attr) if op == "const" else attr, kind, extent)
    with _lock:
        return _nodes.setdefault(key, Node(op, args, attr, kind, extent))


def const(value: float, kind: Kind = "real") -> Node:
    if kind == "bits":
        value = (int(value) + 2**31) % 2**32 - 2**31
    else:
        value = float(value) if kind == "real" else bool(value)
    return make("const", (), value, kind, SCALAR)


def given(*key: Any, kind: Kind = "real", extent: tuple[int, ...] = SCALAR) -> Node:
    return make("input", (), key, kind, extent)


def load(stream: str, kind: Kind = "real") -> Node:
    return make("load", (), stream, kind, ELEMENT)


def apply(op: str, *args: Node) -> Node:
    """An elementwise op."""
    if op == "mul" and args[0].kind == "real":
        args = _gather_scalars(*args)
    kind = "bool" if op in _PREDICATES else _CONVERSIONS.get(op, args[-1].kind)
    return make(op, args, None, kind, _broadcast([arg.extent for arg in args]))


def reduce(op: str, x: Node, kept: tuple[int, ...]) -> Node:
    """Reduces `x` along every dimension that it varies in, except those in `kept`."""
    if x.extent is not None:
        kept = tuple(dim for dim in kept if dim in x.extent)
        if kept == x.extent:
            return apply("mul", x, x) if op == "sumsq" else x
    return make(op, (x,), None, "real", kept)


def spread(x: Node) -> Node:
    """The real `x` with one value for each element, so that a reduction counts it that often."""
    return x if x.extent is ELEMENT else make("to_real", (x,), None, "real", ELEMENT)


def split_factor(x: Node) -> tuple[Node, Node | None]:
    """`x` as a varying part and the scalar that multiplies it, if there is one."""
    if x.op == "mul" and x.extent != SCALAR and x.args[1].extent == SCALAR:
        return x.args[0], x.args[1]
    return x, None


def _gather_scalars(a: Node, b: Node) -> tuple[Node, Node]:
    # (x * s) * t becomes x * (s * t), so that weight, loss scale and clip meet in one number.
    if a.extent == SCALAR and b.extent != SCALAR:
        a, b = b, a
    core, factor = split_factor(a)
    if factor is not None and b.extent == SCALAR:
        return core, apply("mul", factor, b)
    return a, b


def _broadcast(extents: list[Extent]) -> Extent:
    small = [extent for extent in extents if extent is not None]
    if len(small) < len(extents):
        return ELEMENT
    widest = max(small, key=len)
    # A row value times a column value is as large as the tensor, so a kernel must form it.
    return widest if all(set(extent) <= set(widest) for extent in small) else ELEMENT


def sweeps(node: Node) -> bool:
    """Whether `node` is a reduction that needs a pass over a tensor's elements."""
    return node.op in REDUCTIONS and node.args[0].extent is ELEMENT


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Each node under `roots` once, arguments first, descending only where `enter` allows."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, entered = stack.pop()
        if entered:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if enter is None or enter(node):
                stack.extend((arg, False) for arg in reversed(node.args))


def rewrite(roots: Iterable[Node], change: Callable[[Node], Node]) -> dict[Node, Node]:
    """Rebuilds every node under `roots`, bottom up, through `change`."""
    done: dict[Node, Node] = {}
    for node in walk(roots):
        args = tuple(done[arg] for arg in node.args)
        done[node] = change(make(node.op, args, node.attr, node.kind, node.extent))
    return done
