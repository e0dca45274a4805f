"""Running a `Call` on several ranks: each matrix on its owner, which sends the results to the rest.

The parameters go in a few rounds. A round's arguments travel while the one before is computed, and
its results while the next is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from gradweld.distributed import exchange
from gradweld.distributed.exchange import Item
from gradweld.errors import RecipeError
from gradweld.execute import stacked
from gradweld.execute.buffers import Buffers
from gradweld.execute.calls import Calls
from gradweld.ir.call import View
from gradweld.params.blocks import Blocks
from gradweld.params.param import TrainedParam
from gradweld.params.placement import Placement
from gradweld.plan.passes import real_type
from gradweld.program.commands import Call, CallMember, ShapedStore
from gradweld.tensors import views

# However many matrices there are. More rounds overlap better, and take more collectives.
_ROUNDS = 3
# What each rank says of its work, in the last message.
_DONE, _REFUSED, _FAILED = range(3)

# A tensor that will arrive, and the function that takes it.
_Expected = tuple[Item, Callable[[torch.Tensor], None]]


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
        # During a run, on the owner: whole arguments by a member's place, and results by their own.
        self._given: dict[int, list[torch.Tensor]] = {}
        self._results: dict[int, torch.Tensor] = {}

    def __call__(self) -> None:
        if not self._blocks:
            self._find_blocks()
        members = self._taking_part()
        if not members:
            return
        try:
            self._run_rounds(members)
        finally:
            self._given, self._results = {}, {}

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
        error: Exception | None = None

        def run(own: Sequence[CallMember]) -> None:
            """After an error this rank goes on sending, or the others would wait for it."""
            nonlocal error
            try:
                if error is None:
                    self._run_all(own)
            except Exception as raised:
                error = raised

        receive, arrivals = self._send_arguments(rounds[0]), []
        run([member for member in members if member.place in self._local])
        for number, this in enumerate(rounds):
            receive()
            if number + 1 < len(rounds):
                receive = self._send_arguments(rounds[number + 1])
            run([member for member in this if member.owner == self._rank])
            arrivals += self._send_results(this, has_failed=error is not None)
            self._given, self._results = {}, {}
        state = _DONE if error is None else _REFUSED if isinstance(error, RecipeError) else _FAILED
        message = [torch.tensor(state, device="cpu")]
        incoming = [[Item((), torch.int64)] for _ in self._ranks]
        states = exchange.all_gather(self._group, message, incoming, self._device)
        for arrival in arrivals:
            arrival()
        self._raise_together([int(each) for (each,) in states()], error)

    def _raise_together(self, states: Sequence[int], own: Exception | None) -> None:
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
        incoming: list[list[Item]] = [[] for _ in self._ranks]
        places: list[list[torch.Tensor]] = [[] for _ in self._ranks]
        given: dict[int, list[torch.Tensor]] = {}
        sharded = [m for m in members if _is_sharded(m) and m.argument_types]
        for member in sharded:
            blocks, format = self._blocks[member.place], member.operands.format
            senders = _senders(blocks, member.owner)
            if self._rank in senders:
                outgoing[member.owner] += self._arguments(member)
            if member.owner != self._rank:
                continue
            new = partial(torch.empty, format.placement.shape, device=format.device)
            given[member.place] = wholes = [new(dtype=t) for t in member.argument_types]
            for rank in senders:
                incoming[rank] += [Item(blocks[rank].sizes, whole.dtype) for whole in wholes]
                places[rank] += [whole[blocks[rank].region] for whole in wholes]
        if not sharded:
            return lambda: None
        arrival = exchange.all_to_all(self._group, outgoing, incoming, self._device)

        def receive() -> None:
            for targets, parts in zip(places, arrival(), strict=True):
                for target, part in zip(targets, parts, strict=True):
                    target.copy_(part)
            self._given = given

        return receive

    def _send_results(
        self, members: Sequence[CallMember], has_failed: bool
    ) -> list[Callable[[], None]]:
        """Shards go each to its rank. Replicated results, and new state, go to all."""
        outgoing: list[list[torch.Tensor]] = [[] for _ in self._ranks]
        common: list[torch.Tensor] = []
        # What each owner sends here.
        shards: list[list[_Expected]] = [[] for _ in self._ranks]
        wholes: list[list[_Expected]] = [[] for _ in self._ranks]
        for member in members:
            format, is_own = member.operands.format, member.owner == self._rank
            if not is_own:
                pieces = views.pieces(*self._matrices(member))
                self._buffers.tensors[member.place] = [{} for _ in pieces]
            for (_, dtype), place in member.tensors:
                item = Item(format.placement.sizes, dtype or real_type(format.dtype))
                take = partial(self._put_part, member, place)
                (shards if _is_sharded(member) else wholes)[member.owner].append((item, take))
                if not is_own:
                    continue
                blank = partial(torch.empty, format.placement.shape, dtype=item.dtype)
                whole = blank() if has_failed else self._results[place]
                if not _is_sharded(member):
                    common.append(whole)
                    continue
                for message, block in zip(outgoing, self._blocks[member.place], strict=True):
                    message.append(whole[block.region])
            for store in member.stores:
                state = self._buffers.tensors[store.target]
                take = partial(self._take_state, member, store)
                wholes[member.owner].append((Item(tuple(state.shape), state.dtype), take))
                if is_own:
                    common.append(state if has_failed else self._new_state(member, store))

        def items(expected: Sequence[Sequence[_Expected]]) -> list[list[Item]]:
            return [[item for item, _ in each] for each in expected]

        arrivals = []
        if any(shards):
            arrival = exchange.all_to_all(self._group, outgoing, items(shards), self._device)
            arrivals.append(partial(_hand_out, arrival, shards))
        if any(wholes):
            arrival = exchange.all_gather(self._group, common, items(wholes), self._device)
            arrivals.append(partial(_hand_out, arrival, wholes))
        return list(arrivals)

    def _new_state(self, member: CallMember, store: ShapedStore) -> torch.Tensor:
        """The result for a store, laid out as the state is."""
        assert store.state.shaped is not None
        state = torch.empty_like(self._buffers.tensors[store.target])
        targets = views.unpack(store.state.shaped, member.operands.format.placement.shape, state)
        results = [each[store.result] for each in self._buffers.tensors[member.place]]
        pairs = zip(stacked.tensors_in(targets), stacked.tensors_in(results), strict=True)
        for target, result in pairs:
            target.copy_(result)
        return state

    def _take_state(self, member: CallMember, store: ShapedStore, state: torch.Tensor) -> None:
        assert store.state.shaped is not None
        format = member.operands.format
        if member.owner != self._rank:
            found = views.unpack(
                store.state.shaped, format.placement.shape, state.to(format.device)
            )
            for results, stacks in zip(self._buffers.tensors[member.place], found, strict=True):
                results[store.result] = stacks

    def _matrices(self, member: CallMember) -> tuple[View, tuple[int, ...]]:
        if member.place in self._local:
            return self._local[member.place], member.operands.format.placement.sizes
        return super()._matrices(member)

    def _tensors(self, member: CallMember) -> list[torch.Tensor]:
        if member.place in self._local or not _is_sharded(member):
            return self._arguments(member)
        return self._given.pop(member.place, [])

    def _put_whole(self, member: CallMember, place: int, whole: torch.Tensor) -> None:
        if member.place in self._local:
            self._put_part(member, place, whole)
        else:
            self._results[place] = whole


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


def _hand_out(
    arrival: exchange.Arrival,
    expected: Sequence[Sequence[_Expected]],
) -> None:
    for takers, tensors in zip(expected, arrival(), strict=True):
        for (_, take), tensor in zip(takers, tensors, strict=True):
            take(tensor)
