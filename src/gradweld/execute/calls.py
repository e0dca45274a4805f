"""Running torch functions on whole matrices, with those of one shape as one batch.

An argument or a result is a stack with an entry for each matrix of a piece, a list of such stacks,
or a number.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gradweld.errors import RecipeError
from gradweld.execute import eager
from gradweld.execute.buffers import Buffers
from gradweld.ir.call import Argument, Task
from gradweld.lower import reference
from gradweld.params.param import TrainedParam
from gradweld.plan.passes import real_type
from gradweld.program.commands import Call, CallMember, Store
from gradweld.tensors import dtensor, layout, views

# The most elements in one argument of a batch, unless a single matrix has more. This bounds a
# call's scratch memory. A CPU is faster with a batch that stays in its cache.
_ON_CPU, _ON_DEVICE = 2**21, 2**26


class _Job(NamedTuple):
    """One piece of one parameter."""

    name: str
    piece: views.Piece
    arguments: list[Any]


class Calls:
    def __init__(self, command: Call, buffers: Buffers, params: Sequence[TrainedParam]) -> None:
        self._call, self._members = command
        self._buffers = buffers
        self._params = params
        # False once the function has turned out not to work under `torch.vmap`.
        self._can_map = True

    def __call__(self) -> None:
        may_hold = self._buffers.may_hold
        members = [m for m in self._members if may_hold(m.operands.active) and may_hold(m.gate)]
        if self._call.joint:
            self._run_jointly(members)
            return
        alike: dict[Hashable, list[CallMember]] = {}
        for member in members:
            format = member.operands.format
            numbers = [self._buffers.read(s.at) for s in member.sources if s.kind == "number"]
            key = format.placement.shape, real_type(format.dtype), format.device, *numbers
            alike.setdefault(key, []).append(member)
        for each in alike.values():
            device = each[0].operands.format.device
            count = max(1, _limit(device) // max(self._largest(each[0]), 1))
            with torch.autocast(device.type, enabled=False):
                for start in range(0, len(each), count):
                    self._run(each[start : start + count])

    def _largest(self, member: CallMember) -> int:
        states = (self._buffers.tensors[s.at] for s in member.sources if s.kind == "state")
        return max([self._params[member.operands.number].tensor.numel(), *map(torch.numel, states)])

    def _run(self, members: Sequence[CallMember]) -> None:
        """For parameters of one shape, which have the same numbers among their arguments."""
        if 0 in members[0].operands.format.placement.shape:
            for member in members:
                self._keep_nothing(member)
            return
        jobs = [self._jobs(member) for member in members]
        by_piece = [self._batch(alike) for alike in zip(*jobs, strict=True)]
        for member, results in zip(members, zip(*by_piece, strict=True), strict=True):
            self._keep(member, results)

    def _jobs(self, member: CallMember) -> list[_Job]:
        buffers, view, shape = (
            self._buffers,
            self._call.view,
            member.operands.format.placement.shape,
        )
        pieces, tensors = views.pieces(view, shape), self._tensors(member)
        columns: list[Sequence[Any]] = []
        for kind, at, detail in member.sources:
            if kind == "number":
                columns.append([buffers.read(at)] * len(pieces))
            elif kind == "tensor":
                columns.append(views.split(view, tensors[at]))
            elif kind == "state":
                columns.append(views.unpack(detail, shape, buffers.tensors[at]))
            else:
                columns.append([results[detail] for results in buffers.tensors[at]])
        name = self._params[member.operands.number].name
        return [_Job(name, piece, [c[i] for c in columns]) for i, piece in enumerate(pieces)]

    def _tensors(self, member: CallMember) -> list[torch.Tensor]:
        """The arguments that a kernel computes, each gathered from all ranks."""
        buffers, weight = self._buffers, self._params[member.operands.number].tensor
        operands = eager.operands(member.kernel, member.operands, buffers)
        parts = reference.run(member.kernel, operands)[1]
        if not buffers.on_host[member.gate]:
            # The device may be skipping this step, and a decomposition must not see its NaN.
            closed = buffers.values[member.gate] == 0
            parts = [part.masked_fill(closed, 0) for part in parts]
        if not dtensor.is_distributed(weight):
            return parts
        return [dtensor.whole(dtensor.like(weight, part.contiguous())) for part in parts]

    def _batch(self, jobs: Sequence[_Job]) -> list[list[Any]]:
        """The results for each of these equal pieces."""
        (count, shape), first = jobs[0].piece, jobs[0].arguments
        device = next((tensor.device for tensor in _tensors_in(first)), torch.device("cpu"))
        size, total = max(1, _limit(device) // max(torch.Size(shape).numel(), 1)), count * len(jobs)
        names = [job.name for job in jobs for _ in range(count)]
        columns = list(zip(*(job.arguments for job in jobs), strict=True))
        parts = []
        # Only a single stack of many matrices is ever larger than the limit.
        for start in range(0, total, size):
            own = slice(start, start + size) if total > size else slice(None)
            parts.append(self._guarded(lambda own=own: _stacked(columns, own), names[own]))  # type: ignore[misc]
        results = parts[0] if len(parts) == 1 else _joined(list(zip(*parts, strict=True)))
        return [_each(results, lambda x, i=i: x[i : i + count]) for i in range(0, total, count)]  # type: ignore[misc]

    def _guarded(self, arguments: Callable[[], list[Any]], names: Sequence[str]) -> list[Any]:
        """`arguments` gives new copies each time, so that the function may change them in place."""
        if not self._call.otherwise:
            return self._apply(arguments, names)
        if (results := self._attempt(arguments, names)) is not None:
            return results
        given = arguments()
        each = [
            self._rescued(_each(given, lambda x, i=i: x[i : i + 1]), n) for i, n in enumerate(names)
        ]  # type: ignore[misc]
        return _joined(list(zip(*each, strict=True)))

    def _rescued(self, given: list[Any], name: str) -> list[Any]:
        """The results for one matrix of a batch in which some have failed."""
        dtype = next(t.dtype for t in _tensors_in(given) if t.is_floating_point())
        for wide in dict.fromkeys([dtype, torch.float64]):
            results = self._attempt(lambda wide=wide: _converted(given, wide), [name], dtype)  # type: ignore[misc]
            if results is not None:
                return results
        warnings.warn(
            f"{self._call.name} failed on {name}, also in fp64. Its last good result is kept",
            RuntimeWarning,
            stacklevel=2,
        )
        return [given[argument.number] for argument in self._call.otherwise]

    def _attempt(
        self,
        arguments: Callable[[], list[Any]],
        names: Sequence[str],
        dtype: torch.dtype | None = None,
    ) -> list[Any] | None:
        try:
            results = self._apply(arguments, names)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            return None
        results = results if dtype is None else _converted(results, dtype)
        return results if all(t.isfinite().all() for t in _tensors_in(results)) else None

    def _apply(self, arguments: Callable[[], list[Any]], names: Sequence[str]) -> list[Any]:
        given = arguments()
        try:
            if self._call.batched:
                return self._plain(*given)
            if len(names) > 1 and self._can_map:
                try:
                    return self._mapped(given)
                except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
                    raise
                except (RuntimeError, ValueError):
                    # As when it branches on a value. A real error comes again in the loop.
                    self._can_map, given = False, arguments()
            each = [self._plain(*_each(given, lambda x, i=i: x[i])) for i in range(len(names))]  # type: ignore[misc]
            return _joined(list(zip(*(_each(r, lambda x: x[None]) for r in each), strict=True)))
        except Exception as error:
            error.add_note(f"in the call of {self._call.name} on {', '.join(dict.fromkeys(names))}")
            raise

    def _mapped(self, given: list[Any]) -> list[Any]:
        dims = tuple(None if isinstance(argument, float) else 0 for argument in given)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return list(torch.vmap(self._plain, dims)(*given))

    def _plain(self, *given: Any) -> list[Any]:
        call = self._call
        found = call.function(*_filled(call.arguments, given))
        results = [found] if call.results == 1 else found
        if not isinstance(results, tuple | list) or len(results) != call.results:
            raise RecipeError(f"{call.name} must return {call.results} results")
        for result in results:
            if not all(map(torch.is_tensor, result if isinstance(result, list) else [result])):
                raise RecipeError(
                    f"each result of {call.name} must be a tensor, or a list of them for state "
                    f"with a list of shapes; got {type(result).__name__}. For several, pass results="
                )
        return list(results)

    def _keep(self, member: CallMember, by_piece: Sequence[list[Any]]) -> None:
        """Checks the results' shapes now, since the write must not fail."""
        buffers, format = self._buffers, member.operands.format
        view, shape, name = self._call.view, format.placement.shape, self._call.name
        owner = self._params[member.operands.number].name
        for store in member.stores:
            assert store.state.shaped is not None
            targets = views.unpack(store.state.shaped, shape, buffers.tensors[store.target])
            for target, results in zip(targets, by_piece, strict=True):
                if _shapes(results[store.result]) != _shapes(target):
                    raise RecipeError(
                        f"{store.state.key} of {owner} is {_shapes(target)}, but {name} gives "
                        f"{_shapes(results[store.result])} for it"
                    )
        for (number, dtype), place in member.tensors:
            stacks = [results[number] for results in by_piece]
            for stack, piece in zip(stacks, views.pieces(view, shape), strict=True):
                if not views.broadcasts(stack, piece):
                    raise RecipeError(
                        f"a value of shape {_shapes(stack)} from {name} is used elementwise with "
                        f"{owner}, whose matrices are {piece.shape}. Do that inside a call"
                    )
            dtype = dtype or real_type(format.dtype)
            whole = views.join(view, stacks, torch.empty(shape, dtype=dtype, device=format.device))
            if format.placement.parts > 1 or not layout.lies_as(whole, format.strides):
                whole = layout.copy_as(whole[format.placement.region], format.strides)
            buffers.put(place, whole)
        buffers.tensors[member.place] = [
            {n: results[n] for n in member.kept} for results in by_piece
        ]

    def _keep_nothing(self, member: CallMember) -> None:
        """An empty parameter has nothing to call the function on, and its state stays as it is."""
        format = member.operands.format
        for (_, dtype), place in member.tensors:
            dtype = dtype or real_type(format.dtype)
            self._buffers.put(
                place, torch.empty(format.placement.sizes, dtype=dtype, device=format.device)
            )

    def _run_jointly(self, members: Sequence[CallMember]) -> None:
        # The function keeps state of its own, so it must not run in a step that a device skips.
        members = [member for member in members if self._buffers.read(member.gate)]
        active = [m for m in self._members if self._buffers.may_hold(m.operands.active)]
        given = {}
        for member in members:
            (job,) = self._jobs(member)
            given[member.operands.number] = _each(job.arguments, lambda x: x[0])
        tasks = [
            Task(param, _filled(self._call.arguments, given[number]) if number in given else None)
            for number in dict.fromkeys(member.operands.number for member in self._members)
            for param in [self._params[number]]
        ]
        results = self._call.function(tasks) if given else {}
        for member in active:
            param = self._params[member.operands.number]
            result = results.get(param, param.local.new_zeros(()))
            self._keep(member, [[result[None]]])


