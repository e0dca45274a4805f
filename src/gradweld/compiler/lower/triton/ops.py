"""Each elementwise op as a Triton expression.

Triton's own fp32 division, root, exp and log are approximate, so none of those is used. The
functions of libdevice are not either, since the interpreter lacks them.
"""

_EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    # Triton negates by subtracting from 0, which would lose the sign of a zero.
    "neg": "{0} * -1",
    "abs": "tl.abs({0})",
    "floor": "tl.floor({0})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "{0} == 0",
    "shl": "{0} << {1}",
    "shr": "({0}.to(tl.uint32, bitcast=True) >> {1}.to(tl.uint32)).to(tl.int32, bitcast=True)",
    "where": "tl.where({0}, {1}, {2})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "maximum": "tl.where(({1} < {0}) | ({0} != {0}), {0}, {1})",
    "add_product": "tl.fma({1}, {2}, {0})",
    "sub_product": "tl.fma({1} * -1, {2}, {0})",
    "to_real": "{0}.to({real})",
    "to_bits": "{0}.to(tl.int32)",
    "as_real": "{0}.to(tl.float32, bitcast=True).to({real})",
    "as_bits": "{0}.to(tl.float32).to(tl.int32, bitcast=True)",
    "exp": "tl.exp({0}.to(tl.float64)).to({real})",
    "log": "tl.log({0}.to(tl.float64)).to({real})",
    "tanh": "tanh({0}.to(tl.float64)).to({real})",
    "pow": "power({0}.to(tl.float64), {1}.to(tl.float64)).to({real})",
}
_BY_WIDTH = {
    "tl.float32": {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"},
    "tl.float64": {"div": "{0} / {1}", "sqrt": "tl.sqrt({0})"},
}

HELPERS = """
@triton.jit
def tanh(x):
    fall = tl.exp(-2 * tl.abs(x))
    size = (1 - fall) / (1 + fall)
    series = x * (1 - x * x * (1 - x * x * 2 / 5) / 3)
    return tl.where(tl.abs(x) < 0.00390625, series, tl.where(x < 0, -size, size))


@triton.jit
def power(x, y):
    size = tl.exp(y * tl.log(tl.abs(x)))
    odd = tl.floor(y / 2) * 2 != y
    negative = tl.where(tl.floor(y) == y, tl.where(odd, -size, size), tl.log(x))
    return tl.where((y == 0) | (x == 1), 1, tl.where(x < 0, negative, size))


@triton.jit
def with_square(x, small, usual, large):
    # Three sums in fp32, of x times 2^86, 1 and 2^-72. A line has at most 2^13 elements, so one of
    # them neither overflows nor loses a term that matters.
    up, down = x * 7.737125245533627e25, x * 2.117582368135751e-22
    return tl.fma(up, up, small), tl.fma(x, x, usual), tl.fma(down, down, large)


@triton.jit
def in_range(small, usual, large):
    # That one of the three sums, in fp64. The limits are 2^-60 and 2^127.
    is_small, is_large = usual < 8.673617379884035e-19, usual > 1.7014118346046923e38
    total = tl.where(is_small, small, tl.where(is_large, large, usual))
    unit = tl.where(is_small, 1.2924697071141057e-26, tl.where(is_large, 4.722366482869645e21, 1.0))
    return total.to(tl.float64) * unit.to(tl.float64) * unit.to(tl.float64)


@triton.jit
def largest(x, axis: tl.constexpr):
    # tl.max passes over a NaN.
    return tl.max(x, axis) + tl.sum(tl.where(x != x, x, 0), axis)
"""


def expression(op: str, args: list[str], real: str) -> str:
    return (_EXPRESSIONS | _BY_WIDTH[real])[op].format(*args, real=real)
