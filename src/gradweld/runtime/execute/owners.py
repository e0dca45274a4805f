"""Running a `Call` on several ranks: each matrix on its owner, which sends the results to the rest.

A large call goes in a few rounds. A round's inputs travel while the one before is computed, and its
outputs while the next is.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from gradweld.compiler import views
from gradweld.compiler.ir.call import View
from gradweld.params.placement import Placement
from gradweld.runtime.execute import failures, stacks
from gradweld.runtime.execute.calls import Calls, Tensors
from gradweld.runtime.execute.messages import Messages, Transfer, by_block, by_count
from gradweld.runtime.execute.stacks import Labelled, Stack
from gradweld.runtime.program.commands import CallMember, is_sharded

# A rank holds this many elements of an argument in one round, or else a third of all that it owns.
# More rounds take less memory and overlap better, but take more launches and collectives.
_ELEMENTS, _MOST_ROUNDS = 2**24, 3


class _Parcel(NamedTuple):
    """Members that are sharded alike, in the order of their owners."""

    # All of them, and those that this rank owns.
    stacks: list[Stack]
    own: list[Stack]
    # How many each rank owns.
    counts: list[int]


class _Round(NamedTuple):
    parcels: list[_Parcel]
    inputs: Messages
    outputs: Messages


class OwnedCalls(Calls):
    def __call__(self) -> None:
        if (plan := self._planner.plan(self._plan)) is None:
            return
        local, rounds = plan
        inputs, outputs = map(self._send_inputs, rounds), []
        receive = next(inputs, list)
        for stack in local:
            self._put(stack, self._run_or_blank(stack, None))
        for this in rounds:
            wholes, receive = receive(), next(inputs, list)
            outputs.append(this.outputs.start(self._run_round(this, wholes)))
        for this, receive in zip(rounds, outputs, strict=True):
            parts = iter(receive())
            for parcel in this.parcels:
                own = list(itertools.islice(parts, len(parcel.stacks[0].outputs)))
                for stack, each in zip(parcel.stacks, _divided(own, parcel.stacks), strict=True):
                    self._put(stack, each)

    def _send_inputs(self, this: _Round) -> Callable[[], Tensors]:
        sharded = (each.stacks for each in this.parcels if is_sharded(each.stacks[0].first))
        return this.inputs.start(
            [x for each in sharded for x in _joined([*map(self._parts, each)])]
        )

    def _run_round(self, this: _Round, wholes: Tensors) -> Tensors:
        """The outputs of this rank's members. It empties `wholes`, to free them as it goes."""
        outputs = []
        for parcel in this.parcels:
            like, inputs = parcel.stacks[0], list[Tensors | None]([None] * len(parcel.own))
            if is_sharded(like.first):
                inputs = [*_divided([wholes.pop(0) for _ in like.inputs], parcel.own)]
            found = list(map(self._run_or_blank, parcel.own, inputs))
            outputs += _joined(found) if found else _blank(like, 0)
        return outputs

    def _run_or_blank(self, stack: Stack, inputs: Tensors | None) -> Tensors:
        """After an error this rank goes on sending, or the others would wait for it."""
        assert self._failure is not None
        if self._buffers.error is None:
            try:
                return self._run(stack, self._parts(stack) if inputs is None else inputs)
            except BaseException as error:
                failures.note(error, self._buffers, self._failure, self._group)
        return _blank(stack, stack.count)

    def _plan(self, members: Labelled) -> tuple[list[Stack], list[_Round]]:
        """The stacks that this rank runs on its own blocks, and the rounds of the others."""
        local: dict[View | None, list[tuple[CallMember, int]]] = {}
        for member, label in members:
            local.setdefault(self._local_view(member), []).append((member, label))
        rounds = _in_rounds(local.pop(None, []))
        return [
            Stack(each, self._params, view, is_local=True)
            for view, own in local.items()
            for each in stacks.alike(own)
            if view is not None
        ], list(map(self._round, rounds))

    def _local_view(self, member: CallMember) -> View | None:
        """The view of this rank's block, if no rank needs another's."""
        view, blocks = self._call.view, self._blocks[member.place]
        if 0 in blocks[0].shape:
            return view
        if not (member.may_split and is_sharded(member)):
            return None
        is_whole = all(views.within(view, each.shape, each.region) for each in blocks)
        own = blocks[self._group.rank]
        return views.within(view, own.shape, own.region) if is_whole else None

    def _round(self, members: Labelled) -> _Round:
        # All ranks must form the same parcels, so nothing that is one rank's own may count.
        alike: dict[Hashable, list[tuple[CallMember, int]]] = {}
        for member, label in members:
            key = self._blocks[member.place], member.operands.format.dtype
            alike.setdefault(key, []).append((member, label))
        parcels = list(map(self._parcel, alike.values()))
        inputs = [t for each in parcels for t in self._to_owners(each)]
        outputs = [t for each in parcels for t in self._from_owners(each)]
        device = parcels[0].stacks[0].format.device
        return _Round(parcels, *(Messages(self._group, t, device) for t in (inputs, outputs)))

    def _parcel(self, members: Labelled) -> _Parcel:
        members, counts = sorted(members, key=lambda each: each[0].owner), [0] * self._group.size
        for member, _ in members:
            counts[member.owner] += 1
        own = (each for each in members if each[0].owner == self._group.rank)
        runs = itertools.groupby(own, lambda each: (stacks.form(each[0]), each[1]))
        parts = [part for _, run in runs for part in stacks.within_limit([m for m, _ in run])]
        everyone = itertools.groupby((member for member, _ in members), stacks.form)
        return _Parcel(
            [Stack(list(run), self._params, self._call.view) for _, run in everyone],
            [Stack(part, self._params, self._call.view) for part in parts],
            counts,
        )

    def _to_owners(self, parcel: _Parcel) -> list[Transfer]:
        like, rank, transfers = parcel.stacks[0], self._group.rank, []
        for operand in like.inputs if is_sharded(like.first) else ():
            blocks = self._blocks_of(like, operand)
            owners = (owner for owner, count in enumerate(parcel.counts) if count)
            served = {owner for owner in owners if rank in _senders(blocks, owner)}
            sent = by_count(parcel.counts, operand.placement.sizes).only(served)
            received = by_block(parcel.counts[rank], blocks).only(_senders(blocks, rank))
            transfers.append(Transfer(operand.dtype, sent, received))
        return transfers

    def _from_owners(self, parcel: _Parcel) -> list[Transfer]:
        """Shards go each to its rank, and what is replicated goes to all."""
        like, count, transfers = parcel.stacks[0], parcel.counts[self._group.rank], []
        for operand in like.outputs:
            sent = by_count([count], operand.placement.shape)
            if is_sharded(like.first):
                sent = by_block(count, self._blocks_of(like, operand))
            received = by_count(parcel.counts, operand.placement.sizes)
            transfers.append(Transfer(operand.dtype, sent, received))
        return transfers


