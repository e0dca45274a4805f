"""One trained parameter, and the description of it that step programs are built from."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from gradweld.compiler.ir.node import SCALAR, Extent
from gradweld.compiler.ir.program import WEIGHT
from gradweld.interop.tensors import dtensor, layout
from gradweld.interop.tensors.layout import Strides
from gradweld.interop.tensors.pairs import as_pairs
from gradweld.params.placement import Placement
from gradweld.params.rows import ListedRows
from gradweld.recipe.chain import Signature
from gradweld.recipe.parameters import Parameter


class StateSpec(NamedTuple):
    """One entry of a parameter's state, as it lies in memory."""

    key: str
    # SCALAR for a counter, which lives in a table on the host.
    extent: Extent
    dtype: torch.dtype
    placement: Placement
    strides: Strides


@dataclass(frozen=True, eq=False)
class ParamFormat:
    """All that a step depends on in a parameter, but for its values and its group.

    Parameters that agree in it share one object, so decisions are made once for all of them.
    """

    signature: Signature
    dtype: torch.dtype
    device: torch.device
    placement: Placement
    # The gapless layout that kernels work in, and whether the weight has it.
    strides: Strides
    is_dense: bool
    is_distributed: bool
    # Kernels see a complex weight and its state as pairs of real numbers.
    is_complex: bool
    specs: dict[str, StateSpec]

    @cached_property
    def numel(self) -> int:
        """The elements that this rank holds."""
        return math.prod(self.placement.sizes)

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense and self.strides == layout.contiguous(self.placement.sizes)

    @cached_property
    def streams(self) -> dict[str, torch.dtype]:
        """The type of the weight and of each state tensor, in the order of the tensor table."""
        tensors = {key: spec.dtype for key, spec in self.specs.items() if spec.extent != SCALAR}
        return {WEIGHT: self.dtype} | tensors


class GradientFormat(NamedTuple):
    dtype: torch.dtype
    # Whether the gradient has the layout that kernels work in.
    is_dense: bool
    # For a sparse gradient that is kept as its listed rows, the number of rows there is room for.
    rows: int | None = None


@dataclass(eq=False)
class TrainedParam:
    # Its place in the list of gradients and in the table of counters.
    number: int
    # The tensor and its names, as the user gave them.
    source: Parameter
    # The positions in the recipe of its transforms.
    chain: tuple[int, ...]
    group: int
    # All members of its tuple, if its rule takes several parameters.
    members: tuple[Parameter, ...] = ()
    # See `Placement.counted`.
    counted: bool = True
    # A mesh of the group's ranks, if the weight is sharded or `is_split`. State with a shape of
    # its own is sharded over it.
    mesh: Any = None
    # Under `shard_state`: every rank has the whole weight, but updates only its own rows.
    is_split: bool = False
    # The dict in `optimizer.state`, or with `is_reserved`, a dict that only the optimizer has.
    state: dict[str, Any] = field(default_factory=dict)
    # A drop-in's parameter before its first gradient. See `DropInStore.publish`.
    is_reserved: bool = False
    # What a joint call keeps between steps, and no checkpoint holds.
    scratch: dict[Any, Any] = field(default_factory=dict)
    signature: Signature = field(init=False)
    # None while the parameter cannot take part in a step, for example before it has state.
    format: ParamFormat | None = None
    # The last gradient's dtype and layout, or None if they match the weight's.
    gradient_format: GradientFormat | None = None
    had_sparse_gradient: bool = False
    # The last gradient's rows, if it was sparse and the step needs no other rows.
    rows: ListedRows | None = None

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def tensor(self) -> torch.Tensor:
        return self.source.tensor

    @property
    def local(self) -> torch.Tensor:
        """This rank's part of the weight, as kernels see it."""
        tensor = self.source.tensor
        if self.is_split:
            return tensor.detach()[self.placement.region[0]]
        return as_pairs(tensor) if tensor.dtype.is_complex else dtensor.local(tensor)

    @property
    def distributed(self) -> torch.Tensor:
        """The weight, as a DTensor if its update is divided among ranks."""
        tensor = self.source.tensor
        return dtensor.by_rows(self.mesh, self.local, tensor.shape) if self.is_split else tensor

    @property
    def ndim(self) -> int:
        """The number of dimensions of `local`."""
        tensor = self.source.tensor
        return tensor.ndim + tensor.dtype.is_complex

    @property
    def placement(self) -> Placement:
        if self.is_split:
            rank, ranks = self.mesh.get_local_rank(), self.mesh.size()
            return Placement.rows(tuple(self.tensor.shape), rank, ranks, self.counted)
        return Placement.of(self.tensor, self.name, self.counted)
