"""Precision as a codec: narrow types are decoded on load, so that transforms never see them."""

from collections.abc import Mapping

import torch

from gradweld.ir import node as ir
from gradweld.ir.node import Node
from gradweld.ir.program import Program


def coded(program: Program, dtypes: Mapping[str, torch.dtype]) -> Program:
    def decode(node: Node) -> Node:
        if node.op != "call" or node.attr.dtype is not torch.bfloat16:
            return node
        raw = ir.make(node.op, node.args, node.attr, "bits", node.extent)
        return ir.apply("as_real", ir.apply("shl", raw, ir.const(16, "bits")))

    return program.rewritten(decode)
