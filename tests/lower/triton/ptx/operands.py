"""PTX's operands, as C expressions."""

import re

_SPECIAL = {
    "%tid.x": "thread",
    "%ctaid.x": "block",
    "%nctaid.x": "blocks",
    "%laneid": "(thread % WARP)",
    "global_smem": "0",
}


def is_float(kind):
    return kind[0] == "f"


def integer(kind):
    """The C type for a PTX type such as b32 or s16."""
    return ("s" if kind[0] == "s" else "u") + kind[1:]


def members(vector):
    return [name.strip() for name in vector.strip("{} ").split(",")]


class Registers:
    """Gives each register's name a place in the thread's array `r`."""

    def __init__(self):
        self.places = {}

    def bits(self, operand):
        if operand in _SPECIAL:
            return _SPECIAL[operand]
        if operand[0] == "!":
            return f"!{self.bits(operand[1:])}"
        if re.fullmatch(r"0[fd][0-9A-Fa-f]{8,}", operand):
            return f"0x{operand[2:]}ull"
        if re.match(r"-?\d", operand):
            return f"{int(operand.rstrip('U'), 0) % 2**64}ull"
        if not re.fullmatch(r"%(p|r|rs|rd|f|fd)\d+|tmp|%temp|_", operand):
            raise NotImplementedError(f"the PTX operand {operand}")
        return f"r[{self.places.setdefault(operand, len(self.places))}]"

    def read(self, operand, kind):
        bits = self.bits(operand)
        if kind == "pred":
            return f"({bits} != 0)"
        return f"as_{kind}({bits})" if is_float(kind) else f"(({integer(kind)}){bits})"

    def write(self, operand, kind, value):
        convert = "!!" if kind == "pred" else f"({integer(kind)})"
        return f"{self.bits(operand)} = {f'{kind}_bits' if is_float(kind) else convert}({value});"

    def address(self, operand):
        base, _, offset = operand.strip("[] ").partition("+")
        return f"({self.bits(base.strip())} + {self.bits(offset.strip() or '0')})"
