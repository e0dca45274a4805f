"""Factors too small for fp32, such as the one that clips a gradient of 1e38."""

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.node import ELEMENT, Node

_PART = 2.0**-64


def in_two_parts(node: Node) -> Node:
    """x * factor as (x * part) * (factor / part), if the factor follows from a reduction.

    Reductions are fp64, so the factor would be cut short or lost on its way into an fp32 kernel.
    The part is 1 for all but such factors, which leaves the bits of a usual step as they are.
    """
    if node.op != "mul" or node.kind != "real":
        return node
    x, factor = sorted(node.args, key=lambda arg: arg.extent is not ELEMENT)
    if x.extent is not ELEMENT or factor.extent is ELEMENT:
        return node
    if not any(map(ir.sweeps, ir.walk([factor]))):
        return node
    tiny = ir.apply("lt", ir.apply("abs", factor), ir.const(_PART))
    part = ir.apply("where", tiny, ir.const(_PART), ir.const(1.0))
    # Not through `apply`, which would gather the two parts again.
    first = ir.make("mul", (x, part), None, "real", ELEMENT)
    return ir.make("mul", (first, ir.apply("div", factor, part)), None, "real", ELEMENT)
