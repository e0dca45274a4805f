"""A small writer of LLVM's textual IR. llvmlite's own builder takes longer than compiling."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

# 16-bit floats are loaded as their bits, which a codec in the program decodes.
SCALAR_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.bfloat16: "i16",
    torch.float16: "i16",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.bool: "i8",
}
_WIDTHS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64}


class Typed(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def element(self) -> str:
        return self.type.rstrip(">").split()[-1]

    @property
    def is_real(self) -> bool:
        return self.element in ("float", "double")

    def retyped(self, element: str) -> str:
        """This value's type, with another element."""
        return self.type.replace(self.element, element)


@dataclass
class Loop:
    counter: Typed
    values: list[Typed]
    updated: list[Typed] = field(default_factory=list)

    def update(self, values: list[Typed]) -> None:
        self.updated = values

    @property
    def results(self) -> list[Typed]:
        return self.values


class Builder:
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self._lines = ["entry:"]
        self._label = "entry"
        self._names = 0
        self._declarations: dict[str, None] = {}

    def function(self, header: str) -> str:
        return "\n".join([f"define {header} nounwind {{", *self._lines, "}", *self._declarations])

    def do(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def let(self, type: str, text: str) -> Typed:
        value = Typed(type, f"%{self.fresh()}")
        self.do(f"{value.name} = {text}")
        return value

    def block(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._label = label

    def branch(self, label: str, condition: Typed | None = None, otherwise: str = "") -> None:
        if condition is None:
            self.do(f"br label %{label}")
        else:
            self.do(f"br {condition}, label %{label}, label %{otherwise}")

    @contextmanager
    def when(self, condition: Typed) -> Iterator[None]:
        """Runs the enclosed code only if the condition holds."""
        body, after = self.fresh(), self.fresh()
        self.branch(body, condition, after)
        self.block(body)
        yield
        self.branch(after)
        self.block(after)

    @contextmanager
    def loop(self, stop: Typed, step: int, carried: Sequence[Typed] = ()) -> Iterator[Loop]:
        """Counts from 0 to `stop`, passing the `carried` values from one turn to the next."""
        head, body, after = (self.fresh() for _ in range(3))
        starts, entry = [Typed("i64", "0"), *carried], self._label
        self.branch(head)
        self.block(head)
        first_phi = len(self._lines)
        phis = [
            self.let(start.type, f"phi {start.type} [{start.name}, %{entry}]") for start in starts
        ]
        self.branch(body, self.let("i1", f"icmp slt {phis[0]}, {stop.name}"), after)
        self.block(body)
        loop = Loop(phis[0], phis[1:])
        yield loop
        for i, value in enumerate([self.binary("add", loop.counter, step), *loop.updated]):
            self._lines[first_phi + i] += f", [{value.name}, %{self._label}]"
        self.branch(head)
        self.block(after)

    def vector(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def constant(self, element: str, value: float) -> Typed:
        text = str(int(value)) if element.startswith("i") else _hexadecimal(element, value)
        return Typed(self.vector(element), f"<{', '.join([f'{element} {text}'] * self.lanes)}>")

    def iota(self) -> Typed:
        return Typed(self.vector("i32"), f"<{', '.join(f'i32 {i}' for i in range(self.lanes))}>")

    def splat(self, x: Typed) -> Typed:
        type = self.vector(x.type)
        first = self.let(type, f"insertelement {type} poison, {x}, i32 0")
        return self._shuffle(first, [0] * self.lanes)

    def fold(self, x: Typed, merge: Callable[[Typed, Typed], Typed]) -> Typed:
        """Merges a vector's lanes by halves, in an order that does not depend on the machine."""
        lanes = self.lanes
        while lanes > 1:
            lanes //= 2
            x = merge(self._shuffle(x, range(lanes)), self._shuffle(x, range(lanes, 2 * lanes)))
        return self.let(x.element, f"extractelement {x}, i32 0")

    def binary(self, op: str, x: Typed, y: Typed | int) -> Typed:
        return self.let(x.type, f"{op} {x}, {y.name if isinstance(y, Typed) else y}")

    def convert(self, x: Typed, element: str) -> Typed:
        """The same number in another type. Integers are signed, and true is 1."""
        if x.element == element:
            return x
        if element == "i1":
            compare = "fcmp une" if x.is_real else "icmp ne"
            return self.let(x.retyped("i1"), f"{compare} {x}, zeroinitializer")
        wider, to_real = _WIDTHS[element] > _WIDTHS[x.element], not element.startswith("i")
        if x.is_real:
            op = "fptosi" if not to_real else "fpext" if wider else "fptrunc"
        elif x.element == "i1":
            op = "uitofp" if to_real else "zext"
        else:
            op = "sitofp" if to_real else "sext" if wider else "trunc"
        return self.let(x.retyped(element), f"{op} {x} to {x.retyped(element)}")

    def call(self, type: str, name: str, *args: Typed) -> Typed:
        self._declarations[f"declare {type} @{name}({', '.join(a.type for a in args)})"] = None
        text = f"call {type} @{name}({', '.join(map(str, args))})"
        if type != "void":
            return self.let(type, text)
        self.do(text)
        return Typed(type, "")

    def intrinsic(self, name: str, *args: Typed) -> Typed:
        return self.call(args[0].type, f"llvm.{name}.{_mangled(args[0].type)}", *args)

    def pointer(self, address: Typed) -> Typed:
        return self.let("ptr", f"inttoptr {address} to ptr")

    def offset(self, element: str, base: Typed, count: Typed | int) -> Typed:
        index = count if isinstance(count, Typed) else f"i64 {count}"
        return self.let("ptr", f"getelementptr {element}, {base}, {index}")

    def word(self, base: Typed, number: Typed | int) -> Typed:
        return self.load("i64", self.offset("i64", base, number))

    # Alignment is 1 throughout: weights mapped from a file may lie at odd addresses.

    def load(self, type: str, address: Typed, mask: Typed | None = None) -> Typed:
        if mask is None:
            return self.let(type, f"load {type}, {address}, align 1")
        name = f"llvm.masked.load.{_mangled(type)}.p0"
        return self.call(type, name, address, _ALIGNMENT, mask, Typed(type, "zeroinitializer"))

    def store(self, x: Typed, address: Typed, mask: Typed | None = None) -> None:
        if mask is None:
            self.do(f"store {x}, {address}, align 1")
        else:
            name = f"llvm.masked.store.{_mangled(x.type)}.p0"
            self.call("void", name, x, address, _ALIGNMENT, mask)

    def prefetch(self, address: Typed) -> None:
        """A hint, which never faults: for reading, into all levels of the data cache."""
        self.call("void", "llvm.prefetch.p0", address, *(Typed("i32", n) for n in "031"))

    def _shuffle(self, x: Typed, lanes: Sequence[int]) -> Typed:
        picks = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.let(
            f"<{len(lanes)} x {x.element}>", f"shufflevector {x}, {x.type} poison, {picks}"
        )

    def fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"


_ALIGNMENT = Typed("i32", "1")


def _mangled(type: str) -> str:
    type = type.replace("float", "f32").replace("double", "f64")
    return type.replace("<", "v").replace(" x ", "").rstrip(">")


def _hexadecimal(element: str, value: float) -> str:
    # LLVM spells every float as a double, which must be exact in the narrower type.
    with np.errstate(over="ignore"):
        exact = float(np.float32(value)) if element == "float" else value
    return f"0x{struct.pack('>d', exact).hex()}"
