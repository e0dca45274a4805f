"""Every use of a private name of torch's. A release of torch may change any of them.

Where one is gone, its function raises an error that says so, and the features that do not need
it go on working. `tests/test_torch_private.py` checks that no other module has such a name.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm as SpectralNormHook

from gradweld.errors import RecipeError

P = ParamSpec("P")
T = TypeVar("T")

# Under these names torch.compile, activation checkpointing and FSDP1 keep the module they wrap.
WRAPPER_SEGMENTS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
# The functions through which `get_state_dict` and `set_state_dict` reach an optimizer.
DCP_CALLS = "_get_optim_state_dict", "_load_optim_state_dict"


def _clear_error(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError) as error:
            raise RecipeError(
                f"this needs a private part of torch that torch {torch.__version__} lacks "
                f"({error}). Upgrade gradweld, or install an older torch"
            ) from error

    return call


def _assign(owner: Any, name: str, value: Any) -> None:
    """Unlike `setattr`, it fails if torch no longer has the attribute, and so would ignore it."""
    getattr(owner, name)
    setattr(owner, name, value)


def _wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    setattr(owner, name, wrapper(getattr(owner, name)))


# Tensors


@_clear_error
def version(tensor: torch.Tensor) -> int:
    """It goes up with each in-place op."""
    return tensor._version


@_clear_error
def versions(tensors: Iterable[torch.Tensor | None]) -> list[int | None]:
    return [None if tensor is None else tensor._version for tensor in tensors]


# The public function is a Python call more, in a step that has only a few dozen.
increment_versions: Callable[[list[torch.Tensor]], None] = getattr(
    torch._C, "_increment_version", torch.autograd.graph.increment_version
)


@_clear_error
def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


@_clear_error
def is_symbolic_zero(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


@_clear_error
def uncoalesced_values(sparse: torch.Tensor) -> torch.Tensor:
    return sparse._values()


@_clear_error
def uncoalesced_indices(sparse: torch.Tensor) -> torch.Tensor:
    return sparse._indices()


@_clear_error
def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


@_clear_error
def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    return torch._lazy_clone(tensor)


@_clear_error
def record_address(thing: Any) -> int:
    """Where the `TensorImpl` of a tensor lies, or the `StorageImpl` of a storage."""
    return thing._cdata  # type: ignore[no-any-return]


@_clear_error
def dispatch_keys(tensor: torch.Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


@_clear_error
def wrap_moves_to_shared_memory(wrapper: Callable[[Any], Any]) -> None:
    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        _wrap(torch.UntypedStorage, name, wrapper)


@_clear_error
def foreach(name: str) -> Callable[..., Any]:
    """The op on lists of tensors, such as `"copy_"`."""
    return getattr(torch, f"_foreach_{name}")  # type: ignore[no-any-return]


@_clear_error
def pytree() -> Any:
    from torch.utils import _pytree

    return _pytree


@_clear_error
def extension_path() -> str:
    """The file of the native library that Python imports."""
    return torch._C.__file__


# Modules, autograd and optimizers


@_clear_error
def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    return module._parameters


@_clear_error
def children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike `named_children`, it has every name of a child that has several."""
    return module._modules


@_clear_error
def is_convolution(kind: type) -> bool:
    return issubclass(kind, nn.modules.conv._ConvNd)


@_clear_error
def will_accumulate(leaf: torch.Tensor) -> bool:
    """From inside a backward pass: whether the pass will add to this leaf's `.grad`."""
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        # This is how torch answers for an input of `torch.autograd.grad`.
        return False


@_clear_error
def reentrant_checkpoint_node() -> type:
    from torch.utils.checkpoint import CheckpointFunction

    return CheckpointFunction._backward_cls


@_clear_error
def queue_after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@_clear_error
def hooks(optimizer: torch.optim.Optimizer, event: str) -> list[Any]:
    """Those that were registered for an event such as `"state_dict_pre"`."""
    return list(getattr(optimizer, f"_optimizer_{event}_hooks").values())


@_clear_error
def run_first(optimizer: torch.optim.Optimizer, event: str, hook_id: int) -> None:
    getattr(optimizer, f"_optimizer_{event}_hooks").move_to_end(hook_id, last=False)