def store(command: Store, buffers: Buffers) -> None:
    for (gate, shape, each), active in zip(*command, strict=True):
        if 0 in shape or not (buffers.may_hold(active) and buffers.may_hold(gate)):
            continue
        assert each.state.shaped is not None
        targets = views.unpack(each.state.shaped, shape, buffers.tensors[each.target])
        for stacks, results in zip(targets, buffers.tensors[each.source], strict=True):
            found = _tensors_in(results[each.result])
            for target, value in zip(_tensors_in(stacks), found, strict=True):
                if not buffers.on_host[gate]:
                    value = torch.where(buffers.values[gate] != 0, value, target)
                target.copy_(value)


def _limit(device: torch.device) -> int:
    return _ON_CPU if device.type == "cpu" else _ON_DEVICE


def _filled(template: Any, given: Sequence[Any]) -> Any:
    if isinstance(template, Argument):
        return given[template.number]
    return tuple(_filled(part, given) for part in template) if type(template) is tuple else template


def _each(values: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(values, list):
        return [_each(value, change) for value in values]
    return change(values) if isinstance(values, torch.Tensor) else values


def _tensors_in(values: Any) -> Iterator[torch.Tensor]:
    if isinstance(values, list):
        for value in values:
            yield from _tensors_in(value)
    elif isinstance(values, torch.Tensor):
        yield values


def _converted(values: list[Any], dtype: torch.dtype) -> list[Any]:
    converted = _each(
        values, lambda x: x.to(dtype if x.is_floating_point() else x.dtype, copy=True)
    )
    return list(converted)


def _stacked(columns: Sequence[Sequence[Any]], rows: slice) -> list[Any]:
    return _joined([[_each(value, lambda x: x[rows]) for value in column] for column in columns])


def _joined(columns: Sequence[Sequence[Any]]) -> list[Any]:
    """For each column, its stacks as one new stack."""

    def join(column: Sequence[Any]) -> Any:
        if isinstance(column[0], list):
            return _joined(list(zip(*column, strict=True)))
        return torch.cat(list(column)) if isinstance(column[0], torch.Tensor) else column[0]

    return list(map(join, columns))


def _shapes(stacks: Any) -> Any:
    return [*map(_shapes, stacks)] if isinstance(stacks, list) else tuple(stacks.shape[1:])
