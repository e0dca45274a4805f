"""The torch back end: a kernel in plain torch ops, on any device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gradweld.compiler.ir import meaning
from gradweld.compiler.ir import node as ir
from gradweld.compiler.lower import shortcuts
from gradweld.compiler.plan import formats
from gradweld.compiler.plan.kernel import Instruction, Kernel
from gradweld.interop import torch_private

# Kernels see 16-bit floats as their bits: the codec that decodes them is part of the program.
_BITS = {torch.bfloat16: torch.int16, torch.float16: torch.int16}
# The ops that can write their result straight into the stream that stores it.
_WITH_OUT: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div")},
    **{name: meaning.TORCH[name] for name in ("add_product", "sub_product")},
}


@dataclass
class Steady:
    """The values that follow from scalars alone, by instruction."""

    # Where the scalars are. On the host they cost no launch, and can decide a `where`.
    computed: dict[int, torch.Tensor] = field(default_factory=dict)
    # Copies on the tensors' device, of those that meet a tensor.
    placed: dict[int, torch.Tensor] = field(default_factory=dict)


@dataclass
class Operands:
    """What a kernel reads for one tensor, or for several that are joined into one vector."""

    streams: Sequence[torch.Tensor]
    # For joined tensors, a scalar may be a vector with an entry for each.
    scalars: torch.Tensor | Sequence[torch.Tensor]
    units: Sequence[torch.Tensor]
    # The shape of the whole tensor, and where in it this rank's part lies.
    shape: tuple[int, ...]
    region: tuple[slice, ...]
    device: torch.device
    # For joined tensors: the length of each, and the position of its first element in its whole.
    lengths: Sequence[int] = ()
    firsts: Sequence[int] = ()
    # The caller has not made sure that the gate is open, since that would wait for a device.
    gate_unread: bool = False
    # Runs of one kernel on equal scalars may share this.
    steady: Steady = field(default_factory=Steady)

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.region)


@torch.no_grad()
def run(kernel: Kernel, operands: Operands) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Does the kernel's stores, and returns its reductions and its results."""
    kernel = shortcuts.shortened(kernel, operands.device.type == "cpu")
    wanted = {*(i for _, i in kernel.stores), *(i for _, i, _ in kernel.reductions)}
    values = _evaluate(kernel, operands, wanted | {*kernel.results})
    shape = operands.local_shape
    reductions = [
        _reduce(op, values[i].expand(shape), kept, operands.lengths)
        for op, i, kept in kernel.reductions
    ]
    for stream, i in kernel.stores:
        target, value = _raw(operands.streams[stream]), values[i]
        if value is target:
            continue
        if stream in kernel.blocked:
            value = _rows(value.expand(shape))[:, :: ir.BLOCK].reshape(target.shape)
        if kernel.gated and operands.gate_unread:
            value = torch.where(operands.scalars[0] != 0, value.to(target.dtype), target)
        target.copy_(value)
    return reductions, [values[i].expand(shape) for i in kernel.results]


