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

from gradweld.distributed.collectives import members
from gradweld.errors import RecipeError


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
            for unit in _units_of(_composed_modules())
            if any(id(parameter.sharded_param) in own for parameter in unit.fsdp_params)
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
        if not (self.ddp or self.units):
            return None
        own = {dist.get_rank()}
        by_fsdp = (set(unit.mesh_info.mesh.mesh.flatten().tolist()) for unit in self.units)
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
        before = [(unit, unit.reduce_grads, unit.all_reduce_grads) for unit in self.units]
        with ExitStack() as stack:
            for module in self.ddp:
                stack.enter_context(module.no_sync())
            try:
                for unit in self.units:
                    unit.reduce_grads = unit.all_reduce_grads = False
                yield
            finally:
                for unit, scatter, across in before:
                    unit.reduce_grads, unit.all_reduce_grads = scatter, across

    def forward_was_local(self) -> bool:
        """Whether DDP's last forward pass was one whose backward pass does not synchronise."""
        return any(not module.require_forward_param_sync for module in self.ddp)

    def holds_unreduced(self) -> bool:
        """Whether FSDP2 still keeps gradients that have not reached `.grad`."""
        return any(map(_holds_unreduced, self.units))

    def sums(self) -> bool:
        """Whether FSDP2 was told to divide by something other than its number of ranks."""
        return any(
            unit.gradient_divide_factor != unit.mesh_info.mesh.size()
            for unit in self.units
            if unit.gradient_divide_factor is not None
        )

    def discard_unreduced(self) -> None:
        for unit in self.units:
            unit._partial_reduce_output = None
            for parameter in filter(_unreduced, unit.fsdp_params):
                parameter.unsharded_accumulated_grad = parameter._unsharded_param.grad = None

    def reshard(self) -> None:
        """After a forward pass alone FSDP2 stays gathered, and ignores a write to its shards."""
        for unit in self.units:
            if not unit.is_sharded:
                unit.reshard()


def ddp_around(tensors: Sequence[Any]) -> list[Any]:
    """The DDP modules of this process that average a gradient of these tensors."""
    alive = [module for module in list(_ddp_modules()) if _is_working(module)]
    own = set(map(id, tensors)) if alive else set()
    return [module for module in alive if not own.isdisjoint(map(id, module._module_parameters))]


def _is_working(ddp: Any) -> bool:
    """False if its constructor has failed, or if its process group has been destroyed."""
    return hasattr(ddp, "reducer") and ddp.process_group in dist.distributed_c10d._world.pg_map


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
    flattened = any(getattr(tensor, "_fsdp_flattened", False) for tensor in tensors)
    if flattened or _instances(tensors, "FlatParameter"):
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
        and hasattr(found, "_optim_constructor")
        and not hasattr(found, "optim")
        and own <= set(map(id, found._all_params))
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


def _composed_modules() -> list[nn.Module]:
    """All living modules that `fully_shard` or its kin were applied to."""
    registry = sys.modules.get("torch.distributed._composable_state")
    return list(getattr(registry, "_module_state_mapping", ()))


def _units_of(modules: Sequence[Any]) -> list[Any]:
    units: list[Any] = []
    for state in (module._get_fsdp_state() for module in _instances(modules, "FSDPModule")):
        several = getattr(state, "_fsdp_param_groups", None)
        units += [state._fsdp_param_group] if several is None else several
    return [unit for unit in units if unit is not None]


def _holds_unreduced(unit: Any) -> bool:
    if unit._partial_reduce_output is not None:
        return True
    for parameter in unit.fsdp_params:
        if _unreduced(parameter):
            return True
        # A unit is reduced as a whole, so one parameter that is in use speaks for the rest.
        if parameter.sharded_param.grad is not None:
            break
    return False


def _unreduced(parameter: Any) -> bool:
    gathered = getattr(parameter, "_unsharded_param", None)
    return gathered is not None and (
        gathered.grad is not None or parameter.unsharded_accumulated_grad is not None
    )
