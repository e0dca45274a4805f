"""Averages of a model's buffers.

Buffers are few and small, and modules replace them freely, so they are averaged in plain torch as
one vector. Each average is an entry in the state of a parameter, its host, so checkpoints hold it.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradweld.compiler.plan.passes import real_type
from gradweld.compiler.trace.frame import STEP
from gradweld.engine.averages import statistics
from gradweld.errors import RecipeError
from gradweld.interop.tensors import dtensor
from gradweld.params.checkpoint.format import BUFFERS
from gradweld.params.param import TrainedParam
from gradweld.params.table import ParamTable
from gradweld.params.tracked import Polled
from gradweld.recipe.parameters import Buffer
from gradweld.recipe.stages import Average
from gradweld.runtime.execute import eager


class BufferAverage:
    """That of one transform: of all buffers with `buffers=True`, and by default of statistics."""

    def __init__(self, table: ParamTable, position: int) -> None:
        self.position = position
        self._table = table
        self._transform = transform = table.recipe.transforms[position]
        if table.model is None:
            raise RecipeError(f"{transform!r} needs the modules. Give the optimizer the model")
        self._prefix = transform.definition.prefix(transform.arguments) + BUFFERS
        assert isinstance(transform.definition, Average)
        self._debiases = transform.definition.debiases(transform.arguments)
        self.takes_all = bool(transform.arguments["buffers"])
        self.buffers: list[Buffer] = []
        # This rank's part of each buffer, as of the last `refresh`, and that of its average.
        self.live: list[torch.Tensor] = []
        self.averages: list[torch.Tensor] = []
        # 0 before the first move. Under debiasing, the sum of the shares so far.
        self.mass = torch.zeros(0)
        # The loaded run has left its statistics live, and goes on so. Its mass is then below 0.
        self.is_off = False
        # The averages came from the state, and are not just a copy of the live buffers.
        self.was_given = False
        self._vectors: list[_Vector] = []
        self._kinds: list[Any] | None = None
        # Each host's entries, and the dict that it had when they were put in it.
        self._hosted: dict[TrainedParam, dict[str, torch.Tensor]] = {}
        self._states: list[dict[str, Any]] = []
        self._polled: Polled | None = None

    def refresh(self, search: bool, may_save: bool = False) -> None:
        """Follows replaced buffers and edited state. With `search`, it looks for new buffers."""
        if not search:
            self.live = dtensor.locals_of([buffer.tensor for buffer in self.buffers])
        with torch.inference_mode(False), torch.no_grad():
            if search or self._kinds != list(map(_kind, self.live)):
                self._search()
            if self._is_edited() or (may_save and self._entries().keys() != self._hosted.keys()):
                self._take_state()

    def start(self, given: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """Starts each average from the tensor given for it, or else from the live buffer."""
        if self.averages and not self.is_off:
            pairs = zip(self.averages, self.live, strict=True)
            eager.copy_all(self.averages, [given.get(average, live) for average, live in pairs])
            self.mass.fill_(bool(given) and not self._debiases)

    def move(self, rate: float | torch.Tensor, applied: bool | torch.Tensor) -> None:
        """Either argument may be a tensor that only the device knows."""
        if self.is_off:
            return
        arguments, mass = self._transform.arguments, self.mass
        has_moved = mass > 0
        if self._debiases:
            new = mass + rate * (1 - mass)
            share = torch.where(new > 0, rate / new, 1.0)
        else:
            new = torch.ones_like(mass)
            share = new * rate
        from_zero = arguments.get("start") == "zero"
        for vector in self._vectors:
            vector.move(
                [self.live[i] for i in vector.members], share, has_moved, from_zero, applied
            )
        if isinstance(applied, torch.Tensor):
            new = torch.where(applied.to(mass.device), new, mass)
        mass.copy_(new)

    def _search(self) -> None:
        if self.takes_all:
            found = statistics.without_teachers(self._table)
            buffers = [each for each in found if self._transform.on.matches(each.parameter())]
        else:
            buffers = statistics.following(self._table, self.position)
        self.live = dtensor.locals_of([buffer.tensor for buffer in buffers])
        kinds, names = list(map(_kind, self.live)), [buffer.name for buffer in buffers]
        is_same = kinds == self._kinds and names == [buffer.name for buffer in self.buffers]
        self.buffers, self._kinds = buffers, kinds
        if is_same:
            return
        alike: dict[tuple[torch.dtype, torch.device], list[int]] = {}
        for i, tensor in enumerate(self.live):
            dtype = real_type(tensor.dtype) if tensor.is_floating_point() else tensor.dtype
            alike.setdefault((dtype, tensor.device), []).append(i)
        self._vectors = [_Vector(members, self.live, *kind) for kind, members in alike.items()]
        views = {i: view for v in self._vectors for i, view in zip(v.members, v.views, strict=True)}
        self.averages = [views[i] for i in range(len(buffers))]
        device = next((tensor.device for tensor in self._table.tensors if tensor.is_cuda), "cpu")
        self.mass, self._polled = torch.zeros((), dtype=torch.float64, device=device), None

    def _is_edited(self) -> bool:
        states = (host.state for host in self._hosted)
        is_replaced = any(map(operator.is_not, states, self._states))
        return self._polled is None or is_replaced or self._polled.changed()

    def _params(self) -> list[TrainedParam]:
        return [param for param in self._table.params if self.position in param.chain]

    def _entries(self) -> dict[TrainedParam, dict[str, torch.Tensor]]:
        """What each host's state should hold, given what is trained now."""
        params, mass = self._params(), {f"{self._prefix}:mass": self.mass}
        if self.takes_all:
            # Stored checkpoints have them all in the last trained parameter.
            holders = [p for p in params if mass.keys() <= p.state.keys()]
            trained = [p for p in params if p.tensor.requires_grad and STEP.key in p.state]
            entries = {host: dict(mass) for host in (holders + trained[-1:])[:1]}
            hosts = [*entries] * len(self.buffers)
        else:
            trained = [p for p in params if p.tensor.requires_grad or STEP.key in p.state]
            hosts = statistics.nearest(self.buffers, trained) if trained else []
            entries = {host: dict(mass) for host in hosts}
        for host, buffer, average in zip(hosts, self.buffers, self.averages, strict=False):
            entries[host][f"{self._prefix}/{buffer.name}"] = average
        return entries

    def _take_state(self) -> None:
        """Takes the values that the state has, and puts the own tensors in their place."""
        self._hosted, self._polled = self._entries(), None
        if not self._hosted:
            return
        given: dict[str, Any] = {}
        for state in (param.state for param in self._params()):
            keys = [k for k in state if isinstance(k, str) and k.startswith(self._prefix)]
            given |= {key.removeprefix(self._prefix): state.pop(key) for key in keys}
        keys = [*(f"/{buffer.name}" for buffer in self.buffers), ":mass"]
        starts = [*self.live, torch.zeros(())]
        for key, tensor, start in zip(keys, [*self.averages, self.mass], starts, strict=True):
            fits = isinstance(given.get(key), torch.Tensor) and given[key].shape == tensor.shape
            tensor.copy_(given[key] if fits else start)
        self.is_off, self.was_given = bool(self.mass < 0), ":mass" in given
        for host, own in self._hosted.items():
            # Not through the dict's own method, which would drop the step program.
            dict.update(host.state, own)
        self._states = [host.state for host in self._hosted]
        self._polled = Polled((host.state, own) for host, own in self._hosted.items())