def _evaluate(kernel: Kernel, operands: Operands, wanted: set[int]) -> dict[int, torch.Tensor]:
    last_use = {arg: i for i, instruction in enumerate(kernel.code) for arg in instruction.args}
    steady = operands.steady.computed
    values: dict[int, torch.Tensor] = {}
    # The values that may be a stream itself.
    loaded: set[int] = set()

    def placed(i: int) -> torch.Tensor:
        if i in steady and i not in operands.steady.placed:
            operands.steady.placed[i] = _on(operands.device, steady[i])
        return operands.steady.placed[i] if i in steady else values[i]

    def out_for(i: int, args: tuple[int, ...]) -> Any:
        """The stream that is to store this value, if its old contents are needed no more."""
        stream = next((stream for stream, value in kernel.stores if value == i), None)
        if stream is None or operands.gate_unread or stream in kernel.blocked:
            return None
        target = operands.streams[stream]
        readers = (n for n, value in values.items() if value is target)
        return (
            target
            if target.dtype is kernel.real
            and not target.is_neg()
            and any(arg in values and values[arg].shape == target.shape for arg in args)
            and all(n not in wanted and last_use[n] == i for n in readers)
            and Instruction("load", "real", (), stream) not in kernel.code[i:]
            else None
        )

    for i, instruction in enumerate(kernel.code):
        op, args = instruction.op, instruction.args
        if i in steady:
            continue
        if op == "block_max":
            values[i] = _block_max(placed(args[0]).expand(operands.local_shape))
        elif op == "load" and instruction.attr in kernel.blocked:
            blocks = _leaf(instruction, kernel.real, operands)
            values[i] = _from_blocks(blocks, operands.local_shape)
        elif op in ("const", "scalar"):
            value = _leaf(instruction, kernel.real, operands)
            (values if value.ndim else steady)[i] = value
        elif not args:
            values[i] = _leaf(instruction, kernel.real, operands)
            loaded |= {i} if op == "load" else set()
        elif all(arg in steady for arg in args):
            steady[i] = _applied(instruction, [steady[arg] for arg in args], kernel.real)
        elif (same := _same_as(instruction, steady)) is not None:
            values[i] = placed(same)
            loaded |= {i} if same in loaded else set()
        elif op in _WITH_OUT and (out := out_for(i, args)) is not None:
            values[i] = _WITH_OUT[op](*map(placed, args), out=out)
        else:
            values[i] = _applied(instruction, list(map(placed, args)), kernel.real)
        for arg in {*args} - wanted:
            if last_use[arg] == i:
                values.pop(arg, None)
    # A stream may be about to change. Reductions are taken before that.
    kept = loaded & {*(i for _, i in kernel.stores), *kernel.results}
    return {i: placed(i).clone() if i in kept else placed(i) for i in wanted}


def _on(device: torch.device, value: torch.Tensor) -> torch.Tensor:
    return value.to(device, non_blocking=device.type == "cuda")


def _same_as(instruction: Instruction, steady: dict[int, torch.Tensor]) -> int | None:
    """The argument that is the result, if scalars on the host show that."""
    op, args = instruction.op, instruction.args
    if op not in ("where", "mul"):
        return None
    known = [float(steady[a]) if a in steady and steady[a].is_cpu else None for a in args[:2]]
    if op == "where" and known[0] is not None:
        return args[1] if known[0] else args[2]
    if op == "mul" and instruction.kind == "real" and 1 in known:
        return args[1 - known.index(1)]
    return None


def _applied(instruction: Instruction, args: list[torch.Tensor], real: torch.dtype) -> torch.Tensor:
    if instruction.op == "clamp":
        return args[0].clamp(*instruction.attr)
    if instruction.op == "floored":
        return args[0].abs().clamp_(min=instruction.attr).mul_(args[0].sign())
    return meaning.on_tensors(instruction.op, args, real)


def _leaf(instruction: Instruction, real: torch.dtype, operands: Operands) -> torch.Tensor:
    dtype = {"real": real, "bool": torch.bool, "bits": torch.int32}[instruction.kind]
    if instruction.op == "const":
        scalars = operands.scalars
        device = scalars.device if isinstance(scalars, torch.Tensor) else "cpu"
        return torch.full((), _rounded(instruction.attr, dtype), dtype=dtype, device=device)
    if instruction.op == "index":
        return _index(operands).to(dtype)
    if instruction.op == "load":
        return _raw(operands.streams[instruction.attr]).to(dtype)
    source: Any = operands.scalars if instruction.op == "scalar" else operands.units
    value: torch.Tensor = source[instruction.attr].to(dtype)
    if instruction.op == "scalar" and not value.ndim:
        return value
    value = _on(operands.device, value)
    return _per_element(value, operands) if operands.lengths else value


def _rounded(number: float, dtype: torch.dtype) -> Any:
    """A constant beyond fp32's range becomes inf, where torch would raise."""
    with np.errstate(over="ignore"):
        return np.float64(number).astype(str(dtype).removeprefix("torch.")).item()