def is_step_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or the profiler may need torch's wrapper around `step`."""
    try:
        module = sys.modules["torch.optim.optimizer"]
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or module._global_optimizer_pre_hooks
            or module._global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        )
    except AttributeError:
        return True


# DTensors


@_clear_error
def check_dtensor(tensor: Any) -> None:
    """Without these attributes, the functions below would take it for a plain tensor."""
    _ = tensor._local_tensor, tensor._spec


def local_tensor(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def local_tensors(tensors: Sequence[Any]) -> list[Any]:
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def specs(tensors: Iterable[Any]) -> list[Any]:
    """For each DTensor an object with its `mesh` and `placements`, and None for anything else."""
    return list(map(getattr, tensors, repeat("_spec"), repeat(None)))


@_clear_error
def dtensor_in_place(
    part: torch.Tensor, mesh: Any, placements: Any, shape: torch.Size, stride: tuple[int, ...]
) -> torch.Tensor:
    """As `DTensor.from_local`, which would move `part` to the mesh's device."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, tuple(placements), tensor_meta=TensorMeta(shape, stride, part.dtype))
    return DTensor(part.detach(), spec, requires_grad=False)


@_clear_error
def local_sizes_and_offsets(shape: torch.Size, mesh: Any, placements: Any) -> tuple[Any, Any]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(shape, mesh, placements)


# Process groups, DDP and pipelines


@_clear_error
def device_types(group: Any) -> list[str]:
    """Those for which a process group has a back end."""
    return [device.type for device in group._device_types]


@_clear_error
def is_alive(group: Any) -> bool:
    return group in torch.distributed.distributed_c10d._world.pg_map


@_clear_error
def ddp_parameters(ddp: Any) -> Sequence[torch.Tensor]:
    return ddp._module_parameters  # type: ignore[no-any-return]


@_clear_error
def join_channel(join: Any) -> tuple[Any, torch.device] | None:
    """The process group and the device of a `Join`'s messages, or None if it is disabled."""
    return (join._process_group, join._device) if join._enable else None


@_clear_error
def wrap_join_count(join_class: type, wrapper: Callable[[Any], Any]) -> None:
    """Wraps the method in which a rank that has joined counts those that have not."""
    _wrap(join_class, "_get_num_nonjoined_procs", wrapper)


def parameters_of_unbuilt_zero(zero: Any) -> Sequence[torch.Tensor] | None:
    """Those of a ZeroRedundancyOptimizer, if it is building its inner optimizer just now."""
    is_building = hasattr(zero, "_optim_constructor") and not hasattr(zero, "optim")
    return getattr(zero, "_all_params", None) if is_building else None


@_clear_error
def schedule_loss(schedule: Any) -> Any:
    return schedule._loss_fn


@_clear_error
def set_schedule_loss(schedule: Any, function: Callable[..., Any]) -> None:
    _assign(schedule, "_loss_fn", function)


@_clear_error
def schedule_stages(schedule: Any) -> Sequence[Any]:
    return schedule._stages if hasattr(schedule, "_stages") else [schedule._stage]


# FSDP. A *unit* is FSDP2's group of parameters that are gathered and reduced together. Its class
# is private, and so are all its attributes.


def is_flattened(tensor: torch.Tensor) -> bool:
    """Whether FSDP1 has made it a part of a flat parameter."""
    return getattr(tensor, "_fsdp_flattened", False)


@_clear_error
def composed_modules() -> list[nn.Module]:
    """All living modules that `fully_shard` or its kin were applied to."""
    if "torch.distributed.fsdp" not in sys.modules:
        return []
    from torch.distributed._composable_state import _module_state_mapping

    return list(_module_state_mapping)


@_clear_error
def fsdp_units(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    # Older releases have at most one.
    units = getattr(state, "_fsdp_param_groups", None)
    return [u for u in ([state._fsdp_param_group] if units is None else units) if u is not None]


@_clear_error
def unit_parameters(unit: Any) -> list[torch.Tensor]:
    return [parameter.sharded_param for parameter in unit.fsdp_params]


@_clear_error
def gathered_parameters(unit: Any) -> list[tuple[torch.Tensor, Any]]:
    """The leaves of autograd's graph, each with FSDP2's record of its parameter."""
    pairs = ((getattr(record, "_unsharded_param", None), record) for record in unit.fsdp_params)
    return [(leaf, record) for leaf, record in pairs if leaf is not None]


@_clear_error
def sharded_parameter(record: Any) -> torch.Tensor:
    return record.sharded_param  # type: ignore[no-any-return]


@_clear_error
def unreduced_gradients(parameters: Iterable[tuple[Any, Any]]) -> list[torch.Tensor]:
    """What FSDP2 holds back from `.grad` for these parameters, each a unit and a record."""
    found: list[Any] = []
    for unit, record in parameters:
        found += unit._partial_reduce_output, record.unsharded_accumulated_grad
        found.append(record._unsharded_param.grad)
    return list({id(gradient): gradient for gradient in found if gradient is not None}.values())


@_clear_error
def unit_reduces(unit: Any) -> bool:
    return unit.reduce_grads  # type: ignore[no-any-return]


@_clear_error
def unit_mesh(unit: Any) -> Any:
    return unit.mesh_info.mesh


@_clear_error
def unit_divisor(unit: Any) -> float | None:
    """What the user has told it to divide the summed gradients by."""
    return unit.gradient_divide_factor  # type: ignore[no-any-return]


class Reduces(NamedTuple):
    """Whether a unit's backward pass reduces gradients over its shards, and over its replicas."""

    shards: bool
    replicas: bool


@_clear_error
def swap_reduces(unit: Any, new: Reduces) -> Reduces:
    old = Reduces(unit.reduce_grads, unit.all_reduce_grads)
    unit.reduce_grads, unit.all_reduce_grads = new
    return old


@_clear_error
def reshard(unit: Any) -> None:
    if not unit.is_sharded:
        unit.reshard()


@_clear_error
def holds_unreduced(unit: Any) -> bool:
    if unit._partial_reduce_output is not None:
        return True
    for parameter in unit.fsdp_params:
        if _is_unreduced(parameter):
            return True
        # A unit is reduced as a whole, so one parameter that is in use speaks for the rest.
        if parameter.sharded_param.grad is not None:
            break
    return False


@_clear_error
def discard_unreduced(unit: Any) -> None:
    _assign(unit, "_partial_reduce_output", None)
    for parameter in filter(_is_unreduced, unit.fsdp_params):
        parameter._unsharded_param.grad = None
        # In torch 2.16 this is another name for that gradient, and cannot be assigned.
        if parameter.unsharded_accumulated_grad is not None:
            parameter.unsharded_accumulated_grad = None


def _is_unreduced(parameter: Any) -> bool:
    # The gathered parameter exists from the first forward pass on.
    gathered = getattr(parameter, "_unsharded_param", None)
    return gathered is not None and (
        gathered.grad is not None or parameter.unsharded_accumulated_grad is not None
    )


class SpectralNorm(NamedTuple):
    # The module that iterates on u and v while it is in training mode.
    owner: nn.Module
    weight: torch.Tensor
    u: torch.Tensor
    v: torch.Tensor
    dim: int
    # The parametrizations that the weight goes through first.
    before: Sequence[nn.Module] = ()


@_clear_error
def spectral_norms(model: nn.Module) -> list[SpectralNorm]:
    """In both of torch's forms: a hook, and a parametrization."""
    found = []
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNormHook):
                weight, u, v = (getattr(module, f"{hook.name}_{key}") for key in ("orig", "u", "v"))
                found.append(SpectralNorm(module, weight, u, v, hook.dim))
        if isinstance(module, nn.utils.parametrize.ParametrizationList) and module.is_tensor:
            for i, each in enumerate(chain := list(module)):
                if isinstance(each, nn.utils.parametrizations._SpectralNorm) and each._buffers:
                    vectors = each._u, each._v
                    found.append(SpectralNorm(each, module.original, *vectors, each.dim, chain[:i]))
    return found
