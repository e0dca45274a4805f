"""Averages of a model's buffers.

Buffers are few and small, and modules replace them freely, so they are averaged in plain torch as
one vector. The averages are entries in the state of one parameter, which checkpoints then hold.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gradweld.compiler.plan.passes import real_type
from gradweld.compiler.trace.frame import STEP
from gradweld.engine.averages import statistics
from gradweld.errors import RecipeError
from gradweld.interop.tensors import dtensor
from gradweld.params.checkpoint.format import BUFFERS, is_buffer_key
from gradweld.params.param import TrainedParam
from gradweld.params.table import ParamTable
from gradweld.params.tracked import Polled
from gradweld.recipe.parameters import Buffer
from gradweld.recipe.stages import Average


class BufferAverage:
    """That of one transform: of all buffers with `buffers=True`, and by default of statistics."""

    def __init__(self, table: ParamTable, position: int) -> None:
        self.position = position
        self._table = table
        self._transform = transform = table.recipe.transforms[position]
        if table.model is None:
            raise RecipeError(f"{transform!r} needs the modules. Give the optimizer the model")
        self._prefix = transform.definition.prefix(transform.arguments) + BUFFERS
        self.takes_all = bool(transform.arguments["buffers"])
        self.buffers: list[Buffer] = []
        # This rank's part of each buffer, as of the last `refresh`, and that of its average.
        self.live: list[torch.Tensor] = []
        self.averages: list[torch.Tensor] = []
        # 0 before the first move. Under debiasing, the sum of the shares so far.
        self.mass = torch.zeros(0)
        # The loaded run has left its statistics live, and goes on so. Its mass is then below 0.
        self.is_off = False
        self._vectors: list[_Vector] = []
        self._kinds: list[Any] | None = None
        self._host: TrainedParam | None = None
        self._seen: tuple[dict[str, Any], Polled] | None = None

    def refresh(self, search: bool) -> None:
        """Follows replaced buffers and edited state. With `search`, it looks for new buffers."""
        if not search:
            self.live = dtensor.locals_of([buffer.tensor for buffer in self.buffers])
        with torch.inference_mode(False), torch.no_grad():
            if search or self._kinds != list(map(_kind, self.live)):
                self._search()
            host, seen = self._host, self._seen
            if host is None or seen is None or host.state is not seen[0] or seen[1].changed():
                self._take_state()

    def move(self, rate: float | torch.Tensor, applied: bool | torch.Tensor) -> None:
        """Either argument may be a tensor that only the device knows."""
        if self.is_off:
            return
        definition, arguments, mass = (
            self._transform.definition,
            self._transform.arguments,
            self.mass,
        )
        assert isinstance(definition, Average)
        has_moved = mass > 0
        if definition.debiases(arguments):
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
        self.mass, self._seen = torch.zeros((), dtype=torch.float64, device=device), None

    def _take_state(self) -> None:
        """Takes the values that the state has, and puts the own tensors in their place."""
        mass_key = f"{self._prefix}:mass"
        params = [param for param in self._table.params if self.position in param.chain]
        holders = [param for param in params if mass_key in param.state]
        # A distributed checkpoint drops the state of a parameter that needs no gradient.
        trained = [p for p in params if p.tensor.requires_grad and STEP.key in p.state]
        self._host = host = next(iter(holders + trained[-1:]), None)
        if host is None or not (self.buffers or self.takes_all):
            return
        keys = [f"{self._prefix}/{buffer.name}" for buffer in self.buffers]
        own = dict(zip([*keys, mass_key], [*self.averages, self.mass], strict=True))
        for (key, tensor), start in zip(own.items(), [*self.live, torch.zeros(())], strict=True):
            given = host.state.get(key)
            fits = isinstance(given, torch.Tensor) and given.shape == tensor.shape
            tensor.copy_(given if fits else start)  # type: ignore[arg-type]
        self.is_off = bool(self.mass < 0)
        for key in [k for k in host.state if is_buffer_key(k) and k.startswith(self._prefix)]:
            del host.state[key]
        # Not through the dict's own method, which would drop the step program.
        dict.update(host.state, own)
        self._seen = host.state, Polled([(host.state, list(own))])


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
