"""Each elementwise op in LLVM IR. No instruction carries a fast-math flag."""

from gradweld.compiler.lower.llvm.builder import Builder, Typed

_INSTRUCTIONS = {
    # op: (on reals, on integers)
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "div": ("fdiv", ""),
    "and": ("", "and"),
    "or": ("", "or"),
    "xor": ("", "xor"),
    "shl": ("", "shl"),
    "shr": ("", "lshr"),
}
_COMPARISONS = {
    "lt": ("fcmp olt", "icmp slt"),
    "le": ("fcmp ole", "icmp sle"),
    "eq": ("fcmp oeq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne"),
}
_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "exp": "exp",
    "log": "log",
    "pow": "pow",
    "tanh": "tanh",
    "floor": "floor",
}


def compute(b: Builder, op: str, args: list[Typed], element: str = "") -> Typed:
    """Emits `op`. A conversion gives `element`; other ops follow their arguments."""
    x = args[0]
    if op in _INSTRUCTIONS:
        return b.binary(_INSTRUCTIONS[op][not x.is_real], x, args[1])
    if op in _COMPARISONS:
        return b.let(x.retyped("i1"), f"{_COMPARISONS[op][not x.is_real]} {x}, {args[1].name}")
    if op in _INTRINSICS:
        return b.intrinsic(_INTRINSICS[op], *args)
    if op in ("minimum", "maximum"):
        # As in torch, a NaN on either side wins. llvm.maximum also orders zeros, at a price.
        low, high = args if op == "minimum" else args[::-1]
        keep = b.binary("or", compute(b, "lt", [low, high]), compute(b, "ne", [x, x]))
        return compute(b, "where", [keep, *args])
    if op in ("add_product", "sub_product"):
        factor = args[1] if op == "add_product" else compute(b, "neg", [args[1]])
        return b.intrinsic("fmuladd", factor, args[2], x)
    if op == "where":
        return b.let(args[1].type, f"select {x}, {args[1]}, {args[2]}")
    if op == "neg":
        return b.let(x.type, f"fneg {x}")
    if op == "not":
        return b.binary("xor", x, b.constant("i1", 1))
    if op in ("to_real", "to_bits"):
        return b.convert(x, element)
    if op == "as_real":
        return b.convert(b.let(x.retyped("float"), f"bitcast {x} to {x.retyped('float')}"), element)
    if op == "as_bits":
        return b.let(x.retyped("i32"), f"bitcast {b.convert(x, 'float')} to {x.retyped('i32')}")
    raise NotImplementedError(f"the llvm back end has no op {op!r}")
