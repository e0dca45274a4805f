"""Recording calls of torch functions on whole matrices.

The shapes of a call's results are not known while tracing. A result is made a tensor of its
parameter's shape only where a kernel reads it. Between calls it stays as the function gave it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from gradweld.compiler.ir import meaning
from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.call import CallResult, Placeholder, TracedCall, View
from gradweld.compiler.ir.node import ELEMENT, SCALAR, Node
from gradweld.compiler.ir.program import TracedState
from gradweld.compiler.trace.value import Value, node_of
from gradweld.errors import RecipeError


def call(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    view: View,
    results: int = 1,
    *,
    batched: bool = False,
    otherwise: Sequence[Any] = (),
    dtype: torch.dtype | None = None,
    joint: bool = False,
    **of_tuple: Any,
) -> list[Value]:
    nodes: dict[Node, Placeholder] = {}

    def traced(value: Any) -> Any:
        if isinstance(value, Value):
            return nodes.setdefault(operand(node_of(value), view), Placeholder(len(nodes)))
        if isinstance(value, tuple | list):
            return tuple(map(traced, value))
        if isinstance(value, torch.Tensor) or not isinstance(value, Hashable):
            raise RecipeError(
                f"a call takes traced values and constants such as numbers and strings; got a "
                f"{type(value).__name__}"
            )
        return value

    given, kept = traced(arguments), traced(otherwise)
    if not all(isinstance(each, Placeholder) for each in kept):
        raise RecipeError(
            "otherwise= takes traced values, such as the state that a result replaces"
        )
    attr = TracedCall(function, given, results, view, batched, kept, joint, repr(given), **of_tuple)
    node = ir.make("call", tuple(nodes), attr, "real", ELEMENT)
    kind: ir.Kind = "bool" if dtype is torch.bool else "real"
    return [
        Value(ir.make("result", (node,), CallResult(number, dtype), kind, ELEMENT))
        for number in range(results)
    ]


def read(state: TracedState) -> Value:
    """State with a shape of its own, as the result of a call, so that kernels can read it too."""
    assert state.shaped is not None
    return call(_same, [Value(state.node)], state.shaped.view, batched=True)[0]


def stored(value: Value, like: TracedState) -> Node:
    """A result with this value, to write to state that has a shape of its own."""
    assert like.shaped is not None
    view = like.shaped.view
    node = operand(node_of(value), view)
    if node.extent == SCALAR:
        return call(_filled, [Value(like.node), Value(node)], view, batched=True)[0].node
    return node if node.op == "result" else call(_same, [Value(node)], view, batched=True)[0].node


def operand(node: Node, view: View) -> Node:
    """What a call gets for this value: a number, a kernel's tensor, state, or another's result."""
    if node.op == "stored" or node.extent == SCALAR:
        return node
    if node.op == "result" and node.args[0].attr.view == view:
        (source,) = node.args
        is_state = source.attr.function is _same and source.args[0].op == "stored"
        if is_state:
            return source.args[0]
        # Only what kernels read waits in 16 bits.
        wide = node.attr._replace(dtype=None) if node.kind == "real" else node.attr
        return ir.make("result", node.args, wide, node.kind, ELEMENT)
    if node.op == "result":
        # Its matrices are other ones, so it must go through the stored tensor's shape.
        return ir.make("to_real", (node,), None, "real", ELEMENT)
    if not is_made_of_results(node, view):
        return ir.spread(node)
    # A kernel could not do this arithmetic if the results have shapes of their own.
    return call(_elementwise(node.op), list(map(Value, node.args)), view)[0].node


def is_made_of_results(node: Node, view: View) -> bool:
    nodes = ir.walk([node], lambda n: n.extent is ELEMENT and n.op != "result")
    leaves = [n for n in nodes if n.op == "result" or n.extent or (not n.args and n.extent is None)]
    return bool(leaves) and all(n.op == "result" and n.args[0].attr.view == view for n in leaves)


def _same(x: Any) -> Any:
    return x


# As errors and `explain()` name it.
_same.__name__ = "a formula"


def _filled(x: Any, number: float) -> Any:
    return [_filled(each, number) for each in x] if isinstance(x, list) else x.fill_(number)


@functools.cache
def _elementwise(op: str) -> Callable[..., torch.Tensor]:
    def arithmetic(*args: Any) -> torch.Tensor:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        real = next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)
        device = tensors[0].device
        given = [
            a if torch.is_tensor(a) else torch.tensor(a, dtype=real, device=device) for a in args
        ]
        conditions = 1 if op == "where" else len(given) * (op in ("and", "or", "xor", "not"))
        given[:conditions] = [each != 0 for each in given[:conditions]]
        return meaning.on_tensors(op, given, real)

    arithmetic.__name__ = _same.__name__
    return arithmetic