def _per_element(values: torch.Tensor, operands: Operands) -> torch.Tensor:
    """Repeats each joined tensor's value for all of its elements."""
    lengths = torch.tensor(operands.lengths, device=operands.device)
    return values.repeat_interleave(lengths, output_size=operands.shape[0])


def _raw(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(_BITS[tensor.dtype]) if tensor.dtype in _BITS else tensor


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(formats.rows_of(tuple(x.shape)))


def _block_max(x: torch.Tensor) -> torch.Tensor:
    rows = _rows(x)
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % ir.BLOCK), value=-math.inf)
    return _from_blocks(torch.unflatten(padded, 1, (-1, ir.BLOCK)).amax(2), tuple(x.shape))


def _from_blocks(blocks: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return blocks.repeat_interleave(ir.BLOCK, -1)[..., : formats.rows_of(shape)[1]].reshape(shape)


def _index(operands: Operands) -> torch.Tensor:
    if operands.lengths:
        shifts = operands.firsts - (np.cumsum(operands.lengths) - operands.lengths)
        shift = _per_element(torch.as_tensor(shifts, device=operands.device), operands)
        return torch.arange(len(shift), device=operands.device) + shift
    index = torch.zeros((), dtype=torch.int64, device=operands.device)
    for size, part in zip(operands.shape, operands.region, strict=True):
        index = index[..., None] * size + torch.arange(part.start, part.stop, device=index.device)
    return index


def _reduce(
    op: str, x: torch.Tensor, kept: tuple[int, ...], lengths: Sequence[int] = ()
) -> torch.Tensor:
    """In fp64. Without kept dimensions, the result has one entry for each joined tensor."""
    if x.is_mps:
        parts = torch.split(x, list(lengths)) if len(lengths) > 1 else [x]
        return _reduce_in_fp32(op, parts, kept)
    dims = tuple(dim for dim in range(x.ndim) if dim not in kept)
    if op == "sumsq" and not x.is_cpu and x.ndim:
        # These read x once, where a conversion and a product would each write it again.
        if len(lengths) > 1:
            norms = torch_private.foreach("norm")(torch.split(x, list(lengths)), 2, torch.float64)
            return torch.stack(norms).square()
        if dims:
            return torch.linalg.vector_norm(x, 2, dims, True, dtype=torch.float64).square()  # type: ignore[no-any-return]
    x = x.detach().to(torch.float64)
    x = x * x if op == "sumsq" else x
    # On the CPU numpy sums, since torch's last bits depend on the number of threads.
    if not kept and x.is_cpu:
        starts = np.cumsum([0, *lengths[:-1]])
        function = np.maximum if op == "max" else np.add
        return torch.from_numpy(function.reduceat(x.reshape(-1).numpy(), starts))
    if len(lengths) > 1:
        counts = torch.tensor(lengths, device=x.device)
        return torch.segment_reduce(x, "max" if op == "max" else "sum", lengths=counts, unsafe=True)
    if op == "max":
        return x.amax(dims, keepdim=True)
    if x.is_cpu:
        return torch.as_tensor(x.numpy().sum(dims, keepdims=True), device="cpu")
    return x.sum(dims, keepdim=True)


def _reduce_in_fp32(op: str, parts: Sequence[torch.Tensor], kept: tuple[int, ...]) -> torch.Tensor:
    """For a device without fp64. A sum is in units of its largest term, so it cannot overflow."""
    found = []
    for part in parts:
        x = part.float()[None]
        dims = tuple(dim for dim in range(x.ndim) if dim - 1 not in kept)
        if op == "max":
            unit = total = x.amax(dims)
        else:
            unit = torch.linalg.vector_norm(x, math.inf, dims, True)
            x = x / (unit := unit.clamp(min=torch.finfo(x.dtype).tiny).nan_to_num(1, 1))
            total = torch.linalg.vector_norm(x, 2, dims) if op == "sumsq" else x.sum(dims)
        found.append(torch.stack([unit.flatten(), total.flatten()]))
    unit, total = torch.cat(found, 1).cpu().double().unbind()
    return total if op == "max" else (unit * total).square() if op == "sumsq" else unit * total
