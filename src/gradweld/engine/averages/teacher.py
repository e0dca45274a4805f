"""Keeping an average in the parameters of another module.

Where a teacher's parameter lies in memory as the average does, the state's tensor is that very
memory, and the step's kernel writes it. Any other parameter gets a copy after the step.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from gradweld.engine.averages.buffers import BufferAverage
from gradweld.errors import RecipeError
from gradweld.interop.distributed.wrappers import Wrappers
from gradweld.interop.tensors import checks, dtensor, layout
from gradweld.interop.tensors.overlap import is_alias
from gradweld.interop.tensors.pairs import as_pairs
from gradweld.params.param import TrainedParam
from gradweld.params.placement import Placement
from gradweld.params.table import ParamTable
from gradweld.params.team import Team
from gradweld.params.watch import watch
from gradweld.recipe import parameters
from gradweld.recipe.parameters import Buffer, Parameter
from gradweld.recipe.stages import Average
from gradweld.runtime.execute import eager, weights

_MOST_SHOWN = 4


class _Pair(NamedTuple):
    """A teacher's parameter, and the model's of the same name."""

    target: torch.Tensor
    source: Parameter
    param: TrainedParam | None = None
    # What goes before the keys of its average, or None if it has no average in this teacher.
    prefix: str | None = None

    @property
    def average(self) -> torch.Tensor | None:
        if self.param is None or self.prefix is None:
            return None
        return self.param.state.get(self.prefix + Average.kept)

    @property
    def changes(self) -> bool:
        return self.source.tensor.requires_grad or self.average is not None


class Teacher:
    """One module, which the transforms at `positions` write to."""

    def __init__(
        self,
        table: ParamTable,
        team: Team,
        module: nn.Module,
        positions: Sequence[int],
        buffers: Sequence[BufferAverage],
    ) -> None:
        self.module = module
        self.buffers = buffers
        self._table, self._team = table, team
        self._transforms = {position: table.recipe.transforms[position] for position in positions}
        self._wrappers = Wrappers((), ())
        self._attributes: parameters.Attributes | None = None
        self._targets: dict[str, Parameter] = {}
        self._tensors: list[torch.Tensor] = []
        self._target_buffers: dict[str, Buffer] = {}
        self._buffer_parts: dict[BufferAverage, list[torch.Tensor]] = {}
        # The pairs that need a copy after each step, and the table's version when they were found.
        self._copied: list[_Pair] = []
        self._sorted_for: int | None = None
        # The parameters that never change need a copy too. Every rank must agree on this.
        self._is_new = True

    def check(self, given: Sequence[Parameter]) -> None:
        """Finds the teacher's tensors, and refuses them unless they fit these parameters."""
        self._attributes, self._sorted_for, self._is_new = None, None, True
        self._wrappers = Wrappers.find(self.module)
        self._wrappers.reshard()
        targets = parameters.collect(self.module)[0].parameters
        self._target_buffers = {buffer.name: buffer for buffer in parameters.buffers(self.module)}
        self._refuse(self._differences(given, targets))
        self._targets = {name: target for target in targets for name in target.names}
        self._tensors = [target.tensor for target in targets]
        ndim = max((tensor.ndim for tensor in self._tensors), default=0)
        self._watch = watch(len(targets), ndim, may_move=False)
        self._has_moved()
        self._attributes = parameters.Attributes(self.module)

    def refresh(self, search: bool) -> None:
        """Follows a teacher that was moved, cast or sharded. Call it before each write."""
        # After a forward pass FSDP2 stays gathered, and would ignore a write to its shards.
        self._wrappers.reshard()
        if search or self._attributes is None or self._attributes.changed() or self._has_moved():
            self.check(self._table.parameters)
        self._buffer_parts = {each: self._find_buffers(each) for each in self.buffers}

    def start(self) -> None:
        """Fills the teacher from the state, or from the model where an average has not moved."""
        for pair in self._pairs():
            if (average := pair.average) is not None and pair.param is not None:
                if not pair.param.state[f"{pair.prefix}{Average.moves}"]:
                    self._copy([(average, pair.source.tensor)])
        self._sorted_for, self._is_new = None, True
        self.write()
        for each in (each for each in self.buffers if not each.mass):
            self._write_buffers(each, each.live)

    def write(self) -> None:
        """Brings what no kernel writes up to date. It may be repeated, as after a skipped step."""
        version = self._table.version.number
        is_sorted = self._sorted_for == version
        if not is_sorted:
            pairs = [p for p in self._pairs() if not is_alias(p.target.detach(), p.average)]
            self._copied = [p for p in pairs if self._is_new or p.changes]
            self._sorted_for = None if self._is_new else version
            self._is_new = False
        self._fill(self._copied)
        if not is_sorted:
            self._share_memory()
        for each in self.buffers:
            self._write_buffers(each, each.averages)
        # A write through a pointer is invisible to a pending backward pass and to autocast.
        torch.autograd.graph.increment_version(self._tensors)
        torch.clear_autocast_cache()

    def _pairs(self) -> list[_Pair]:
        trained, pairs = {param.source: param for param in self._table.params}, []
        for source in (source for source in self._table.parameters if source.name in self._targets):
            param = trained.get(source)
            own = (t for i, t in self._transforms.items() if param and i in param.chain)
            prefix = next((t.definition.prefix(t.arguments) for t in own), None)
            pairs.append(_Pair(self._targets[source.name].tensor, source, param, prefix))
        return [pair for pair in pairs if pair.target is not pair.source.tensor]

    def _share_memory(self) -> None:
        """Makes the teacher's memory the state's, which frees the state's own."""
        for pair in self._copied:
            if pair.param and (average := pair.average) is not None:
                if _lie_alike(pair.target, average):
                    # An edit like any other, after which the table builds its program anew.
                    pair.param.state[f"{pair.prefix}{Average.kept}"] = pair.target.detach()

    def _fill(self, pairs: Iterable[_Pair]) -> None:
        copies, split = [], []
        for pair in pairs:
            average, target = pair.average, pair.target
            if average is not None and pair.param and pair.param.is_split:
                if not dtensor.is_distributed(target):
                    split.append(target.detach())
                    target, average = split[-1][pair.param.placement.region], dtensor.local(average)
            copies.append((target, pair.source.tensor if average is None else average))
        self._copy(copies)
        if split:
            weights.share_rows(split, self._team.topology.group)

    def _copy(self, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        targets, sources = [], []
        for target, source in copies:
            if dtensor.is_distributed(target) or dtensor.is_distributed(source):
                source = dtensor.part_for(target, source, Placement.of(target, "into").region)
            targets.append(dtensor.local(target))
            sources.append(source)
        if targets:
            eager.copy_all(targets, sources)

    def _write_buffers(self, average: BufferAverage, values: Sequence[torch.Tensor]) -> None:
        if values:
            eager.copy_all(self._buffer_parts[average], values)

    def _has_moved(self) -> bool:
        parts = dtensor.locals_of(self._tensors)
        return bool(self._watch.compare(parts, 0, 0, len(parts)))

    def _differences(self, given: Sequence[Parameter], targets: Sequence[Parameter]) -> list[str]:
        if given and not given[0].names:
            return ["the optimizer's parameters have no names to match. Give it the model itself"]
        theirs = {name: target for target in targets for name in target.names}
        ours, found = {name for source in given for name in source.names}, []
        for source in given:
            is_chosen = any(t.on.matches(source) for t in self._transforms.values())
            if (target := theirs.get(source.name)) is None:
                found += [f"{source.name} is only in the model"] * is_chosen
            elif target.tensor.shape != source.tensor.shape:
                found.append(_other_shape(source.name, source.tensor, target.tensor))
            elif set(target.names) & ours != set(source.names) & theirs.keys():
                found.append(f"{source.name} is tied to other parameters in one than in the other")
            elif target.tensor is source.tensor:
                if is_chosen and source.tensor.requires_grad:
                    found.append(f"{source.name} is one tensor in both. Use copy.deepcopy(model)")
            elif is_chosen and not source.is_constant:
                part = dtensor.local(target.tensor)
                part = as_pairs(part) if part.is_complex() else part
                checks.check_trainable(part, f"the teacher's {source.name}")
        return found + [f"{name} is only in the teacher" for name in theirs if name not in ours]

    def _find_buffers(self, average: BufferAverage) -> list[torch.Tensor]:
        """This rank's part of the teacher's buffers, in the order of the model's."""
        names = [buffer.name for buffer in average.buffers]
        known = self._target_buffers
        self._refuse([f"the buffer {n} is only in the model" for n in names if n not in known])
        found = dtensor.locals_of([known[name].tensor for name in names])
        triples = zip(names, average.live, found, strict=True)
        self._refuse(
            [_other_shape(f"the buffer {n}", a, b) for n, a, b in triples if a.shape != b.shape]
        )
        return found

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            more = len(differences) - _MOST_SHOWN
            raise RecipeError(
                f"{next(iter(self._transforms.values()))!r}: the teacher differs from the model: "
                + "; ".join(differences[:_MOST_SHOWN])
                + f"; and {more} more" * (more > 0)
            )


def _other_shape(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> str:
    return f"{name} is {tuple(ours.shape)} in the model and {tuple(theirs.shape)} in the teacher"


def _lie_alike(target: torch.Tensor, average: torch.Tensor) -> bool:
    def kind(tensor: Any) -> tuple[Any, ...]:
        sharding = getattr(tensor, "device_mesh", None), getattr(tensor, "placements", None)
        return tensor.dtype, tensor.device, *sharding

    strides = dtensor.local(average).stride()
    return kind(target) == kind(average) and layout.lies_as(dtensor.local(target), strides)
