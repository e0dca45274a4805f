"""A step program: a flat list of commands over two arrays.

- The *values* are one fp64 vector. It holds every small number of a step: rates, counters, partial
  sums, norms, gates. A `Slot` is a range of it, and a *position* is one entry. A condition is 1
  or 0.
- The *tensors* are one list: each parameter's gradient, then the weights and the state, then
  temporaries. A *place* is an index into it.

Nothing in a program changes from step to step, not even with the set of parameters that have a
gradient: each parameter's work is behind a gate among the values.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from gradweld.compiler.ir import call as ir_call
from gradweld.compiler.ir.program import TracedState
from gradweld.compiler.lower.chunks import Walk
from gradweld.compiler.plan.kernel import Kernel
from gradweld.interop.tensors.layout import Strides
from gradweld.params.param import ParamFormat

Index = npt.NDArray[np.int64]
T = TypeVar("T")

# In place of "has a gradient": the backward pass has updated this parameter, so leave it alone.
ALREADY_UPDATED = -1
# The number of sums in the first message between stages. Any more follow in a second.
STAGE_SUMS = 10
# Replicas' gradients may differ this much, since some of torch's GPU kernels are not repeatable.
SAME_GRADIENTS = 1e-4


class Slot(NamedTuple):
    start: int
    size: int

    @property
    def range(self) -> slice:
        return slice(self.start, self.start + self.size)

    def positions(self, size: int | None = None) -> Index:
        """Each entry's position. A slot of one number stands for `size` equal ones."""
        if self.size == 1 and size is not None:
            return np.full(size, self.start)
        return np.arange(self.start, self.start + self.size)


class Op(NamedTuple):
    """One operation on the values.

    - An elementwise op of the IR, or `copy`, on `args`. Each has the size of `out`, or size 1.
    - `take`: `out[i] = values[sources[i]]`.
    - `sum`, `max`: `out[i]` reduces `values[sources[bounds[i] : bounds[i + 1]]]`, in that order.
    """

    name: str
    out: Slot
    args: tuple[Slot, ...] = ()
    sources: Index | None = None
    bounds: Index | None = None


class OperandPlaces(NamedTuple):
    """Where a kernel that runs in torch finds one parameter's operands."""

    # The parameter's place among the gradients.
    number: int
    format: ParamFormat
    # The position of the condition that the parameter takes part in this step.
    active: int
    # The place of each stream.
    places: Sequence[int]
    # The first position of its scalars, of each unit operand, and of each reduction's result.
    scalars: int
    units: Sequence[int]
    results: Sequence[int]


class Scalars(NamedTuple):
    """Computes small values, such as bias corrections, the clip factor and the gates."""

    ops: Sequence[Op]


class Sweep(NamedTuple):
    """Runs one kernel over many tensors."""

    kernel: Kernel
    backend: str
    device: torch.device
    # For a compiled back end, the table of chunks. Its `Walk.addresses` hold positions.
    walk: Walk | None = None
    table: Index | None = None
    # The values that the table points to: operands, and partial results.
    reads: Sequence[Slot] = ()
    writes: Sequence[Slot] = ()
    # For the torch back end, the parameters, and whether they may be joined into one vector.
    members: Sequence[OperandPlaces] = ()
    joins: bool = False


class ArgumentSource(NamedTuple):
    """Where a call finds one argument.

    - `number`: at this position among the values.
    - `tensor`: this result of the member's kernel.
    - `state`: at this place, with the `TracedState` in `detail`.
    - `result`: at the place of an earlier call, whose result number `detail` it is.
    """

    kind: Literal["number", "tensor", "state", "result"]
    at: int
    detail: Any = None


class ShapedStore(NamedTuple):
    """The place of state with a shape of its own, and the number of the result that it takes."""

    state: TracedState
    target: int
    result: int


class CallMember(NamedTuple):
    operands: OperandPlaces
    # Computes the arguments that have the parameter's shape.
    kernel: Kernel
    gate: int
    sources: Sequence[ArgumentSource]
    # See `ir.call.TracedCall`. The members of a joint call may differ in their constants.
    arguments: tuple[Any, ...]
    # The results with the numbers in `kept` stay at this place, for later calls.
    place: int
    kept: frozenset[int]
    # The results that kernels read, each with the place for this rank's part of it.
    tensors: Sequence[tuple[ir_call.CallResult, int]]
    stores: Sequence[ShapedStore]
    # What runs the kernel. A compiled one stores the arguments, and has no results.
    backend: str = "torch"
    # The rank of the group that runs the function, if `Call.has_owners`.
    owner: int = 0
    # A shard that holds whole matrices may run it on those, since no other rank needs the results.
    may_split: bool = False

    @property
    def argument_types(self) -> list[torch.dtype]:
        """The dtypes of the arguments that the kernel computes."""
        kernel = self.kernel
        types = {"real": kernel.real, "bool": torch.bool, "bits": torch.int32}
        computed = [*kernel.results, *(value for _, value in kernel.stores)]
        return [types[kernel.code[value].kind] for value in computed]


class Call(NamedTuple):
    """Runs a torch function on the whole matrices of some parameters."""

    call: ir_call.TracedCall
    members: Sequence[CallMember]
    # Without owners, every rank does all the work.
    has_owners: bool = False
    # If any call of the program has owners, the position of the number that says one has failed.
    failure: int | None = None


