"""What a step would cost a GPU's host: its launches, its waits and its time.

The models have the tensors of GPT-2 or of a Llama at a tiny width. Triton's kernels are counted and
not run, and other ranks are those of torch's fake process group, which moves nothing.
"""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import gradweld as gw
from benchmarks.harness import report
from gradweld.compiler.lower import backends
from gradweld.compiler.lower.triton import jit, probe
from gradweld.interop.distributed.collectives import Ranks
from gradweld.params.placement import Placement
from gradweld.runtime.execute import stacks, tasks
from gradweld.runtime.execute.buffers import DevicePointers
from gradweld.runtime.execute.ranks import RanksExecutor

LAYOUTS = "alone", "DDP", "shard_state", "FSDP2"
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}
_WAITS = {"_local_scalar_dense", "_linalg_check_errors", "is_nonzero"}


def gpt2(depth: int = 12) -> nn.Module:
    sizes = {"n_positions": 32, "n_embd": 16, "n_head": 2, "n_layer": depth}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, **sizes))


def llama(depth: int = 32) -> nn.Module:
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": depth}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes, **heads))


def pretrain(model: nn.Module) -> list[Any]:
    return gw.presets.pretrain(model, steps=5000)


def adamw(model: nn.Module) -> list[Any]:
    return [gw.clip_norm(1.0), gw.adamw()]


class Cost(NamedTuple):
    launches: int
    waits: int
    # Of gradweld's functions that run the step's program.
    calls: int


class _Counting(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.counts["launches"] += not (func.is_view or name in _FREE)
        self.counts["waits"] += name in _WAITS
        return func(*args, **(kwargs or {}))


class Rehearsal:
    """Steps of rank 0 that have no decomposition. Use it inside `rehearsing`."""

    def __init__(
        self,
        counts: Counter[str],
        model: nn.Module,
        recipe: Callable[[nn.Module], Any],
        layout: str,
    ) -> None:
        self._counts, made, options = counts, recipe(model), dict[str, Any]()
        if layout == "FSDP2":
            fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        else:
            options["group"] = "local" if layout == "alone" else dist.group.WORLD
        is_split = layout == "shard_state"
        self.opt = gw.Optimizer(model, made, backend="triton", shard_state=is_split, **options)
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.grad = torch.zeros_like(weight)
            self.opt.state[weight]["step"].fill_(2)
        self.opt.step()
        # No kernel writes the outputs, so they are set to those of a second update.
        (executor,) = self.opt._engine.executors.kept.values()
        outputs = executor.program.outputs
        executor.buffers.values[outputs.counters.range] = 2
        executor.buffers.values[outputs.summary.range] = torch.tensor([1, 1, 1, 1, 0, 0, 1])
        executor._download.start()
        for _ in range(2):
            self.opt.step()

    def cost(self) -> Cost:
        counts = self._counts
        counts.clear()
        with _Counting(counts):
            self.opt.step()
        launches, waits = counts["launches"], counts["waits"]

        def note(frame: Any, event: str, _: Any) -> None:
            counts["calls"] += event == "call" and "gradweld/runtime/" in frame.f_code.co_filename

        sys.setprofile(note)
        try:
            self.opt.step()
        finally:
            sys.setprofile(None)
        return Cost(launches, waits, counts["calls"])

    def seconds(self) -> float:
        times = []
        for _ in range(30):
            start = time.thread_time()
            self.opt.step()
            times.append(time.thread_time() - start)
        return min(times)


@contextmanager
def rehearsing(ranks: int = 8) -> Iterator[Counter[str]]:
    counts = Counter[str]()

    class Launch:
        def __init__(self, *arguments: Any) -> None:
            pass

        def __call__(self) -> None:
            counts["launches"] += 1

        sweep = classmethod(lambda cls, *arguments: cls())

    def gather(group: Ranks, thing: Any) -> list[Any]:
        if not (isinstance(thing, list) and thing and isinstance(thing[0], Placement)):
            return [thing] * group.size
        return [
            [Placement.rows(p.shape, rank, ranks, True) if p.parts > 1 else p for p in thing]
            for rank in range(ranks)
        ]

    def reduce(group: Ranks, *arguments: Any) -> None:
        raise AssertionError("the step reads a message on the host")

    exchange = dist.all_to_all_single

    def all_to_all(answer: Any, given: Any, received: Any, sent: Any, *rest: Any) -> Any:
        # The fake group fills the answer from what is sent, and fails if that is nothing.
        if not len(given):
            given, sent = answer, received
        return exchange(answer, given, received, sent, *rest)

    replacements = [
        (dist, "all_to_all_single", all_to_all),
        (backends, "_problem", lambda *_: None),
        (probe, "problem", lambda *_: None),
        (tasks, "problem", lambda *_: None),
        (jit, "Launch", Launch),
        (jit, "scalars_kernel", lambda: None),
        (stacks, "_ON_CPU", stacks._ON_DEVICE),
        # Whether the addresses must be sent again depends on the allocator. Here they always are.
        (DevicePointers, "held", property(lambda _: b"", lambda *_: None)),
        (Ranks, "gather", gather),
        (Ranks, "reduce", reduce),
        (RanksExecutor, "_hear", lambda executor, *_: setattr(executor, "_status", None)),
        (RanksExecutor, "_hear_at_once", _counted(RanksExecutor._hear_at_once, counts)),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement, create=True))
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        stack.callback(dist.destroy_process_group)
        yield counts


def _counted(wait: Callable[..., None], counts: Counter[str]) -> Callable[..., None]:
    return lambda *arguments: (counts.update(["waits"]), wait(*arguments))[1]


def run(device: str) -> None:
    """The time includes torch's ops on the tiny matrices, which stand for their launches."""
    transformers.logging.set_verbosity_error()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for make, recipe, limit in (gpt2, adamw, 3), (gpt2, pretrain, 3), (llama, pretrain, 8):
        for layout in LAYOUTS:
            with rehearsing() as counts:
                steps = Rehearsal(counts, make(), recipe, layout)
                cost, seconds = steps.cost(), steps.seconds()
            work = f"{make.__name__}, {recipe.__name__}, {layout}: the host's time"
            detail = f"{cost.launches} launches, {cost.waits} waits"
            report(work, seconds * 1e3, "ms", detail, at_most=limit)
    torch.set_num_threads(threads)
