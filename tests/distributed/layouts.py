"""The ways to spread the language model over ranks, behind one interface."""

import functools
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
)
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import gradweld as gw
from tests.distributed import language
from tests.distributed.language import LENGTH, ROWS, TIE, Block, parts, summed_loss, tokens
from tests.distributed.worlds import on_ranks


@functools.cache
def mesh(*shape):
    """By default, one axis over all ranks."""
    names = ("outer", "inner")[: len(shape) or 1]
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


@dataclass
class Layout:
    """Every rank runs the whole model, on the share of the batch that its replica has."""

    model: nn.Module
    # The axis along which ranks see different data, if there is one.
    data: Any = None
    micro_batches: int = 2
    always_sync: bool = False
    keywords: dict = field(default_factory=dict)

    def optimizer(self, recipe, **keywords):
        return gw.Optimizer(self.model, recipe, **self.keywords | keywords)

    def share(self, batch):
        if self.data is None:
            return batch
        return parts(batch, self.data.size())[self.data.get_local_rank()]

    def backward(self, opt, batch):
        for i, part in enumerate(parts(self.share(batch), self.micro_batches), 1):
            with opt.no_sync(i < self.micro_batches and not self.always_sync):
                opt.backward(language.mean_loss(self.model, part), weight=tokens(part))

    def train(self, opt, batches):
        reports = []
        for batch in batches:
            self.backward(opt, batch)
            opt.step()
            opt.zero_grad()
            reports.append(opt.report)
        return reports


@dataclass
class Pipeline(Layout):
    """`micro_batches` counts the calls of the schedule, each of which splits its share again."""

    schedule: Any = None
    first: bool = False
    last: bool = False

    def backward(self, opt, batch):
        for part in parts(self.share(batch), self.micro_batches):
            inputs = [part[0]] if self.first else []
            labels = {"target": part[1], "weight": tokens(part)} if self.last else {}
            opt.run_schedule(self.schedule, *inputs, **labels)


def shard(model, over, **options):
    for block in (module for module in model.children() if isinstance(module, Block)):
        fully_shard(block, mesh=over, **options)
    return fully_shard(model, mesh=over, **options)


def split_tensors(model, over):
    """The norms' gradients become partial sums. The embedding, head and gains stay plain."""
    for block in (model.first, model.second):
        scatter = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
        parallelize_module(block.norm, over, scatter)
        plan = {"norm": SequenceParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, over, plan)
    return model


def accumulation(model):
    return Layout(model, micro_batches=4, keywords={"group": "local"})


def ddp(model, always_sync=False, **options):
    return Layout(DistributedDataParallel(model, **options), mesh(), always_sync=always_sync)


def fsdp(model, always_sync=False, **options):
    return Layout(shard(model, mesh(), **options), mesh(), always_sync=always_sync)


def hsdp(model):
    return Layout(shard(model, mesh(2, 2)), mesh())


def tensor_parallel(model):
    return Layout(split_tensors(model, mesh()))


def fsdp_tensor_parallel(model):
    data, tensor = mesh(2, 2)["outer"], mesh(2, 2)["inner"]
    return Layout(shard(split_tensors(model, tensor), data), data)


def pipeline(model, schedule=Schedule1F1B, calls=1, replicate=None, cuts=None):
    """`replicate` is "ddp" or "fsdp", for two stages with two replicas each."""
    stages, data = (mesh(2, 2)["outer"], mesh(2, 2)["inner"]) if replicate else (mesh(), None)
    rank, count = stages.get_local_rank(), stages.size()
    keywords = {
        "stages": stages,
        "tied": [TIE] if model.head.weight is model.embed.weight else None,
    }
    cuts = cuts or range(0, len(model) + 1, len(model) // count)
    part, shapes = model[cuts[rank] : cuts[rank + 1]], {}
    if replicate == "fsdp":
        shard(part, data)
    if replicate == "ddp":
        # The trial pass with which a stage finds its shapes would confuse DDP.
        given = model[: cuts[rank]](torch.zeros(ROWS // 2 // calls // 2, LENGTH, dtype=torch.long))
        shapes = {"input_args": given, "output_args": part(given)}
        part = DistributedDataParallel(part, process_group=data.get_group())
    stage = PipelineStage(
        part, rank, count, torch.device("cpu"), group=stages.get_group(), **shapes
    )
    ends = {"first": rank == 0, "last": rank == count - 1}
    runner = schedule(stage, count, loss_fn=summed_loss)
    return Pipeline(part, data, calls, keywords=keywords, schedule=runner, **ends)


def interleaved(model):
    """Each of two ranks runs two stages."""
    rank, names = dist.get_rank(), [name for name, _ in model.named_children()]
    own = (rank, rank + 2)
    stages = [PipelineStage(model[i], i, 4, torch.device("cpu")) for i in own]
    return Pipeline(
        nn.ModuleDict({names[i]: model[i] for i in own}),
        keywords={"stages": mesh()},
        schedule=ScheduleInterleaved1F1B(stages, 4, loss_fn=summed_loss),
        first=rank == 0,
        last=rank == 1,
    )


# By name: the number of ranks, and what spreads a model over them.
LAYOUTS = {
    "accumulation": (2, accumulation),
    "ddp": (2, ddp),
    "ddp_bucket_view": (2, functools.partial(ddp, gradient_as_bucket_view=True)),
    "ddp_always_sync": (2, functools.partial(ddp, always_sync=True)),
    "ddp_both": (2, functools.partial(ddp, always_sync=True, gradient_as_bucket_view=True)),
    "fsdp": (2, fsdp),
    "fsdp_always_sync": (2, functools.partial(fsdp, always_sync=True)),
    "fsdp_offload": (2, functools.partial(fsdp, offload_policy=CPUOffloadPolicy(pin_memory=False))),
    "fsdp_4": (4, fsdp),
    "hsdp": (4, hsdp),
    "tensor_parallel": (2, tensor_parallel),
    "fsdp_tensor_parallel": (4, fsdp_tensor_parallel),
    "1f1b": (2, pipeline),
    "1f1b_4": (4, pipeline),
    "gpipe_two_calls": (2, functools.partial(pipeline, schedule=ScheduleGPipe, calls=2)),
    "interleaved": (2, interleaved),
    "pipeline_ddp": (4, functools.partial(pipeline, replicate="ddp", calls=2)),
    "pipeline_fsdp": (4, functools.partial(pipeline, replicate="fsdp", calls=2)),
}


def spread(name, *args, **kwargs):
    return LAYOUTS[name][1](language.make_model(*args, **kwargs))


def in_layouts(*names, spoils=False):
    """Runs a test for each `layout`, on as many ranks as that takes."""
    ranks = on_ranks(lambda layout, **_: LAYOUTS[layout][0], spoils)
    return lambda body: pytest.mark.parametrize("layout", names)(ranks(body))
