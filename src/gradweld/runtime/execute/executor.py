"""Running a step program, again and again.

An executor turns each command into a function once. A run then writes the step's numbers into the
values and calls those functions in turn. On the CPU a usual step is a single one, which is native.
"""

from __future__ import annotations

import itertools
import struct
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gradweld.compiler.ir import noise
from gradweld.compiler.lower import backends
from gradweld.errors import RecipeError
from gradweld.interop import torch_private
from gradweld.interop.distributed import exchange
from gradweld.interop.tensors import dtensor
from gradweld.params.blocks import Blocks
from gradweld.params.memory import Gradients, TensorTable
from gradweld.params.param import TrainedParam
from gradweld.params.settings import Settings
from gradweld.runtime.consensus import RankStatus
from gradweld.runtime.execute import calls, eager, failures, rows, triton, weights
from gradweld.runtime.execute.buckets import TorchSweep
from gradweld.runtime.execute.buffers import Buffers
from gradweld.runtime.execute.eager import Step
from gradweld.runtime.execute.joint import JointCall
from gradweld.runtime.execute.owners import OwnedCalls
from gradweld.runtime.execute.stores import Stores
from gradweld.runtime.execute.together import CallsTogether
from gradweld.runtime.program.commands import (
    Call,
    Collective,
    Command,
    Copy,
    Export,
    Op,
    Rows,
    Scalars,
    ShareWeights,
    StepProgram,
    Store,
    Sweep,
    sends_more,
)
from gradweld.runtime.program.values import joined
from gradweld.runtime.scaling import GradientScale

# `Inputs.step` has three factors, and then two numbers of progress.
_FACTORS = struct.Struct("3d")
_pack_factors, _pack_progress = _FACTORS.pack_into, struct.Struct("2d").pack_into


class SharedCounter(NamedTuple):
    """A counter in shared memory, which other processes may advance at any time."""

    tensor: torch.Tensor
    # Its entry in the table of counters.
    entry: np.ndarray
    # True for `step`: our increment is added, to keep steps that other processes make meanwhile.
    adds_up: bool


class Sources(NamedTuple):
    """The arrays of the optimizer that each run reads. It also writes the counters."""

    tensors: TensorTable
    arguments: np.ndarray
    counters: np.ndarray
    shared: Sequence[SharedCounter]
    blocks: Blocks
    seed: int


