"""Two ranks on unequal shares of each batch, beside one process on the whole of it.

With two GPUs they talk through NCCL. Otherwise they share the device, and talk through gloo.
"""

import functools
import os
import socket
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gradweld as gw
from gradweld.tools.selfcheck import model
from gradweld.tools.selfcheck.parts import Checks, Figures, skipped

_LAYOUTS, _STEPS = ("DDP", "DDP with shard_state", "FSDP2"), 4


def checks(device: torch.device) -> Checks:
    if not dist.is_available() or device.type not in ("cpu", "cuda"):
        return {"two ranks": skipped("they need torch.distributed, and a CPU or CUDA")}
    return {name: functools.partial(_check, device, name) for name in _LAYOUTS}


def _check(device: torch.device, layout: str) -> Figures:
    found, problem = _on_two_ranks(device)
    if layout not in found:
        raise RuntimeError("the ranks have not come this far") from problem
    start, alone = model.weights(model.make(device, torch.float64)), _trained(device, None)
    error = model.error(found[layout], alone, start)
    return {"error": error, "limit": 1e-6, "through": _backend(device)}


@functools.cache
def _on_two_ranks(device: torch.device) -> tuple[dict[str, torch.Tensor], Exception | None]:
    """The final weights by layout, and what has stopped the ranks, if anything has."""
    problem = None
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_run_rank, (device, Path(folder)), 2)  # type: ignore[attr-defined,no-untyped-call]
        except Exception as error:
            problem = error
        return {path.stem: torch.load(path) for path in Path(folder).glob("*.pt")}, problem


def _backend(device: torch.device) -> str:
    has_two = device.type == "cuda" and torch.cuda.device_count() > 1
    return "nccl" if has_two and dist.is_nccl_available() else "gloo"


def _run_rank(rank: int, device: torch.device, folder: Path) -> None:
    torch.set_num_threads(1)
    for loopback in (name for _, name in socket.if_nameindex() if name in ("lo", "lo0")):
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if (backend := _backend(device)) == "nccl":
        device = torch.device("cuda", (device.index + rank) % torch.cuda.device_count())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, (folder / "store").as_uri(), world_size=2, rank=rank)
    for layout in _LAYOUTS:
        weights = _trained(device, layout)
        if not rank:
            torch.save(weights, folder / f"{layout}.pt")
    dist.barrier()
    # Tearing down DDP's threads at exit can abort, and is not what is checked.
    os._exit(0)


def _trained(device: torch.device, layout: str | None) -> torch.Tensor:
    net: nn.Module = model.make(device, torch.float64)
    recipe = gw.presets.pretrain(net, steps=_STEPS)
    if layout == "FSDP2":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(net, mesh=init_device_mesh(device.type, (2,)))
    elif layout is not None:
        net = nn.parallel.DistributedDataParallel(net)
    opt = gw.Optimizer(net, recipe, shard_state=layout == "DDP with shard_state")
    for step in range(_STEPS):
        rows = model.batch(step, device)
        rows = rows if layout is None else rows.tensor_split([3])[dist.get_rank()]
        opt.backward(net(rows), weight=len(rows))
        opt.step()
        opt.zero_grad()
    return model.weights(net)
