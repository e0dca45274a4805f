"""A second device on a CPU, with the rules of CUDA or of Apple's MPS.

Its tensors say that they are on "meta", and each has a twin on the CPU that holds its values. An op
that mixes the two devices therefore fails as it would on a GPU, which `host_route.py` cannot show.
"""

import functools
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

# A dispatch mode imports it, which fails once `is_meta` is replaced.
import torch._dynamo
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from gradweld.params import watch

DEVICE = torch.device("meta")

_aten = torch.ops.aten
_MISSING_ON_MPS = _aten._linalg_eigh, _aten.linalg_qr, _aten._linalg_svd, _aten.segment_reduce
_TAKE_HOST_INDICES = _aten.index, _aten.index_put_, _aten._index_put_impl_


def _is_there(thing):
    return isinstance(thing, torch.Tensor) and thing.device == DEVICE


class SecondDevice(TorchDispatchMode):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        # The bytes that were copied to the host, and those that ops read or wrote on the device.
        self.downloaded = self.moved = 0
        # By the identity of a storage there: that storage, which keeps it valid, and its twin.
        self._storages = {}

    def twin(self, tensor):
        if not _is_there(tensor):
            return tensor
        with _disable_current_modes():
            return _over(self._storages[tensor.untyped_storage()._cdata][1], tensor, "cpu")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op = dict(kwargs or {}), func.overloadpacket
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        target = kwargs.get("device")
        if not (any(map(_is_there, given)) or target == DEVICE) or (func.is_view and not target):
            return func(*args, **kwargs)
        if op is _aten.copy_:
            self._copy(args[0].device, args[0].dtype, args[1])
        elif op is _aten._foreach_copy_:
            for to, source in zip(*args[:2], strict=True):
                self._copy(to.device, to.dtype, source)
        elif op is _aten._to_copy:
            self._copy(target or args[0].device, kwargs.get("dtype", args[0].dtype), args[0])
        elif not target:
            self._check(func, args, kwargs, given)

        twins = {id(x): self.twin(x) for x in given}
        on_host = tree_map(lambda x: twins.get(id(x), x), (args, kwargs))
        result = func(*on_host[0], **on_host[1] | ({"device": "cpu"} if target else {}))
        if target in (None, DEVICE):
            originals = {id(twins[id(x)]): x for x in given}
            result = tree_map(lambda x: self._placed(x, originals, func), result)
        inputs = args, {key: value for key, value in kwargs.items() if key != "out"}
        touched = tree_leaves(args if "copy_" in op.__name__ else (inputs, result))
        if "empty" not in op.__name__:
            self.moved += sum(x.nbytes for x in touched if _is_there(x))
        return result

    def _copy(self, device, dtype, source):
        if _is_there(source) and device != DEVICE:
            self.downloaded += source.nbytes
            if self.kind == "mps" and dtype is torch.float64:
                raise TypeError("MPS converts on the device, where it has no float64")

    def _check(self, func, args, kwargs, given):
        op = func.overloadpacket
        if self.kind == "mps" and op in _MISSING_ON_MPS:
            raise NotImplementedError(f"MPS lacks {func}")
        here = [x for x in given if x.ndim and not _is_there(x)]
        written = tree_leaves(kwargs.get("out", args[0]))[0] if func._schema.is_mutable else None
        is_mixed = here and not (op in _TAKE_HOST_INDICES and _is_there(args[0]))
        if is_mixed or not (written is None or _is_there(written)):
            raise RuntimeError(f"{func} got tensors on two devices")

    def _placed(self, result, originals, func):
        if not isinstance(result, torch.Tensor) or id(result) in originals:
            return originals.get(id(result), result)
        if self.kind == "mps" and result.dtype is torch.float64:
            raise TypeError(f"MPS has no float64, in {func}")
        own = result.untyped_storage()
        shared = (x.untyped_storage() for x in originals.values() if _is_there(x))
        there = next((s for s in shared if self._storages[s._cdata][1]._cdata == own._cdata), None)
        if there is None:
            there = torch.empty(own.nbytes(), dtype=torch.uint8, device=DEVICE).untyped_storage()
            self._storages[there._cdata] = there, own
        return _over(there, result, DEVICE)


def _over(storage, like, device):
    empty = torch.empty(0, dtype=like.dtype, device=device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def _by_way_of_the_host(make):
    """These make a tensor on "meta" without an op, and so without its values."""

    @functools.wraps(make)
    def made(*args, device=None, **kwargs):
        if device is not None and torch.device(device) == DEVICE:
            return make(*args, **kwargs).to(DEVICE)
        return make(*args, device=device, **kwargs)

    return made


@contextmanager
def second_device(kind):
    mode, address, autocast = SecondDevice(kind), torch.Tensor.data_ptr, torch.autocast
    replacements = [
        (torch.Tensor, "data_ptr", lambda tensor: address(mode.twin(tensor))),
        (torch.Tensor, "is_meta", False),
        (torch.Tensor, "is_mps", property(lambda tensor: kind == "mps" and _is_there(tensor))),
        (torch, "tensor", _by_way_of_the_host(torch.tensor)),
        (torch, "as_tensor", _by_way_of_the_host(torch.as_tensor)),
        (torch, "autocast", lambda _, **options: autocast("cpu", **options)),
        # It reads addresses from torch's own structures, where these tensors have none.
        (watch, "native_works", lambda: False),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield stack.enter_context(mode)
