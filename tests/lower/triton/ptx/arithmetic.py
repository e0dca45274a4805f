"""The PTX instructions that compute one register from others, as C expressions."""

from tests.lower.triton.ptx.operands import is_float

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%"}
_INFIX |= {"and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_ROUNDINGS = {"rmi": "floor", "rzi": "trunc", "rni": "rint", "rpi": "ceil"}


def computed(name, flags, kind, values, bits):
    """The result's type and its expression. The sources come as `kind`'s values, and as bits."""
    if name == "setp":
        return "pred", _compared(flags[0], kind, *values)
    if name == "cvt":
        return flags[-1], _converted(flags, kind, *values)
    if name == "selp":
        return "b64", f"{bits[2]} ? {bits[0]} : {bits[1]}"
    if name in ("mul", "mad") and not is_float(kind):
        return _multiplied(flags[0], kind, values, bits)
    if name in _INFIX:
        x, y = values
        return kind, f"{x} {_INFIX[name]} {y}"
    return kind, (_on_floats if is_float(kind) else _on_bits)(name, flags, kind, values, bits)


def _compared(how, kind, x, y):
    unordered = f"({x} != {x} || {y} != {y})" if is_float(kind) else "0"
    if how in ("nan", "num"):
        return f"{unordered} == {int(how == 'nan')}"
    holds = f"{x} {_COMPARISONS[how[:2]]} {y}"
    return f"{unordered} || {holds}" if how[2:] == "u" else f"!{unordered} && {holds}"


def _converted(flags, source, x):
    target, x = flags[-1], f"{_ROUNDINGS.get(flags[0], '')}({x})"
    if target in ("f16", "bf16"):
        raise NotImplementedError(f"a conversion to {target}")
    if not is_float(source) or is_float(target):
        return x
    size = 2.0 ** (int(target[1:]) - (target[0] == "s"))
    return f"saturated({x}, {-size if target[0] == 's' else 0}, {size - 1})"


def _multiplied(part, kind, values, bits):
    width = int(kind[1:])
    product = f"(__int128){values[0]} * {values[1]} >> {width if part == 'hi' else 0}"
    result = f"{kind[0]}{2 * width}" if part == "wide" else kind
    return result, " + ".join([f"(u64)({product})", *bits[2:]])


def _on_floats(name, flags, kind, values, _):
    suffix, listed = "f" if kind == "f32" else "", ", ".join(values)
    match name, values:
        case ("sqrt", [_]) | ("fma", [_, _, _]) if "rn" in flags:
            return f"{name}{suffix}({listed})"
        case "abs", [x]:
            return f"fabs{suffix}({x})"
        case "neg", [x]:
            return f"-{x}"
        case "rcp", [x]:
            # The approximation gives only the upper half of an fp64 result.
            return f"as_f64(f64_bits(1 / {x}) >> 32 << 32)" if "approx" in flags else f"1 / {x}"
        case "copysign", [sign, size]:
            return f"copysign{suffix}({size}, {sign})"
        case "min" | "max", [x, y]:
            passes_on = f"{x} != {x} || {y} != {y}" if "NaN" in flags else "0"
            return f"{passes_on} ? NAN : f{name}{suffix}({listed})"
    raise NotImplementedError(name)


def _on_bits(name, flags, kind, values, bits):
    width = 1 if kind == "pred" else int(kind[1:])
    match name, values:
        case "not", [x]:
            return f"!{x}" if kind == "pred" else f"~{x}"
        case "neg", [x]:
            return f"-{x}"
        case "abs", [x]:
            return f"llabs({x})"
        case "min" | "max", [x, y] if not flags:
            return f"{x} {'<' if name == 'min' else '>'} {y} ? {x} : {y}"
        case "shl", [x, _]:
            return f"(u32){bits[1]} >= {width} ? 0 : (u64){x} << (u32){bits[1]}"
        case "shr", [x, _]:
            return f"(u32){bits[1]} >= {width} ? -({x} < 0) : {x} >> (u32){bits[1]}"
        case "prmt", [_, _, _] if not flags:
            return f"permuted({', '.join(values)})"
        case "bfe", [x, _, _]:
            _, start, size = bits
            return f"({kind})({x} << ({width} - {start} - {size})) >> ({width} - {size})"
        case "bfi", [field, rest, _, _]:
            mask = f"(((1ull << {bits[3]}) - 1) << {bits[2]})"
            return f"({rest} & ~{mask}) | ((u64){field} << {bits[2]} & {mask})"
        case "shf", [low, high, by]:
            by = f"({by} & 31)" if "wrap" in flags else f"({by} > 32 ? 32 : {by})"
            pair = f"((u64){high} << 32 | {low})"
            return f"{pair} << {by} >> 32" if flags[0] == "l" else f"{pair} >> {by}"
    raise NotImplementedError(name)
