"""The same training under DDP, FSDP2 or a pipeline, beside the error of the usual recipe.

    torchrun --nproc-per-node 2 examples/distributed.py --layout ddp

Each layout prints the loss curve of one process that sees whole batches.
"""

import argparse
import os
import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator

import corpus
import torch
import torch.distributed as dist
from byte_model import ByteModel, count_tokens, summed_cross_entropy, summed_loss
from corpus import Batch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel

import gradweld as gw

MAX_NORM, LR, MOMENTUM = 0.5, 0.1, 0.9
RANKS, MICRO_BATCHES, PASSAGES, CONTEXT = 2, 4, 16, 64
RECIPE = [gw.clip_norm(MAX_NORM), gw.sgd(lr=LR, momentum=MOMENTUM)]


class Replicas:
    """DDP or FSDP2: each rank runs the whole model on half of the micro-batches."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.opt = gw.Optimizer(model, RECIPE)

    def backward(self, batch: Batch) -> float:
        """Adds this rank's gradients, and gives its part of the summed loss."""
        own, total = micro_batches(batch)[dist.get_rank() :: RANKS], 0.0
        for part in own:
            with self.opt.no_sync(part is not own[-1]):
                loss, tokens = summed_loss(self.model, part)
                self.opt.backward(loss, weight=tokens, summed=True)
            total += loss.item()
        return total


class Pipeline:
    """Each rank runs half of the model on all of the micro-batches."""

    def __init__(self, model: nn.Sequential) -> None:
        self.model = model[dist.get_rank()]
        self.opt = gw.Optimizer(self.model, RECIPE, stages=dist.group.WORLD)
        stage = PipelineStage(self.model, dist.get_rank(), RANKS, torch.device("cpu"))
        self.schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=summed_cross_entropy)

    def backward(self, batch: Batch) -> float:
        losses: list[torch.Tensor] = []
        if dist.get_rank() == 0:
            self.opt.run_schedule(self.schedule, batch.inputs)
        else:
            tokens = count_tokens(batch.targets)
            self.opt.run_schedule(self.schedule, target=batch.targets, weight=tokens, losses=losses)
        return float(sum(losses))


def spread(model: nn.Sequential, layout: str) -> Replicas | Pipeline:
    if layout == "pipeline":
        return Pipeline(model)
    if layout == "ddp":
        return Replicas(DistributedDataParallel(model))
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return Replicas(model)


class PlainTorch:
    """For comparison, in one process: the mean of the parts' mean losses, and a clip per stage.

    With one part and one stage, that is the right update.
    """

    def __init__(self, parts: int, stages: int) -> None:
        self.model, self.parts = make_model(), parts
        self.stages = list(self.model) if stages > 1 else [self.model]
        self.sgd = torch.optim.SGD(self.model.parameters(), lr=LR, momentum=MOMENTUM)

    def step(self, batch: Batch) -> float:
        total = 0.0
        for part in micro_batches(batch, self.parts):
            loss, tokens = summed_loss(self.model, part)
            (loss / tokens / self.parts).backward()
            total += loss.item()
        for stage in self.stages:
            nn.utils.clip_grad_norm_(stage.parameters(), MAX_NORM)
        self.sgd.step()
        self.sgd.zero_grad()
        return total


def train(layout: str, steps: int) -> None:
    ours = spread(make_model(), layout)
    whole = PlainTorch(parts=1, stages=1)
    usual = PlainTorch(MICRO_BATCHES, stages=RANKS if layout == "pipeline" else 1)
    start = flat(whole.model.state_dict().values())

    show(f"{'':4}{'loss, nats per byte':>39}{'error in the weight change':>30}")
    show(f"{'step':>4}{'one process':>13}{layout:>13}{'usual':>13}{layout:>17}{'usual':>13}")
    for step, batch in zip(range(1, steps + 1), ragged_batches(), strict=False):
        loss = torch.tensor(ours.backward(batch), dtype=torch.float64)
        ours.opt.step()
        ours.opt.zero_grad()

        totals = whole.step(batch), loss, usual.step(batch)
        if step == 1 or step % 5 == 0 or step == steps:
            dist.all_reduce(loss)
            losses = "".join(f"{total / count_tokens(batch.targets):13.4f}" for total in totals)
            right = flat(whole.model.state_dict().values())
            ours_off, usual_off = (
                (weights - right).norm() / (right - start).norm()
                for weights in (all_weights(ours), flat(usual.model.state_dict().values()))
            )
            show(f"{step:4}{losses}{ours_off:17.0e}{usual_off:13.1%}")
    clip = ", and a clip on each stage" if layout == "pipeline" else ""
    show(f"\nusual: the mean of the micro-batches' mean losses{clip}.")


def make_model() -> nn.Sequential:
    """The byte model as two halves, with the same weights on every rank."""
    torch.manual_seed(0)
    model = ByteModel(width=64, depth=2, context=CONTEXT)
    front = OrderedDict(embed=model.embed, block0=model.blocks[0])
    back = OrderedDict(block1=model.blocks[1], head=model.head)
    return nn.Sequential(nn.Sequential(front), nn.Sequential(back))


def ragged_batches() -> Iterator[Batch]:
    """Sorted by length, as loaders often do. A pipeline needs them padded to one shape."""
    passages, generator = corpus.passages(corpus.read_text(), CONTEXT), random.Random(0)
    while True:
        yield corpus.pad(sorted(generator.choices(passages, k=PASSAGES), key=len), CONTEXT)


def micro_batches(batch: Batch, count: int = MICRO_BATCHES) -> list[Batch]:
    return list(map(Batch, batch.inputs.chunk(count), batch.targets.chunk(count)))


def all_weights(run: Replicas | Pipeline) -> torch.Tensor:
    state = get_model_state_dict(run.model, options=StateDictOptions(full_state_dict=True))
    parts = [flat(state.values())]
    if isinstance(run, Pipeline):
        dist.all_gather_object(parts := parts * RANKS, parts[0])
    return torch.cat(parts)


def flat(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]).double()


def show(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layout", choices=["ddp", "fsdp", "pipeline"], default="ddp")
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if os.environ.get("WORLD_SIZE") != str(RANKS):
        parser.error(f"start this with torchrun --nproc-per-node {RANKS}")

    dist.init_process_group("gloo")
    train(args.layout, args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
