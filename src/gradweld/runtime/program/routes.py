"""Choosing, for each kind of tensor, its plan, its back end and how its kernels walk it."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.node import BLOCK
from gradweld.compiler.ir.program import GRADIENT, WEIGHT, Program
from gradweld.compiler.lower import backends
from gradweld.compiler.lower.chunks import Walk
from gradweld.compiler.plan import formats
from gradweld.compiler.plan.kernel import Kernel
from gradweld.compiler.plan.passes import Plan
from gradweld.interop.tensors import layout
from gradweld.params.param import GradientFormat, ParamFormat, TrainedParam
from gradweld.params.traces import Traced
from gradweld.runtime.program import arguments, tiles


@dataclass(frozen=True, eq=False)
class Route:
    format: ParamFormat
    plan: Plan
    backend: str
    # The tensors' device is one that the host should not wait for.
    asynchronous: bool
    # Kernels must know the tensor's shape, and cannot walk it as one run of elements.
    shaped: bool
    # The streams that lie otherwise than a compiled kernel walks, and are copied for each step.
    staged: tuple[str, ...]
    # Why the tensor is off the fast path, if it is.
    detour: str | None
    # Kernels work on copies of the rows that a sparse gradient lists, which `format` describes.
    on_rows: bool = False

    @cached_property
    def batch(self) -> Hashable:
        """Equal for the routes of one batch. It is the same on all ranks, whatever their shards."""
        return self.plan, self.format.placement.parts, self.format.placement.counted

    @cached_property
    def part(self) -> Hashable:
        """Equal for the routes, within a batch, that one table of chunks can serve."""
        format = self.format
        shape = (format.placement, format.strides) if self.shaped else None
        return self.backend, format.device, shape

    def walk(self, kernel: Kernel) -> Walk:
        return tiles.walk_of(kernel, self.format if self.shaped else None)


class Router:
    """Finds routes, each once for all the parameters that are alike."""

    def __init__(self, traced: Traced, backend: str) -> None:
        self._traced = traced
        self._backend = backend
        self._known: dict[Any, list[Route]] = {}

    def routes(self, param: TrainedParam, gradient: GradientFormat | None) -> list[Route]:
        """One route for each of the parameter's programs."""
        key = param.format, gradient
        if key not in self._known:
            programs = self._traced.programs[param.signature]
            self._known[key] = [self._route(param, program, gradient) for program in programs]
        return self._known[key]

    def _route(
        self, param: TrainedParam, program: Program, gradient: GradientFormat | None
    ) -> Route:
        format = param.format
        assert format is not None
        gradient = gradient or GradientFormat(format.dtype, is_dense=True)
        # A program that shows the averages reads no gradient, and needs all rows.
        on_rows = gradient.rows is not None and ir.load(GRADIENT) in ir.walk(program.roots)
        if gradient.rows is not None and on_rows:
            format = _of_rows(format, gradient.rows)
        dtypes = format.streams | {GRADIENT: gradient.dtype}
        in_place = {WEIGHT: format.is_dense, GRADIENT: gradient.is_dense}
        plan = self._traced.planner.plan(program, tuple(dtypes.items()))

        backend, detour = backends.choose(self._backend, format.device, param.name)
        asynchronous, shaped = backend in backends.ASYNCHRONOUS, _needs_shape(plan, format)
        staged = tuple(s for s in plan.streams if backend != "torch" and not in_place.get(s, True))
        for stream in (stream for stream in in_place if stream in staged):
            problem = "is strided" if stream == WEIGHT else "lies otherwise than the weight"
            detour = detour or f"{stream} {problem}, and is copied on each step"
        if backend != "torch" and shaped:
            if not format.numel:
                backend = "torch"
            elif obstacle := _obstacle(plan, format):
                backend, detour = "torch", f"{obstacle}, so it runs in torch"
                if self._backend != "auto":
                    message = f"backend={self._backend!r}, {param.name}: {detour}"
                    warnings.warn(message, stacklevel=2)
        if backend == "triton":
            kernels = [p.kernel for p in plan.passes] + ([] if shaped else _of_arguments(plan))
            walks = (tiles.walk_of(kernel, format if shaped else None) for kernel in kernels)
            backend, failure = backends.vet(self._backend, format.device, param.name, walks)
            # Only with its values on the host can the torch back end join tensors.
            asynchronous, detour = asynchronous and not failure, failure or detour
        staged = () if backend == "torch" else staged
        return Route(format, plan, backend, asynchronous, shaped, staged, detour, on_rows)


def _of_arguments(plan: Plan) -> list[Kernel]:
    gated = (arguments.with_gate(each, r.gate) for r in plan.rounds for each in r.calls.values())
    return list(filter(None, (arguments.storing(sweep.kernel) for sweep in gated)))


def _of_rows(format: ParamFormat, rows: int) -> ParamFormat:
    shape = (rows, *format.placement.shape[1:])
    placement = format.placement._replace(shape=shape, sizes=shape)
    return replace(format, placement=placement, strides=layout.contiguous(shape), is_dense=True)


def _needs_shape(plan: Plan, format: ParamFormat) -> bool:
    placement, contiguous = format.placement, format.is_contiguous
    # Whether the elements lie as they do in the whole tensor, with nothing in between.
    in_order = contiguous and placement.sizes[1:] == placement.shape[1:]
    ragged_blocks = len(placement.sizes) > 1 and formats.rows_of(placement.sizes)[1] % BLOCK > 0
    return (
        plan.has_units
        or (plan.has_index and not in_order)
        or (plan.has_blocks and (ragged_blocks or not contiguous))
    )


def _obstacle(plan: Plan, format: ParamFormat) -> str | None:
    for kernel in (sweep.kernel for sweep in plan.passes):
        axes = tiles.axes_of(kernel, format)
        if not tiles.worth_tiling(axes):
            return "its rows are too short to tile"
        if kernel.blocked and not tiles.keeps_blocks(axes, format):
            return "the blocks of its int8 state do not lie along its lines in memory"
    return None
