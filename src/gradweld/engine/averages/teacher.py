"""Keeping an average in the parameters of another module.

Where a teacher's parameter lies in memory as the average does, the state's tensor is that very
memory, and the step's kernel writes it. Any other parameter gets a copy after the step.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from gradweld.engine.averages import spectral, start
from gradweld.engine.averages.buffers import BufferAverage
from gradweld.engine.averages.statistics import is_statistic
from gradweld.errors import RecipeError
from gradweld.interop import torch_private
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
# For each update. Spectral norm flattens the spectrum, so a single one falls behind.
_ITERATIONS = 8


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
    def has_moved(self) -> bool:
        return bool(self.param and self.param.state.get(f"{self.prefix}{Average.moves}"))

    @property
    def changes(self) -> bool:
        return self.source.tensor.requires_grad or self.average is not None

    @property
    def needs_other_ranks(self) -> bool:
        """Whether this rank may hold less of the source than of the target."""
        source = self.source.tensor if (average := self.average) is None else average
        return dtensor.is_distributed(source) and not dtensor.are_alike(source, self.target)


class _BufferPair(NamedTuple):
    """This rank's part of a teacher's buffer, and the average of the model's."""

    owner: nn.Module
    target: torch.Tensor
    average: torch.Tensor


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
        self._buffer_pairs: dict[BufferAverage, list[_BufferPair]] = {}
        # Those of its buffers after the last write, which show whether a layer has run since.
        self._versions: dict[torch.Tensor, int | None] = {}
        # The pairs that need a copy after each step, and the table's version when they were found.
        self._copied: list[_Pair] = []
        self._sorted_for: int | None = None
        # The parameters that never change need a copy too. Every rank must agree on this.
        self._is_new = True
        self._spectral_norms: list[torch_private.SpectralNorm] = []
        # It differed from the model when the optimizer was built, and no `start` says why.
        self._is_unclear = False
        # Its fingerprint when it was last known to be a mere copy of the model.
        self._as_copy: list[int] | None = None
        self._is_built = self._is_compared = self._has_started = False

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
        self._spectral_norms = torch_private.spectral_norms(self.module)

    def refresh(self, search: bool) -> None:
        """Follows a teacher that was moved, cast or sharded. Call it before each write."""
        # After a forward pass FSDP2 stays gathered, and would ignore a write to its shards.
        self._wrappers.reshard()
        if search or self._attributes is None or self._attributes.changed() or self._has_moved():
            self.check(self._table.parameters)
        self._buffer_pairs = {each: self._find_buffers(each) for each in self.buffers}

    def restart(self) -> None:
        """The optimizer has been built, or has loaded a state. Every rank calls it."""
        has_loaded, self._is_built = self._is_built, True
        self._sorted_for, self._is_new = None, True
        self._has_started = any(pair.has_moved for pair in self._pairs())
        if self._has_started:
            self._take_start(from_model=True)
        elif has_loaded:
            was_copy = self._is_still_a_copy()
            self._fill(pair for pair in self._pairs() if pair.average is not None)
            for each in (each for each in self.buffers if each.was_given):
                self._write_buffers(each)
            is_copy = self._first_difference() is None or was_copy
            self._as_copy = start.fingerprint(self._tensors) if is_copy else None
            self._is_unclear = False
        self.prepare(is_stepping=False)
        # A write may send, so it must not depend on values, which can differ between the ranks.
        if has_loaded or self._is_replaced:
            was_copy = not self._has_started and self._is_still_a_copy()
            self.write()
            self._as_copy = start.fingerprint(self._tensors) if was_copy else None
        self._note_versions()

    def prepare(self, is_stepping: bool) -> None:
        """Until the first update, either module may still be loaded, so the averages follow.

        It does not `write`, since one rank alone may get here, as in `explain()`.
        """
        if not self._is_compared:
            self._is_compared = True
            self._has_started = any(pair.has_moved for pair in self._pairs())
            if not self._has_started and self._first_difference() is None:
                self._as_copy = start.fingerprint(self._tensors)
            self._is_unclear = self._as_copy is None and None in self._starts
        if self._has_started:
            return
        is_copy = self._is_still_a_copy()
        if is_stepping:
            self._refuse_unclear(difference := self._first_difference())
            is_copy |= difference is None
        from_model = self._is_replaced or (is_copy and "teacher" not in self._starts)
        self._take_start(from_model)
        for each, pairs in self._buffer_pairs.items():
            each.start({} if from_model else {pair.average: pair.target for pair in pairs})
        if is_copy:
            # The averages may be its own memory.
            self._as_copy = start.fingerprint(self._tensors)
        self._has_started = is_stepping

    @property
    def _starts(self) -> set[str | None]:
        return {transform.arguments.get("start") for transform in self._transforms.values()}

    @property
    def _is_replaced(self) -> bool:
        """Whether the recipe says that its own values do not count."""
        return self._starts <= {"weights", "zero"}

    def _is_still_a_copy(self) -> bool:
        return self._as_copy is not None and self._as_copy == start.fingerprint(self._tensors)

    def _first_difference(self) -> str | None:
        pairs = (p for p in self._pairs() if start.differ(p.target, p.source.tensor))
        # Every pair is compared, since a comparison of other shardings sends.
        return next(iter([pair.source.name for pair in pairs]), None)

    def _take_start(self, from_model: bool) -> None:
        """Fills the averages that have not moved yet."""
        pairs = (pair for pair in self._pairs() if not pair.has_moved)
        sources = ((p.average, p.source.tensor if from_model else p.target) for p in pairs)
        self._copy([(average, source) for average, source in sources if average is not None])

    def _refuse_unclear(self, difference: str | None) -> None:
        transform = next(iter(self._transforms.values()))
        if self._is_unclear and difference is not None:
            choice = 'Write start="teacher" to keep its values, start="weights" to replace them, '
            raise RecipeError(
                f"{transform!r}: the teacher's {difference} differs from the model's, so it is "
                "unclear where the average starts. "
                + (f"{choice}or make" if "start" in transform.arguments else "Make")
                + " the teacher with copy.deepcopy(model). To resume, load the optimizer's state"
            )
        if self._table.model is None and transform.arguments["buffers"] is None:
            for buffer in filter(is_statistic, self._target_buffers.values()):
                if not buffer.owner.training:
                    raise RecipeError(
                        f"{transform!r}: nothing would update the teacher's {buffer.name}. Give "
                        "the optimizer the model itself, or write buffers=False and do it yourself"
                    )

    def gathers(self) -> bool:
        """Whether `follow_step` may take a collective."""
        if any(dtensor.is_distributed(norm.weight) for norm in self._spectral_norms):
            return True
        if not (self._table.sharded or self._table.has_split):
            return False
        is_sorted = self._sorted_for == self._table.version.number
        return not is_sorted or any(pair.needs_other_ranks for pair in self._copied)

    def follow_step(self) -> None:
        self.write(is_after_step=True)
        # In training mode, the teacher's forward pass iterates them.
        for norm in (norm for norm in self._spectral_norms if not norm.owner.training):
            eager.copy_all([norm.u, norm.v], spectral.iterated(norm, norm.weight, _ITERATIONS))
        self._note_versions()

    def write(self, is_after_step: bool = False) -> None:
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
            self._write_buffers(each, is_after_step)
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
            weights.RowExchange(split, self._team.topology.group)()

    def _copy(self, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        targets, sources = [], []
        for target, source in copies:
            if dtensor.is_distributed(target) or dtensor.is_distributed(source):
                source = dtensor.part_for(target, source, Placement.of(target, "into").region)
            targets.append(dtensor.local(target))
            sources.append(source)
        if targets:
            eager.copy_all(targets, sources)

    def _write_buffers(self, average: BufferAverage, is_after_step: bool = False) -> None:
        """By default, a layer that runs in training mode keeps statistics of its own."""
        pairs = self._buffer_pairs[average]
        if not average.takes_all:
            training = [pair for pair in pairs if pair.owner.training]
            versions = torch_private.versions(pair.target for pair in training)
            running = {
                pair.owner
                for pair, version in zip(training, versions, strict=True)
                if not is_after_step or self._versions.get(pair.target) != version
            }
            pairs = [pair for pair in pairs if pair.owner not in running]
        if self._has_started:
            vectors = {vector for norm in self._spectral_norms for vector in (norm.u, norm.v)}
            pairs = [pair for pair in pairs if pair.target not in vectors]
        if pairs and not average.is_off:
            eager.copy_all([pair.target for pair in pairs], [pair.average for pair in pairs])

    def _note_versions(self) -> None:
        parts = [pair.target for pairs in self._buffer_pairs.values() for pair in pairs]
        self._versions = dict(zip(parts, torch_private.versions(parts), strict=True))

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

    def _find_buffers(self, average: BufferAverage) -> list[_BufferPair]:
        """By default, the teacher need not have all of the model's statistics."""
        ours = {b.name: value for b, value in zip(average.buffers, average.averages, strict=True)}
        known = self._target_buffers
        if average.takes_all:
            self._refuse([f"the buffer {n} is only in the model" for n in ours if n not in known])
        shared = [known[name] for name in ours if name in known]
        parts = zip(shared, dtensor.locals_of([buffer.tensor for buffer in shared]), strict=True)
        pairs = {b.name: _BufferPair(b.owner, part, ours[b.name]) for b, part in parts}
        unfit = ((name, p) for name, p in pairs.items() if p.average.shape != p.target.shape)
        self._refuse([_other_shape(f"the buffer {n}", p.average, p.target) for n, p in unfit])
        return list(pairs.values())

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
