"""Proving that an update leaves alone the rows which a sparse gradient does not list.

If it does, and they add nothing to any reduction, the step may run on the listed rows alone. The
proof evaluates the program for an idle row, where the gradient is 0. It takes all values to be
finite, and 0 / x to be 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.node import REDUCTIONS, Node
from gradweld.compiler.ir.program import GRADIENT, LISTED, Program


class Sign(Enum):
    POSITIVE = 1
    NEGATIVE = -1


# What is known of a value in an idle row: the number, its sign, or only a node that it equals.
Fact = float | Sign | Node


def stay(program: Program, sign_of: Callable[[Node], float]) -> bool:
    """`sign_of` gives 1, 0 or -1 for each input that is an argument of a transform."""
    nodes = list(ir.walk(program.roots))
    if program.accumulates or ir.load(GRADIENT) not in nodes or any(map(_sees_all_rows, nodes)):
        return False
    if any(_has_rows(node) for _, node in program.outputs):
        return False
    facts: dict[Node, Fact] = {}
    for node in nodes:
        args = [facts[arg] for arg in node.args]
        if node.op in REDUCTIONS and _has_rows(node.args[0]) and not _has_rows(node):
            # A 0 changes a maximum, unless no term is below it.
            if args[0] != 0 or (node.op == "max" and node.args[0].op != "abs"):
                return False
        is_argument = node.op == "input" and node.attr[0] == "argument"
        fact = _signed(sign_of(node)) if is_argument else _fact(node, args)
        facts[node] = node if fact is None else fact
    states = {state.key: state.node for state in program.states}
    stores = [(states.get(key) or ir.load(key), new) for key, new in program.stores]
    stores += [(states[key], new) for key, new in program.small_stores]
    return all(facts[new] is old for old, new in stores if _has_rows(old))


def _has_rows(node: Node) -> bool:
    return node.extent is None or 0 in node.extent


def _sees_all_rows(node: Node) -> bool:
    """Whether it depends on how many rows there are, or on where one is."""
    if node.op == "input" and node.attr[0] == "size":
        return 0 in node.attr[1]
    return node.op in ("call", "stored", "index")


def _fact(node: Node, args: list[Fact]) -> Fact | None:
    if node is LISTED or node is ir.load(GRADIENT):
        return 0.0
    if node.op == "const":
        return float(node.attr)
    signs = list(map(_sign, args))
    match node.op, args:
        case "to_real", [x] if node.args[0].kind != "bits":
            return x
        case "sum" | "sumsq" | "max", [0] if _has_rows(node):
            return 0.0
        case ("neg" | "abs" | "sqrt" | "tanh" | "floor", [0]) | ("div" | "bounded", [0, _]):
            return 0.0
        case "mul" | "and", [0, _] | [_, 0]:
            return 0.0
        case ("add" | "or", [0, x] | [x, 0]) | ("sub", [x, 0]) | ("mul", [1, x] | [x, 1]):
            return x
        case "where", [float(condition), x, y]:
            return x if condition else y
        case "where", [_, x, y] if x == y:
            return x
        case "lt", [float(x), float(y)]:
            return float(x < y)
        case "neg", [Sign()]:
            return _signed(-signs[0])
        case "minimum" | "maximum", [x, y] if abs(signs[0] - signs[1]) > 0:
            return x if (signs[0] < signs[1]) == (node.op == "minimum") else y
    return None


def _sign(fact: Fact) -> float:
    """NaN if it is not known."""
    if isinstance(fact, float):
        return (fact > 0) - (fact < 0)
    return fact.value if isinstance(fact, Sign) else math.nan


def _signed(sign: float) -> Fact:
    return Sign(sign) if sign else 0.0
