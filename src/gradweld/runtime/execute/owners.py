"""Running a `Call` on several ranks: each matrix on its owner, which sends the results to the rest.

The parameters go in a few rounds. A round's arguments travel while the one before is computed, and
its results while the next is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from gradweld.compiler import views
from gradweld.compiler.ir.call import View
from gradweld.compiler.plan.passes import real_type
from gradweld.errors import RecipeError
from gradweld.interop.distributed import exchange
from gradweld.interop.distributed.exchange import TensorHeader
from gradweld.params.blocks import Blocks
from gradweld.params.param import TrainedParam
from gradweld.params.placement import Placement
from gradweld.runtime.execute import arguments
from gradweld.runtime.execute.buffers import Buffers, NewState
from gradweld.runtime.execute.calls import Calls
from gradweld.runtime.execute.stacks import Stack
from gradweld.runtime.program.commands import Call, CallMember

# However many matrices there are. More rounds overlap better, and take more collectives.
_ROUNDS = 3
# What each rank says of its work, in the last message.
_DONE, _REFUSED, _FAILED = range(3)

_Take = Callable[[torch.Tensor], object]
# A tensor that will arrive, and the function that takes it.
_Expected = tuple[TensorHeader, _Take]


class OwnedCalls(Calls):
    def __init__(
        self, command: Call, buffers: Buffers, params: Sequence[TrainedParam], blocks: Blocks
    ) -> None:
        super().__init__(command, buffers, params)
        self._ask = partial(blocks.of, [params[m.operands.number] for m in command.members])
        (self._group,), self._rank = blocks.group.axes, blocks.group.rank
        self._ranks = range(blocks.group.size)
        self._device = blocks.group.device_for(command.members[0].operands.format.device)
        # By a member's place: its block on each rank, and if that holds whole matrices, their view.
        self._blocks: dict[int, Sequence[Placement]] = {}
        self._local: dict[int, View] = {}
        # During a run, on the owner: whole arguments, by a member's place and their number or
        # their key in the state, and whole results, by their own place.
        self._received: dict[tuple[int, int | str], torch.Tensor] = {}
        self._results: dict[int, torch.Tensor] = {}

    def __call__(self) -> None:
        if not self._blocks:
            self._find_blocks()
        members = self._planner.taking_part()
        if not members:
            return
        try:
            self._run_rounds(members)
        finally:
            self._received, self._results = {}, {}

    def _find_blocks(self) -> None:
        for member, blocks in zip(self._members, self._ask(), strict=True):
            self._blocks[member.place] = blocks
            found = [views.within(self._call.view, block.shape, block.region) for block in blocks]
            is_whole = member.may_split and blocks[0].parts > 1 and None not in found
            if is_whole or 0 in blocks[0].shape:
                self._local[member.place] = found[self._rank] or self._call.view

    def _run_rounds(self, members: Sequence[CallMember]) -> None:
        sent = [member for member in members if member.place not in self._local]
        rounds = _in_rounds(sent, len(self._ranks))
        error: BaseException | None = None

        def run(own: Sequence[CallMember]) -> None:
            """After an error this rank goes on sending, or the others would wait for it."""
            nonlocal error
            try:
                if error is None:
                    self._run_all(own)
            except BaseException as raised:
                error = raised

        receive, arrivals = self._send_arguments(rounds[0]), []
        run([member for member in members if member.place in self._local])
        for number, this in enumerate(rounds):
            receive()
            if number + 1 < len(rounds):
                receive = self._send_arguments(rounds[number + 1])
            run([member for member in this if member.owner == self._rank])
            arrivals += self._send_results(this, has_failed=error is not None)
            self._received, self._results = {}, {}
        state = _DONE if error is None else _REFUSED if isinstance(error, RecipeError) else _FAILED
        message = [torch.tensor(state, device="cpu")]
        incoming = [[TensorHeader((), torch.int64)] for _ in self._ranks]
        states = exchange.all_gather(self._group, message, incoming, self._device)
        for arrival in arrivals:
            arrival()
        self._raise_together([int(each) for (each,) in states()], error)

    def _raise_together(self, states: Sequence[int], own: BaseException | None) -> None:
        """All raise a `RecipeError`, or all another error, since the two end a step differently."""
        if (worst := max(states)) == _DONE:
            return
        if own is not None and states[self._rank] == worst:
            raise own
        kind = RecipeError if worst == _REFUSED else RuntimeError
        raise kind(
            f"the call of {self._call.name} failed on rank {states.index(worst)} of the group, "
            "whose own error says why. Nothing was written"
        ) from own

    def _send_arguments(self, members: Sequence[CallMember]) -> Callable[[], None]:
        """Starts sending shards to their owners. The result waits, and joins this rank's."""
        outgoing: list[list[torch.Tensor]] = [[] for _ in self._ranks]
        expected: list[list[_Expected]] = [[] for _ in self._ranks]
        given: dict[tuple[int, int | str], torch.Tensor] = {}
        is_needed = False
        for member in filter(_is_sharded, members):
            format, blocks = member.operands.format, self._blocks[member.place]
            computed = enumerate(member.argument_types)
            states = {s.detail.key: s.at for s in member.sources if s.kind == "state"}
            wanted: list[tuple[int | str, torch.dtype, Sequence[Placement]]] = [
                *((number, dtype, blocks) for number, dtype in computed),
                *(
                    (key, format.specs[key].dtype, self._state_blocks(member, key))
                    for key in states
                ),
            ]
            is_needed |= bool(wanted)
            if self._rank in _senders(blocks, member.owner):
                outgoing[member.owner] += (
                    x[0] for x in arguments.compute(self._alone(member), self._buffers)
                )
            outgoing[member.owner] += [self._buffers.tensors[place] for place in states.values()]
            if member.owner != self._rank:
                continue
            for name, dtype, parts in wanted:
                whole = torch.empty(parts[0].shape, dtype=dtype, device=format.device)
                given[member.place, name] = whole
                for rank in self._ranks if name in states else _senders(parts, member.owner):
                    target = whole[parts[rank].region]
                    expected[rank].append((TensorHeader(parts[rank].sizes, dtype), target.copy_))
        if not is_needed:
            return lambda: None
        arrival = exchange.all_to_all(self._group, outgoing, _items(expected), self._device)

        def receive() -> None:
            _hand_out(arrival, expected)
            self._received = given

        return receive

    def _send_results(
        self, members: Sequence[CallMember], has_failed: bool
    ) -> list[Callable[[], None]]:
        """Shards go each to its rank, and what is replicated goes to all."""
        outgoing: list[list[torch.Tensor]] = [[] for _ in self._ranks]
        common: list[torch.Tensor] = []
        # What each owner sends here.
        shards: list[list[_Expected]] = [[] for _ in self._ranks]
        wholes: list[list[_Expected]] = [[] for _ in self._ranks]
        for member in members:
            for place, dtype, blocks, take in self._outputs(member):
                expected = TensorHeader(blocks[self._rank].sizes, dtype), take
                (shards if _is_sharded(member) else wholes)[member.owner].append(expected)
                if member.owner != self._rank:
                    continue
                blank = partial(torch.empty, blocks[0].shape, dtype=dtype)
                whole = blank() if has_failed else self._results[place]
                if _is_sharded(member):
                    for message, block in zip(outgoing, blocks, strict=True):
                        message.append(whole[block.region])
                else:
                    common.append(whole)
        arrivals: list[Callable[[], None]] = []
        if any(shards):
            arrival = exchange.all_to_all(self._group, outgoing, _items(shards), self._device)
            arrivals.append(partial(_hand_out, arrival, shards))
        if any(wholes):
            arrival = exchange.all_gather(self._group, common, _items(wholes), self._device)
            arrivals.append(partial(_hand_out, arrival, wholes))
        return arrivals

    def _outputs(
        self, member: CallMember
    ) -> Iterator[tuple[int, torch.dtype, Sequence[Placement], _Take]]:
        """The place, the type and the blocks of each result that leaves the owner."""
        format = member.operands.format
        for (_, dtype), place in member.tensors:
            take = partial(self._take_part, member, place)
            yield place, dtype or real_type(format.dtype), self._blocks[member.place], take
        for state, target, _ in member.stores:
            take = partial(self._take_state, member, target)
            yield target, format.specs[state.key].dtype, self._state_blocks(member, state.key), take

    def _take_part(self, member: CallMember, place: int, part: torch.Tensor) -> None:
        self._put_parts(member.operands.format, [place], part[None])

    def _take_state(self, member: CallMember, target: int, part: torch.Tensor) -> None:
        values = part[None].to(member.operands.format.device)
        self._buffers.new_states.append(NewState([target], [member.place], values))

    def _state_blocks(self, member: CallMember, key: str) -> Sequence[Placement]:
        own = member.operands.format.specs[key].placement
        if own.parts == 1:
            return [own] * len(self._ranks)
        return [Placement.rows(own.shape, rank, own.parts, own.counted) for rank in self._ranks]

    def _matrices(self, member: CallMember) -> tuple[View, tuple[int, ...]]:
        if member.place in self._local:
            return self._local[member.place], member.operands.format.placement.sizes
        return super()._matrices(member)

    def _tensors(self, stack: Stack) -> list[torch.Tensor]:
        if stack.first.place in self._local or not _is_sharded(stack.first):
            return arguments.compute(stack, self._buffers)
        numbers = range(len(stack.first.argument_types))
        return [torch.stack([self._received[p, n] for p in stack.places]) for n in numbers]

    def _states(self, stack: Stack, key: str, places: Sequence[int]) -> list[torch.Tensor]:
        if _is_sharded(stack.first):
            return [self._received[place, key] for place in stack.places]
        return super()._states(stack, key, places)

    def _put_state(self, stack: Stack, number: int, state: torch.Tensor) -> None:
        self._results.update(zip(stack.targets[number], state, strict=True))

    def _put_whole(self, stack: Stack, places: list[int], whole: torch.Tensor) -> None:
        if stack.first.place in self._local:
            self._put_parts(stack.format, places, whole)
        else:
            self._results.update(zip(places, whole, strict=True))