class _Vector:
    """The averages of the buffers that have one type and device, side by side."""

    def __init__(
        self,
        members: list[int],
        everyone: Sequence[torch.Tensor],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.members = members
        sizes = [everyone[i].numel() for i in members]
        self._kept = torch.zeros(sum(sizes), dtype=dtype, device=device)
        parts = zip(members, self._kept.split(sizes), strict=True)  # type: ignore[no-untyped-call]
        self.views = [part.view(everyone[i].shape) for i, part in parts]

    def move(
        self,
        buffers: list[torch.Tensor],
        share: torch.Tensor,
        has_moved: torch.Tensor,
        from_zero: bool,
        applied: bool | torch.Tensor,
    ) -> None:
        kept = self._kept
        new = live = torch.cat([b if b.ndim == 1 else b.reshape(-1) for b in buffers]).to(
            kept.dtype
        )
        if kept.is_floating_point():
            old = torch.where(has_moved.to(kept.device), kept, 0.0 if from_zero else live)
            mean = torch.lerp(old, live, share.to(kept))
            # A mask holds -inf for good, and one bad batch leaves NaN in running statistics.
            # Neither may turn the average into NaN.
            new = torch.where(mean.isfinite(), mean, torch.where(live.isfinite(), live, kept))
        if isinstance(applied, torch.Tensor):
            new = torch.where(applied.to(kept.device), new, kept)
        kept.copy_(new)


def _kind(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)
