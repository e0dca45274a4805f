"""Matrix products at a device's best speed: in which type, and how to use a result's symmetry."""

from __future__ import annotations

import functools
import math
import os

import torch

# What oneDNN may be limited to, and then emulates bf16 at a fraction of the speed of fp32.
_WITHOUT_BF16 = "SSE41 AVX AVX2 AVX2_VNNI AVX2_VNNI_2 AVX512_CORE AVX512_CORE_VNNI".split()  # noqa: SIM905
# Narrower panels lose more to each product's overhead than they skip.
_PANEL, _MOST_PANELS = 128, 8
# The multiplications in a whole product from which panels save time. They do not follow the number
# of threads, which may differ between replicas that must round alike.
_LEAST_WORK = {torch.bfloat16: 2**27, torch.float32: 2**25, torch.float64: 2**24}


def fastest_type(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The device's fastest type with at least the precision of bf16. fp64 stays as it is."""
    if dtype is torch.float64:
        return dtype
    if device.type == "cuda":
        has_bf16 = torch.version.hip or torch.cuda.get_device_capability(device) >= (8,)
        return torch.bfloat16 if has_bf16 else torch.float16
    return torch.float32 if device.type == "cpu" and not has_native_bf16() else torch.bfloat16


def has_native_bf16() -> bool:
    """Whether torch multiplies bf16 matrices with the CPU's instructions for that."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    onednn = torch.backends.mkldnn
    return (
        _cpu_has("avx512_bf16", "amx_bf16", "bf16")
        and bool(onednn.is_available() and onednn.enabled)  # type: ignore[no-untyped-call]
        and limit.upper() not in _WITHOUT_BF16
    )


@functools.cache
def _cpu_has(*features: str) -> bool:
    return any(map(torch.cpu.get_capabilities().get, features))


def symmetric(
    a: torch.Tensor,
    b: torch.Tensor,
    plus: torch.Tensor | None = None,
    beta: float = 1.0,
    alpha: float = 1.0,
) -> torch.Tensor:
    """ab, or beta plus + alpha ab, for a result that is symmetric. They may be stacks.

    Where it saves time, only panels on and below the diagonal are computed, and then mirrored.
    """
    if not _has_panels(a):
        return a @ b if plus is None else added(plus, a, b, beta, alpha)
    size = a.shape[-2]
    width = _PANEL * -(-size // (_PANEL * _MOST_PANELS))
    out = a.new_empty(*a.shape[:-1], size) if plus is None else plus.clone()
    beta = 0 if plus is None else beta
    for left, right, each in zip(a, b, out, strict=True) if a.ndim > 2 else [(a, b, out)]:
        for start in range(0, size, width):
            stop = start + width
            panel = each[start:, start:stop]
            panel.addmm_(left[start:], right[:, start:stop], beta=beta, alpha=alpha)
            if stop < size:
                each[start:stop, stop:] = panel[width:].T
    return out


def _has_panels(a: torch.Tensor) -> bool:
    size, inner = a.shape[-2:]
    # A GPU or a matrix unit multiplies a panel in less time than it takes to start and mirror it.
    if not a.is_cpu or (a.dtype is torch.bfloat16 and _cpu_has("amx_bf16")):
        return False
    return size >= 2 * _PANEL and size * size * inner >= _LEAST_WORK.get(a.dtype, math.inf)


def added(
    plus: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: float, alpha: float = 1.0
) -> torch.Tensor:
    """beta plus + alpha ab, for matrices or stacks."""
    return (torch.baddbmm if a.ndim > 2 else torch.addmm)(plus, a, b, beta=beta, alpha=alpha)
