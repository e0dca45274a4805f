"""What a step sends, and that shards stay on the fused kernels."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.distributed.language import batch, recipe
from tests.distributed.layouts import in_layouts, spread

# The process groups that a step has to reach.
GROUPS = {"accumulation": 0, "ddp": 1, "fsdp": 1, "hsdp": 1, "1f1b": 1, "pipeline_fsdp": 2}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.collectives, self.others = [], Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if "c10d" in operation.namespace:
            self.collectives.append((operation, args[0]))
        else:
            self.others[operation] += 1
        return operation(*args, **kwargs or {})


@in_layouts(*GROUPS)
def test_clip_and_adamw_take_one_small_all_reduce_for_each_group(layout):
    split = spread(layout)
    opt = split.optimizer(recipe(), loss_scale="dynamic", backend="llvm")
    split.train(opt, [batch(0)])
    split.backward(opt, batch(1))

    with Operations() as seen:
        opt.step()

    assert opt.report.updated
    assert len(seen.collectives) == GROUPS[layout]
    for operation, (message,) in seen.collectives:
        assert operation is torch.ops.c10d.allreduce_.default
        assert message.numel() < 100
    assert not any("sqrt" in str(operation) for operation in seen.others)
