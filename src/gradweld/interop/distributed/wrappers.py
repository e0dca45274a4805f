"""What the optimizer needs to know and ask of DDP and FSDP2."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradweld.errors import RecipeError
from gradweld.interop import torch_private
from gradweld.interop.distributed.collectives import members


class Wrappers:
    def __init__(self, ddp: Sequence[Any], units: Sequence[Any]) -> None:
        self.ddp = ddp
        # FSDP2's groups of parameters that are gathered and reduced together.
        self.units = units

    @classmethod
    def find(cls, model: nn.Module | None, tensors: Sequence[Any] = ()) -> Wrappers:
        modules = [] if model is None else list(model.modules())
        if _instances(modules, "FullyShardedDataParallel"):
            raise RecipeError(_FSDP1)
        ddp = [module for module in modules if isinstance(module, DistributedDataParallel)]
        # The optimizer may have been given only parameters, or a module inside a unit.
        own = set(map(id, tensors))
        around = [
            unit
            for unit in _units_of(torch_private.composed_modules())
            if not own.isdisjoint(map(id, torch_private.unit_parameters(unit)))
        ]
        return cls(ddp, list(dict.fromkeys(_units_of(modules) + around)))

    @property
    def uses_buckets(self) -> bool:
        """Whether DDP replaces the gradients with views of its own buffers."""
        return any(module.gradient_as_bucket_view for module in self.ddp)

    @property
    def replicas(self) -> int | None:
        """The number of ranks over which the wrappers average, if there is a wrapper."""
        return self.replicas_beside(())

    def replicas_beside(self, meshes: Sequence[Any]) -> int | None:
        """The same, less the ranks that tensor parallelism on these meshes gives the same data."""
        if not self.exist:
            return None
        own = {dist.get_rank()}
        by_fsdp = (set(torch_private.unit_mesh(u).mesh.flatten().tolist()) for u in self.units)
        sharded = max(by_fsdp, key=len, default=own)
        averaged = max((members(module.process_group) for module in self.ddp), key=len, default=own)
        # Wrappers side by side may average over the same ranks, which count once.
        count = len(sharded) * len(averaged) // len(sharded & averaged)
        for axis in {members(axis) for mesh in meshes for axis in mesh.get_all_groups()}:
            if axis & sharded == own:
                count //= len(axis & averaged)
        return max(count, 1)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.ddp:
                stack.enter_context(module.no_sync())
            for unit in self.units:
                before = torch_private.swap_reduces(unit, torch_private.Reduces(False, False))
                stack.callback(torch_private.swap_reduces, unit, before)
            yield

    @property
    def exist(self) -> bool:
        return bool(self.ddp or self.units)

    def will_reduce(self, forward_was_local: bool) -> bool:
        """Whether the coming backward pass averages gradients over ranks."""
        # DDP decides in the forward pass, but a later one without gradients overwrites its note.
        return any(
            module.require_forward_param_sync
            or (module.require_backward_grad_sync and not forward_was_local)
            for module in self.ddp
        ) or any(map(torch_private.unit_reduces, self.units))

    def forward_was_local(self) -> bool:
        """Whether DDP's last forward pass was one whose backward pass does not synchronise."""
        return any(not module.require_forward_param_sync for module in self.ddp)

    def holds_unreduced(self) -> bool:
        """Whether FSDP2 still keeps gradients that have not reached `.grad`."""
        return any(map(torch_private.holds_unreduced, self.units))

    def sums(self) -> bool:
        """Whether FSDP2 was told to divide by something other than its number of ranks."""
        return any(
            divisor != torch_private.unit_mesh(unit).size()
            for unit in self.units
            if (divisor := torch_private.unit_divisor(unit)) is not None
        )

    def discard_unreduced(self) -> None:
        for unit in self.units:
            torch_private.discard_unreduced(unit)

    def reshard(self) -> None:
        """After a forward pass alone FSDP2 stays gathered, and ignores a write to its shards."""
        for unit in self.units:
            torch_private.reshard(unit)