def _senders(blocks: Sequence[Placement], owner: int) -> set[int]:
    """One rank for each different block: of those that hold it, the nearest to the owner."""
    farthest_first = sorted(range(len(blocks)), key=lambda rank: -abs(rank - owner))
    return set({blocks[rank]: rank for rank in farthest_first}.values())


def _in_rounds(members: Labelled) -> list[Labelled]:
    """Each round has an equal share of every rank's members, with equal shapes side by side."""
    by_owner: dict[int, list[tuple[CallMember, int]]] = {}
    for each in sorted(members, key=lambda each: each[0].operands.format.placement.shape):
        by_owner.setdefault(each[0].owner, []).append(each)
    needed = (
        min(len(own), -(-sum(stacks.largest(member) for member, _ in own) // _ELEMENTS))
        for own in by_owner.values()
    )
    count = min(max(needed, default=0), _MOST_ROUNDS)
    rounds: list[list[tuple[CallMember, int]]] = [[] for _ in range(count)]
    for own in by_owner.values():
        for number, each in enumerate(own):
            rounds[number * count // len(own)].append(each)
    return list(rounds)


def _joined(parts: Sequence[Tensors]) -> Tensors:
    """Several stacks' tensors as those of one."""
    if len(parts) == 1:
        return parts[0]
    return [torch.cat([x.to(each[0].device) for x in each]) for each in zip(*parts, strict=True)]


def _divided(tensors: Tensors, parts: Sequence[Stack]) -> list[Tensors]:
    split = [tensor.split_with_sizes([stack.count for stack in parts]) for tensor in tensors]
    return [[each[n].to(stack.format.device) for each in split] for n, stack in enumerate(parts)]


def _blank(stack: Stack, count: int) -> Tensors:
    shapes = (each.placement.shape if each.state else stack.shape for each in stack.outputs)
    return [
        torch.zeros(count, *shape, dtype=each.dtype, device=stack.format.device)
        for shape, each in zip(shapes, stack.outputs, strict=True)
    ]
