"""Turning a kernel's PTX into C, in which a thread is a function that can stop and resume."""

import re
from pathlib import Path

from tests.lower.triton.ptx import arithmetic
from tests.lower.triton.ptx.operands import Registers, integer, members

_STATEMENT = re.compile(r"(?:@(!?%\w+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")


def translate(ptx):
    thread = _Thread()
    body = "\n".join(map(thread.statement, _statements(ptx)))
    resumptions = " ".join(f"case {n}: goto after_{n};" for n in range(1, thread.stops + 1))
    header, scheduler = (Path(__file__).with_name(n).read_text() for n in ("thread.h", "block.c"))
    return f"""{header}
enum {{ REGISTERS = {len(thread.registers.places)} }};
static int run(u64 *r, int thread, int *resume) {{
u64 at, x;
switch (*resume) {{ {resumptions} }}
{body}
return FINISHED;
}}
{scheduler}"""


def _statements(ptx):
    """The instructions and labels of the kernel's body."""
    body = ptx.partition(".entry")[2].partition("\n{")[2].partition(".section")[0]
    body = re.sub(r"//.*|^\s*\.(loc|file)\b.*", "", body, flags=re.MULTILINE)
    texts = (
        text.strip().lstrip("{} \t\n")
        for text in re.sub(r"(\$L\w+:)(?!\s*\.branchtargets)", r"\1;", body).split(";")
    )
    return [text for text in texts if text and text[0] != "."]


