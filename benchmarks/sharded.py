"""Two ranks, against torch: FSDP2, replicas with sharded state, and Muon's owners."""

from __future__ import annotations

import datetime
import itertools
import os
import socket
import tempfile
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import gradweld as gw
from benchmarks import workloads
from benchmarks.harness import Step, race, report_speedup
from benchmarks.peers import fastest_muon
from benchmarks.workloads import GPT2, MANY

RANKS = 2
# The tensors in one FSDP2 unit: those of a GPT-2 block.
UNIT = 12


class _Unit(nn.Module):
    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + sum(weight.square().sum() for weight in self.weights)


def _sharded(shapes: workloads.Shapes, mesh: DeviceMesh) -> nn.Module:
    """A model with the gradients of a real backward pass, laid out as FSDP2 leaves them."""
    weights = (nn.Parameter(p.detach()) for p in workloads.parameters(shapes).values())
    model = nn.Sequential()
    while unit := list(itertools.islice(weights, UNIT)):
        model.append(fully_shard(_Unit(unit), mesh=mesh))
    fully_shard(model, mesh=mesh)(torch.zeros((), device=mesh.device_type)).backward()
    return model


def _torch_stack(model: nn.Module) -> Step:
    params = list(model.parameters())
    adamw = torch.optim.AdamW(params, lr=1e-4, fused=True)

    def step() -> None:
        nn.utils.clip_grad_norm_(params, 1.0)
        adamw.step()

    return step


def run(device: str) -> None:
    if device != "cpu" and torch.accelerator.device_count() < RANKS:
        print(f"skipped: it needs {RANKS} devices")
        return
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (torch.device(device).type, folder), RANKS)


def _rank(rank: int, device: str, folder: str) -> None:
    on_cpu = device == "cpu"
    torch.set_num_threads(1)
    if not on_cpu:
        torch.accelerator.set_device_index(rank)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=dist.FileStore(os.path.join(folder, "store"), RANKS),
        rank=rank,
        world_size=RANKS,
        timeout=datetime.timedelta(minutes=5),
    )
    mesh = init_device_mesh(device, (RANKS,))
    for work, shapes, target in (("GPT-2", GPT2, 1.15), ("2,000 of 32x32", MANY, 6)):
        recipe = [gw.clip_norm(1.0), gw.adamw(lr=1e-4)]
        contenders = {
            "gradweld": gw.Optimizer(_sharded(shapes, mesh), recipe).step,
            "torch": _torch_stack(_sharded(shapes, mesh)),
        }
        # torch's first step, which is not timed, takes most of a minute on 2,000 DTensors.
        # Both steps hold an all-reduce, so rank 0's times include its wait for the other.
        result = race(contenders, 30, device)
        if rank == 0:
            title = f"FSDP2, {work}, clip + AdamW"
            report_speedup(title, result, "torch", target if on_cpu else None)
    for work, contenders, peer, target in _further(mesh):
        result = race(contenders, 15, device)
        if rank == 0:
            report_speedup(work, result, peer, target)
    dist.destroy_process_group()


def _further(mesh: DeviceMesh) -> Iterator[tuple[str, dict[str, Step], str, float | None]]:
    def replicas(shapes: workloads.Shapes) -> list[nn.Parameter]:
        return list(workloads.parameters(shapes, mesh.device_type).values())

    for work, shapes in ("GPT-2", GPT2), ("2,000 of 32x32", MANY):
        ours = gw.Optimizer(replicas(shapes), [gw.adamw(1e-4)], group=mesh, shard_state=True)
        zero = ZeroRedundancyOptimizer(replicas(shapes), torch.optim.AdamW, lr=1e-4, fused=True)
        yield f"shard_state, {work}, AdamW", {"gradweld": ours.step, "ZeRO": zero.step}, "ZeRO", 1

    blocks = workloads.transformer(384, 4, 1, 1)
    hidden = {name: shape for name, shape in blocks.items() if len(shape) == 2 and shape[0] > 1}
    for work, build in ("DDP", replicas), ("FSDP2", lambda s: [*_sharded(s, mesh).parameters()]):
        contenders: dict[str, Step] = {
            "gradweld": gw.Optimizer(build(hidden), [gw.muon()], group=mesh).step,
            "torch": fastest_muon(mesh.device_type)(build(hidden)).step,
        }
        yield f"{work}, Muon on 16 matrices of width 384", contenders, "torch", None