class Store(NamedTuple):
    """Writes the results of calls to state that has a shape of its own."""

    # By the place of a parameter's call, the position of the condition that it is written.
    gates: Mapping[int, int]


class Export(NamedTuple):
    """Computes tensors for the caller, such as the averaged weights."""

    names: Sequence[Any]
    kernel: Kernel
    members: Sequence[OperandPlaces]
    gates: Sequence[int]


class Collective(NamedTuple):
    """One all-reduce of a slot, in place."""

    ranks: Literal["group", "stages"]
    op: Literal["sum", "max"]
    message: Slot
    # The step's first message to these ranks also carries each one's status.
    first: bool = False


class Copy(NamedTuple):
    """Copies tensors, given by their places, to other places, or to or from the values."""

    sources: Sequence[int] | Slot
    targets: Sequence[int] | Slot
    # For each tensor, the position of the condition that it takes part in this step.
    active: Sequence[int]
    # If given, each target is a new temporary with these strides.
    strides: Sequence[Strides] = ()


class Rows(NamedTuple):
    """Copies the rows that one parameter's sparse gradient lists to temporaries, or back."""

    # The parameter's place among the gradients.
    number: int
    # The rows of each temporary.
    size: int
    # Pairs of places: a whole tensor, and the temporary for its rows.
    places: Sequence[tuple[int, int]]
    # The position of the condition that the copy is needed in this step.
    condition: int
    writes_back: bool


class ShareWeights(NamedTuple):
    """Gives all ranks the rows that each has updated of these replicated weights."""

    numbers: Sequence[int]
    # For each weight, the position of the condition that it takes part in this step.
    active: Sequence[int]
    # The position of the condition that all ranks are making the step, if the host may not know.
    agreed: int | None


Command = Scalars | Sweep | Call | Store | Export | Collective | Copy | Rows | ShareWeights


def is_sharded(member: CallMember) -> bool:
    return member.operands.format.placement.parts > 1


def gathers(command: Command) -> bool:
    """Whether the command gathers whole tensors on all ranks, and only if their gates are open."""
    if isinstance(command, Call):
        return not command.has_owners and any(map(is_sharded, command.members))
    return isinstance(command, Export) and any(
        member.format.placement.parts > 1 for member in command.members
    )


def sends_more(command: Command) -> bool:
    """Whether the command may take a collective other than a step's first message."""
    is_later = isinstance(command, Collective) and not command.first
    return is_later or isinstance(command, ShareWeights) or gathers(command)


class StatusRow(NamedTuple, Generic[T]):
    """What each rank tells the group in a step's first message."""

    weight: T
    declared: T
    # These five are `GradientScale`'s.
    arrived: T
    scaled: T
    needs_weight: T
    is_local: T
    overflowed: T
    fault: T
    # A checksum of all that the ranks must have alike, and one of their replicated gradients.
    match: T
    checksum: T
    # DDP's last forward pass was one whose backward pass does not synchronise.
    was_local: T
    # Unless 0, the key of the collectives that the rank sends next without waiting for an answer.
    sequence: T


class StatusInputs(NamedTuple, Generic[T]):
    """What else a device needs, to find the step's factors from the ranks' rows."""

    rank: T
    replicas: T
    factor: T
    # The row's checksum is given, and does not follow from the sums of squares.
    has_checksum: T


class Inputs(NamedTuple):
    """The values that the caller writes before each run."""

    # `SCALE`, `CALL_WEIGHT`, the weight to report, `HELD_WEIGHT` and `UPDATES`.
    step: Slot
    arguments: Slot
    # For each parameter: 1 or 0, or `ALREADY_UPDATED`.
    has_gradient: Slot
    # A row for each key, with an entry for each parameter.
    counters: Slot
    # If a device judges the first message, this rank's `StatusRow` and `StatusInputs`. Else empty.
    status: Slot
    # For each lane of noise, two keys for each parameter.
    noise: dict[int, Slot]


class Outputs(NamedTuple):
    """The values that the caller reads after a run. Each slot but `moving` is in `everything`."""

    everything: Slot
    # Seven numbers: the true gradient's squared norm; the weight to report; `CALL_WEIGHT`; how many
    # parameters took part without an accumulator; how many with one; which skip fired, counted
    # from 1; not 0 if anything was written.
    summary: Slot
    counters: Slot
    # For each parameter: its gradient's sum of squares, and each figure that a transform reports.
    squares: Slot
    reports: dict[Any, Slot]
    # For each parameter, whether its weight was written. Where the values stay on a device, the
    # host does not wait to learn of a skip, and this is whether it took part.
    moving: Slot
    # If a device judges the first message, the `StatusRow`s of the ranks' least and greatest
    # entries, both with the mean weight. Else empty.
    status: Slot
    # If calls have owners, `Call.failure` as all ranks have it. Else empty.
    failure: Slot


@dataclass(frozen=True, eq=False)
class StepProgram:
    commands: list[Command]
    # No command before this one changes a weight or any state.
    first_write: int
    # The values before the first run, with the constants in place.
    values: npt.NDArray[np.float64]
    inputs: Inputs
    outputs: Outputs
    temporaries: int
    # The device on which the values stay, so that the host need not wait. None for the host.
    device: torch.device | None
    measures_norm: bool
    # The parameters that every rank holds whole.
    replicated: list[int]
    # Tells apart programs whose collectives would not match.
    messages: bytes
    # The positions of the conditions that decide which of its collectives a step sends.
    senders: Index
