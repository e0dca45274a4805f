"""The non-finite guard and the reported norm: one reduction that a global clip shares."""

from dataclasses import replace

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.node import SCALAR
from gradweld.compiler.ir.program import GRADIENT, TRUE, Program, Total

# A sum in fp64 of the squares of narrower numbers is finite exactly if they all are.
SQUARES = ir.reduce("sumsq", ir.load(GRADIENT), SCALAR)
NORM = Total("gradient norm", "sum", unscaled=True)


def is_free(program: Program) -> bool:
    """Whether the program sums its raw gradient's squares anyway, and before it writes."""
    return SQUARES in ir.walk(replace(program, outputs=()).roots)


def measured(program: Program, fresh: bool, guarded: bool, own_norm: bool) -> Program:
    """Adds the output "squares" and, if `guarded`, stops all work on a non-finite norm.

    That is the norm over all parameters, or with `own_norm` that of this one.
    """
    term = SQUARES if fresh else ir.const(0.0)
    norm = ir.make("total", (term,), NORM, "real", SCALAR)
    finite = ir.apply("lt", term if own_norm else norm, ir.const(float("inf")))
    return replace(
        program,
        outputs=(*program.outputs, ("squares", term), ("norm", norm)),
        finite=finite if guarded else program.finite,
    )


def with_bounds(program: Program, is_fp32: bool) -> Program:
    """Lowers `bounded`. Without the guard it would hide an inf, and fp64 has room enough."""

    def lowered(node: ir.Node) -> ir.Node:
        if node.op != "bounded":
            return node
        x, limit = node.args
        if not is_fp32 or program.finite is TRUE:
            return x
        # Each choice is one instruction, which `minimum` with its care for NaN is not.
        low = ir.const(-limit.attr)
        x = ir.apply("where", ir.apply("lt", x, low), low, x)
        return ir.apply("where", ir.apply("lt", limit, x), limit, x)

    return program.rewritten(lowered)


def obeyed(program: Program) -> Program:
    """Stops a program that reads no gradient when those of other programs are not finite."""
    return replace(program, finite=measured(program, False, guarded=True, own_norm=False).finite)
