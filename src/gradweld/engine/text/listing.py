"""The commands of a step program, one to a line."""

from __future__ import annotations

from gradweld.compiler.lower import chunks
from gradweld.compiler.trace.frame import Variant
from gradweld.engine.step import Engine
from gradweld.runtime.program.commands import (
    Call,
    Collective,
    Command,
    Export,
    Rows,
    Scalars,
    ShareWeights,
    Store,
    Sweep,
)


def listing(engine: Engine) -> str:
    """For a usual step: one that is not only accumulated, and has no periodic work."""
    table, traced = engine.table, engine.store.traces.of(Variant())
    program = engine.executors.program(table.params, traced, table.settings.backend)
    lines = (f"  {type(command).__name__:<10} {_describe(command)}" for command in program.commands)
    return "\n".join([f"Program: {_count(len(program.commands), 'command')}", *lines])


def _describe(command: Command) -> str:
    match command:
        case Scalars(ops):
            return _count(len(ops), "op")
        case Sweep(kernel, backend, table=table):
            verb = "writes" if kernel.stores else "measures"
            if table is None:
                return f"{verb} {_count(len(command.members), 'tensor')} in torch"
            elements = int(table[:, chunks.LINES] @ table[:, chunks.LENGTH])
            return (
                f"{verb} {_count(elements, 'element')} in {_count(len(table), 'chunk')}, {backend}"
            )
        case Call(call, members, has_owners):
            owners = f", shared by {_count(len({m.owner for m in members}), 'rank')}" * has_owners
            return f"{call.name} on {_count(len(members), 'tensor')}{owners}"
        case Export(members=members) | ShareWeights(numbers=members):
            return _count(len(members), "tensor")
        case Store(gates):
            return _count(len(gates), "tensor")
        case Collective(ranks, op, message):
            return f"{op} of {_count(message.size, 'number')} over the {ranks}"
        case Rows(places=pairs, writes_back=writes_back):
            return f"{'writes back' if writes_back else 'copies'} the rows of {len(pairs)} tensors"
        case _:
            places = command.targets if isinstance(command.targets, list) else command.sources
            return _count(len(places), "tensor")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
