"""Dividing a program's small ops between the host and a device.

The host computes what follows from its own inputs, such as bias corrections. The device computes
the rest, in as few launches as the sweeps between them allow.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from gradweld.runtime.program.commands import (
    Collective,
    Command,
    Copy,
    Index,
    Op,
    Scalars,
    Slot,
    StepProgram,
    Sweep,
)

Mask = npt.NDArray[np.bool_]


class Split(NamedTuple):
    # The host's ops, which come before all commands.
    early: list[Op]
    # The commands before the first write, and the rest. The very first is a `Scalars`.
    measure: list[Command]
    write: list[Command]
    # For each value, whether the host knows it.
    on_host: Mask
    # The positions of the host's values that may change from step to step.
    sent: Index


def split(program: StepProgram, unknown: Index) -> Split:
    """`unknown` has the positions of the inputs that only the device has."""
    on_host = np.ones(len(program.values), bool)
    on_host[unknown] = on_host[program.outputs.everything.range] = False
    for command in program.commands:
        for slot in _written_by(command):
            on_host[slot.range] = False
    varying, inputs = np.zeros_like(on_host), program.inputs
    for slot in (*inputs[:-1], *inputs.noise.values()):
        varying[slot.range] = True

    early, last = list[Op](), list[Op]()
    parts: tuple[list[Command], list[Command]] = [Scalars(last)], []
    # The values written since the last `Scalars`. An op that reads none of them joins it.
    later = np.zeros_like(on_host)
    for number, command in enumerate(program.commands):
        part = parts[number >= program.first_write]
        if not isinstance(command, Scalars):
            part.append(command)
            for slot in _written_by(command):
                later[slot.range] = True
            continue
        for op in command.ops:
            if on_host[op.out.range].all() and all(each.all() for each in _read(op, on_host)):
                early.append(op)
                varying[op.out.range] = True
                continue
            on_host[op.out.range] = False
            if reads_any(op, later):
                last, later[:] = [], False
                part.append(Scalars(last))
            last.append(op)
    return Split(early, *parts, on_host, np.flatnonzero(on_host & varying))


def reads_any(op: Op, marked: Mask) -> bool:
    return any(each.any() for each in _read(op, marked))


def _read(op: Op, mask: Mask) -> Iterator[Mask]:
    if op.sources is not None:
        yield mask[op.sources]
    yield from (mask[arg.range] for arg in op.args)


def _written_by(command: Command) -> Sequence[Slot]:
    if isinstance(command, Collective):
        return [command.message]
    if isinstance(command, Copy) and isinstance(command.targets, Slot):
        return [command.targets]
    return command.writes if isinstance(command, Sweep) else ()