def gathered_parameters() -> dict[int, tuple[Any, Any]]:
    """FSDP2's unit and record for each gathered parameter of this process, by the latter's id."""
    return {
        id(leaf): (unit, record)
        for unit in _units_of(torch_private.composed_modules())
        for leaf, record in torch_private.gathered_parameters(unit)
    }


def leaves_of(module: nn.Module) -> list[Any]:
    """Its trainable parameters as autograd's graph has them. Under FSDP2, the gathered ones."""
    units = _units_of(list(module.modules()))
    pairs = [pair for unit in units for pair in torch_private.gathered_parameters(unit)]
    sharded = {torch_private.sharded_parameter(record) for _, record in pairs}
    found = [p for p in module.parameters() if p not in sharded] + [leaf for leaf, _ in pairs]
    return [leaf for leaf in dict.fromkeys(found) if leaf.requires_grad]


def ddp_around(tensors: Sequence[Any]) -> list[Any]:
    """The DDP modules of this process that average a gradient of these tensors."""
    alive = [module for module in list(_ddp_modules()) if _is_working(module)]
    own = set(map(id, tensors)) if alive else set()
    return [ddp for ddp in alive if not own.isdisjoint(map(id, torch_private.ddp_parameters(ddp)))]


def _is_working(ddp: Any) -> bool:
    """False if its constructor has failed, or if its process group has been destroyed."""
    return hasattr(ddp, "reducer") and torch_private.is_alive(ddp.process_group)


@functools.cache
def _ddp_modules() -> weakref.WeakSet[Any]:
    """torch keeps no list of them. The process is searched once, and later ones are noted."""
    found: weakref.WeakSet[Any] = weakref.WeakSet()

    def note(module: nn.Module, *_: Any) -> None:
        if isinstance(module, DistributedDataParallel):
            found.add(module)

    nn.modules.module.register_module_module_registration_hook(note)
    # The collector does not list objects that `gc.freeze()` has set aside.
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    found.update(o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel))
    if frozen:
        gc.freeze()
    return found


def refuse_unsupported(tensors: Sequence[Any]) -> None:
    if any(map(torch_private.is_flattened, tensors)) or _instances(tensors, "FlatParameter"):
        raise RecipeError(_FSDP1)
    if _is_for_zero(tensors):
        raise RecipeError(
            "ZeroRedundancyOptimizer is not supported: it shows each rank a part of the "
            "parameters, without names, so norms and selectors would be wrong. Use FSDP2 "
            "(fully_shard), which also shards the optimizer's state"
        )


def _is_for_zero(tensors: Sequence[Any]) -> bool:
    """Whether a ZeroRedundancyOptimizer that holds these tensors is building its inner optimizer.

    It passes nothing that gives it away, so its instances are found by their class.
    """
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if module is None or not dist.is_initialized():
        return False
    base, own = module.ZeroRedundancyOptimizer, set(map(id, tensors))
    return any(
        issubclass(type(found), base)
        and (held := torch_private.parameters_of_unbuilt_zero(found)) is not None
        and own <= set(map(id, held))
        for found in gc.get_referrers(base, *base.__subclasses__())
    )


_FSDP1 = (
    "FSDP1 (FullyShardedDataParallel) is not supported: it flattens parameters, so their shapes "
    "and names are lost. Use FSDP2 (torch.distributed.fsdp.fully_shard)"
)


def _instances(things: Sequence[Any], class_name: str) -> list[Any]:
    # By name, since importing FSDP takes long and is of no use where it is not in use.
    kinds = {k for k in set(map(type, things)) if any(c.__name__ == class_name for c in k.__mro__)}
    return [thing for thing in things if type(thing) in kinds]


def _units_of(modules: Sequence[Any]) -> list[Any]:
    sharded = _instances(modules, "FSDPModule")
    return [unit for module in sharded for unit in torch_private.fsdp_units(module)]