class Executor:
    """Runs a program whose values are on the host.

    Use: `start`, `measure`, `write`, and then `outcome`. Only `write` changes anything.
    """

    # Whether reading the outcome would wait for a device.
    asynchronous = False
    # The ranks' refusal of the last step, if the host learned of it only from the outcome.
    refusal: RecipeError | None = None

    def __init__(
        self,
        program: StepProgram,
        params: Sequence[TrainedParam],
        sources: Sources,
        settings: Settings,
    ) -> None:
        self.program = program
        self.params = params
        self._backend = settings.backend
        first = params[0].number if params else 0
        own, table = slice(first, first + len(params)), sources.tensors
        self._tensors, self._kept = (
            table.tensors,
            slice(table.starts[first], table.starts[own.stop]),
        )
        pointers = table.pointers[self._kept]
        self.buffers = buffers = Buffers(program, len(params) + len(pointers) + program.temporaries)
        buffers.pointers[len(params) : len(params) + len(pointers)] = pointers

        host, inputs, outputs = buffers.host, program.inputs, program.outputs
        self.has_gradient = host[inputs.has_gradient.range]
        self._step = _plain(host[inputs.step.range])
        counters = sources.counters[:, own]
        old, new = (
            host[slot.range].reshape(counters.shape) for slot in (inputs.counters, outputs.counters)
        )
        self._counters = old, new, counters
        # Each is (target, source).
        loads = [
            (buffers.pointers[: len(params)], table.gradients.pointers[own]),
            (self.has_gradient, table.gradients.present[own]),
            (host[inputs.arguments.range], sources.arguments),
            *zip(old, counters, strict=True),
        ]
        self._loads = [(_plain(target), _plain(source)) for target, source in loads]
        self._stores = [(_plain(a), _plain(b)) for a, b in zip(counters, new, strict=True)]
        self._shared, self._blocks = sources.shared, sources.blocks
        self._keys = joined([slot.positions() for slot in inputs.noise.values()])
        names = [param.source.identity(sources.seed) for param in params] if inputs.noise else []
        identities = np.array(names, np.uint64)
        self._seeds = joined([noise.seeds(identities, lane) for lane in inputs.noise])
        self._summary = _plain(host[outputs.summary.range])
        self.squares = host[outputs.squares.range]
        self.reports = {name: host[slot.range] for name, slot in outputs.reports.items()}
        self._moving = _plain(host[outputs.moving.range])
        self._moved: tuple[bytes, list[torch.Tensor]] = (b"", [])
        self._weights = [param.tensor for param in params]
        self._in_torch = False
        self._measure, self._write = self._prepare()
        # Whether the program has collectives beyond the first message.
        self.sends_more = any(map(sends_more, program.commands))

    def start(self, gradients: Gradients, updates: int, held_weight: float) -> None:
        """Takes the step's inputs. `Binder.bind` must just have checked the gradients."""
        for counter in self._shared:
            counter.entry[...] = counter.tensor.item()
        for target, source in self._loads:
            target[:] = source
        _pack_progress(self._step, _FACTORS.size, held_weight, updates)
        if self.program.inputs.noise:
            keys = noise.keys(self._seeds, np.array([updates], np.int64))
            self.buffers.host[self._keys] = keys.astype("<i8", copy=False).view("<i4")
        if self._in_torch:
            temporaries = [None] * self.program.temporaries
            self.buffers.tensors = gradients + self._tensors[self._kept] + temporaries
            self.buffers.new_states = []

    def measure(self, scale: GradientScale, replicas: int, status: RankStatus | None) -> None:
        """Runs the commands before the first write.

        Native commands that directly precede it are left to `write`, so that all are one call.
        """
        if status is None:
            self._set_scale(scale, replicas)
        for step in self._measure:
            if not isinstance(step, Collective):
                step()
            elif status is not None:
                self._reduce(step, status)
                if step.first and (step.ranks == "stages") == (status.topology.stages.size > 1):
                    # Only now have all ranks told their weights.
                    self._set_scale(scale, replicas)
                    status.agree()

    def write(self, status: RankStatus | None) -> None:
        for step in self._write:
            if not isinstance(step, Collective):
                step()
            elif status is not None:
                self._reduce(step, status)
        # A write through a pointer is invisible to a pending backward pass and to autocast.
        if self._moving.tobytes() != self._moved[0]:
            self._list_moving()
        torch_private.increment_versions(self._moved[1])
        torch.clear_autocast_cache()
        self._finish()
        if status is not None:
            status.end(self._sequence(status))
            if self.program.outputs.failure.size:
                self._raise_failure(status)

    def outcome(self) -> list[float]:
        """See `Outputs.summary`. After this call, `squares` and `reports` may be read too."""
        return self._summary.tolist()  # type: ignore[no-any-return]

    @property
    def factors(self) -> tuple[float, float]:
        """`SCALE` and `CALL_WEIGHT`, once `measure` has run."""
        start = self.program.inputs.step.start
        return self.buffers.read(start), self.buffers.read(start + 1)

    def _set_scale(self, scale: GradientScale, replicas: int) -> None:
        if scale.weight is not None:
            scale.weight = float(scale.weight)
        _pack_factors(self._step, 0, *scale.factors(replicas))

    def _reduce(self, command: Collective, status: RankStatus) -> None:
        if not command.first:
            ranks = getattr(status.topology, command.ranks)
            exchange.all_reduce(ranks, self.buffers.values[command.message.range], command.op)
            return
        message = self.buffers.host[command.message.range]
        tell = status.tell_group if command.ranks == "group" else status.tell_stages
        message[...] = tell(message)

    def _sequence(self, status: RankStatus) -> int:
        """The key of the collectives that follow the first message, or 0 if there are none."""
        if not self.sends_more:
            return 0
        sending = self.buffers.may_all_hold(self.program.senders)
        return zlib.crc32(status.kind + self.program.messages + sending.tobytes()) + 1

    def _raise_failure(self, status: RankStatus) -> None:
        """The other ranks' hosts may learn of it only from the outcome."""
        error, position = self.buffers.error, self.program.outputs.failure.start
        if error is None and self.buffers.on_host[position] and self.buffers.host[position]:
            error = failures.elsewhere(self.buffers.host[position], status.topology.group)
        if error is not None:
            status.sends_more = False
            raise error

    def _finish(self) -> None:
        before = [float(counter.entry) for counter in self._shared] if self._shared else None
        for target, source in self._stores:
            target[:] = source
        if before:
            for (tensor, entry, adds_up), old in zip(self._shared, before, strict=True):
                if (new := float(entry)) != old:
                    tensor.add_(new - old) if adds_up else tensor.fill_(new)

    def _list_moving(self) -> None:
        moving = list(itertools.compress(self._weights, self._moving))
        shards = [dtensor.local(weight) for weight in moving if dtensor.is_distributed(weight)]
        self._moved = self._moving.tobytes(), moving + shards

    def _prepare(self) -> tuple[list[Step | Collective], list[Step | Collective]]:
        """The steps of `measure`, and those of `write`."""
        commands, first_write = self.program.commands, self.program.first_write
        native = backends.has_llvm()

        def is_native(command: Command) -> bool:
            return native and (isinstance(command, Scalars) or _is_sweep(command, "llvm"))

        # One native call does not need to be split, since no Python runs in the middle of it.
        while 0 < first_write < len(commands) and is_native(commands[first_write]):
            if not is_native(commands[first_write - 1]):
                break
            first_write -= 1

        def steps(part: Sequence[Command]) -> list[Step | Collective]:
            result: list[Step | Collective] = []
            for alike, group in itertools.groupby(part, is_native):
                result += (self._on_host if alike else self._steps)(list(group))
            return result

        return steps(commands[:first_write]), steps(commands[first_write:])

    def _on_host(self, commands: Sequence[Command]) -> list[Step]:
        """`Scalars` on the host's values, and CPU kernels."""
        work: list[Op | Sweep] = []
        for command in commands:
            work += command.ops if isinstance(command, Scalars) else [command]  # type: ignore[list-item]
        if backends.has_llvm():
            # Imported here, so that the torch back end works where llvmlite does not.
            from gradweld.runtime.execute.native import Stretch

            return [Stretch(work, self.buffers)]
        values = torch.from_numpy(self.buffers.host)
        return [eager.op(op, values) for op in work if isinstance(op, Op)]

    def _steps(self, commands: Sequence[Command]) -> list[Step | Collective]:
        steps: list[Step | Collective] = []
        for command in commands:
            if isinstance(command, Scalars):
                steps += self._on_host([command])
            elif isinstance(command, Collective):
                steps.append(command)
            elif isinstance(command, Sweep) and command.backend == "triton":
                steps.append(triton.TritonSweep(command, self.buffers))
            else:
                steps.append(self._in_plain_torch(command))
        return steps

    def _in_plain_torch(
        self, command: Sweep | Call | Store | Export | Copy | Rows | ShareWeights
    ) -> Step:
        self._in_torch = True
        buffers = self.buffers
        step: Step
        match command:
            case Sweep():
                step = TorchSweep(command, buffers, on_host=self.program.device is None)
            case Call():
                step = _runner_of(command)(command, buffers, self.params, self._blocks)
            case Store():
                step = Stores(command, buffers)
            case Export():
                step = partial(eager.export, command, buffers)
            case Copy():
                step = partial(eager.copy, command, buffers)
            case Rows():
                step = partial(rows.copy, command, buffers, self.params)
            case ShareWeights():
                step = weights.SharedWeights(command, buffers, self.params, self._blocks.group)
        return partial(_without_grad, step)


def _runner_of(command: Call) -> type[calls.Calls]:
    if command.has_owners:
        return OwnedCalls
    if command.call.joint:
        return JointCall
    return CallsTogether if command.call.together else calls.Calls


def _plain(array: Any) -> Any:
    """A view that is copied by `memcpy`. numpy's machinery is slow when it is out of the cache."""
    return memoryview(array)


def _is_sweep(command: Command, backend: str) -> bool:
    return isinstance(command, Sweep) and command.backend == backend


def _without_grad(step: Step) -> None:
    with torch.no_grad(), np.errstate(all="ignore"):
        step()