def _is_sharded(member: CallMember) -> bool:
    return member.operands.format.placement.parts > 1


def _senders(blocks: Sequence[Placement], owner: int) -> list[int]:
    """One rank for each different block: of those that hold it, the nearest to the owner."""
    farthest_first = sorted(range(len(blocks)), key=lambda rank: -abs(rank - owner))
    return list({blocks[rank]: rank for rank in farthest_first}.values())


def _in_rounds(members: Sequence[CallMember], ranks: int) -> list[list[CallMember]]:
    """Each round has an equal share of every rank's members, with equal shapes side by side."""
    by_owner: list[list[CallMember]] = [[] for _ in range(ranks)]
    for member in sorted(members, key=lambda member: member.operands.format.placement.shape):
        by_owner[member.owner].append(member)
    count = min(_ROUNDS, max(map(len, by_owner))) or 1
    rounds: list[list[CallMember]] = [[] for _ in range(count)]
    for own in by_owner:
        for i, member in enumerate(own):
            rounds[i * count // len(own)].append(member)
    return rounds


def _items(expected: Sequence[Sequence[_Expected]]) -> list[list[TensorHeader]]:
    return [[item for item, _ in each] for each in expected]


def _hand_out(
    arrival: exchange.Arrival,
    expected: Sequence[Sequence[_Expected]],
) -> None:
    for takers, tensors in zip(expected, arrival(), strict=True):
        for (_, take), tensor in zip(takers, tensors, strict=True):
            take(tensor)