class _Thread:
    """Each `_do_` method takes an instruction's flags, its type and its operands."""

    def __init__(self):
        self.registers = Registers()
        self.stops = 0
        self._bits = self.registers.bits
        self._jump_tables = {}

    def statement(self, text):
        if text.endswith(":"):
            return text.replace("$", "") + ";"
        if ".branchtargets" in text:
            name, labels = text.split(".branchtargets")
            self._jump_tables[name.strip(": \t\n")] = members(labels)
            return ""
        condition, opcode, rest = _STATEMENT.match(text).groups()
        name, *flags = opcode.split(".")
        kind = flags.pop() if flags else ""
        operands = [operand.strip() for operand in _OPERAND.findall(rest)]
        try:
            if hasattr(self, f"_do_{name}"):
                code = getattr(self, f"_do_{name}")(flags, kind, *operands)
            else:
                code = self._arithmetic(name, flags, kind, *operands)
        except Exception as error:
            error.add_note(f"in the PTX instruction {text}")
            raise
        return f"if ({self._bits(condition)}) {{ {code} }}" if condition else code

    def _arithmetic(self, name, flags, kind, target, *sources):
        values = [self.registers.read(source, kind) for source in sources]
        if "ftz" in flags and kind == "f32":
            values = [f"flushed({value})" for value in values]
        result = arithmetic.computed(name, flags, kind, values, list(map(self._bits, sources)))
        return self.registers.write(target, *result)

    def _stop(self, reason):
        self.stops += 1
        return f"*resume = {self.stops}; return {reason}; after_{self.stops}:;"

    def _exchange(self, value):
        return f"offered[thread] = {value}; {self._stop('AT_WARP_BARRIER')}"

    def _aligned(self, flags, operand, size):
        """Sets `at` to the address."""
        code = f"at = {self.registers.address(operand)}; if (at % {size}) return MISALIGNED;"
        return code + "at = IN_SHARED(at);" * any(flag.startswith("shared") for flag in flags)

    def _do_ret(self, flags, kind):
        return "return FINISHED;"

    def _do_bra(self, flags, kind, label):
        return f"goto {label.replace('$', '')};"

    def _do_brx(self, flags, kind, index, table):
        labels = enumerate(self._jump_tables[table])
        cases = " ".join(f"case {n}: {self._do_bra(flags, kind, label)}" for n, label in labels)
        return f"switch ((u32){self._bits(index)}) {{ {cases} }}"

    def _do_bar(self, flags, kind, *_):
        return self._stop("AT_WARP_BARRIER" if "warp" in flags else "AT_BLOCK_BARRIER")

    _do_barrier = _do_bar

    def _do_mov(self, flags, kind, target, source):
        if target[0] == "{":
            width = int(kind[1:]) // len(parts := members(target))
            moves = (
                f"{self._bits(p)} = (u{width})(x >> {i * width});" for i, p in enumerate(parts)
            )
            return f"x = {self._bits(source)}; {' '.join(moves)}"
        if source[0] == "{":
            width = int(kind[1:]) // len(parts := members(source))
            shifted = (
                f"(u64)(u{width}){self._bits(p)} << {i * width}" for i, p in enumerate(parts)
            )
            return f"{self._bits(target)} = {' | '.join(shifted)};"
        return self.registers.write(target, "pred" if kind == "pred" else "b64", self._bits(source))

    def _do_ld(self, flags, kind, targets, address):
        if any(flag.startswith("param") for flag in flags):
            return f"{self._bits(targets)} = parameters[{address.strip('[]').split('_')[-1]}];"
        size, targets = int(kind[1:]) // 8, members(targets)
        return self._aligned(flags, address, size * len(targets)) + "".join(
            f"{self._bits(target)} = ({integer(kind)})load(at + {i * size}, {size});"
            for i, target in enumerate(targets)
        )

    def _do_st(self, flags, kind, address, sources):
        size, sources = int(kind[1:]) // 8, members(sources)
        return self._aligned(flags, address, size * len(sources)) + "".join(
            f"store(at + {i * size}, {self._bits(source)}, {size});"
            for i, source in enumerate(sources)
        )

    def _do_atom(self, flags, kind, target, address, term):
        if "add" not in flags or kind[0] == "f":
            raise NotImplementedError("an atomic other than a sum of integers")
        size = int(kind[1:]) // 8
        add = f"x = load(at, {size}); store(at, x + {self._bits(term)}, {size});"
        return f"{self._aligned(flags, address, size)} {add} {self._bits(target)} = x;"

    def _do_shfl(self, flags, kind, target, source, lane, clamp, _):
        if flags[1] != "idx" and (flags[1], clamp) != ("bfly", "31"):
            raise NotImplementedError("a shuffle other than by index or over a whole warp")
        lane = self._bits(lane)
        other = f"thread ^ {lane}" if flags[1] == "bfly" else f"LANE_0 + {lane} % WARP"
        return (
            f"{self._exchange(self._bits(source))} {self._bits(target)} = (u32)exchanged[{other}];"
        )

    def _do_redux(self, flags, kind, target, source, _):
        terms = [f"({integer(kind)}){each}" for each in ("x", "exchanged[LANE_0 + i]")]
        _, merged = arithmetic.computed(flags[1], [], kind, terms, terms)
        fold = f"x = exchanged[LANE_0]; for (int i = 1; i < WARP; i++) x = {merged};"
        return f"{self._exchange(self._bits(source))} {fold} {self._bits(target)} = (u32)x;"

    def _do_ldmatrix(self, flags, kind, targets, address):
        return self._matrices(flags, address, targets, "{0} = load({1}, 2) | load({2}, 2) << 16;")

    def _do_stmatrix(self, flags, kind, address, sources):
        return self._matrices(
            flags, address, sources, "store({1}, {0}, 2); store({2}, {0} >> 16, 2);"
        )

    def _matrices(self, flags, address, registers, move):
        """Eight lanes give the rows of each 8x8 matrix, and each lane holds two of its entries."""
        code = self._exchange(self.registers.address(address))
        for matrix, register in enumerate(members(registers)):
            entries = [("thread % WARP / 4", f"(thread % 4 * 2 + {half})") for half in (0, 1)]
            places = (
                f"IN_SHARED(exchanged[LANE_0 + {8 * matrix} + {row}]) + 2 * ({column})"
                for row, column in (entry[::-1] if "trans" in flags else entry for entry in entries)
            )
            code += move.format(self._bits(register), *places)
        return code + self._stop("AT_WARP_BARRIER")
