"""The cost of calls on matrices follows the number of shapes, and not the depth."""

import sys
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import gradweld as gw
from gradweld.runtime.execute.buffers import DevicePointers
from tests import host_route
from tests.models import assert_same_change, flat, make_parameters, set_gradients


def gpt2(depth):
    config = transformers.GPT2Config(
        vocab_size=64, n_positions=8, n_embd=16, n_head=2, n_layer=depth
    )
    return transformers.GPT2LMHeadModel(config)


def llama(depth):
    sizes = {"hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": depth}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes, **heads))


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count[func] += 1
        return func(*args, **(kwargs or {}))


def cost(model):
    """torch's ops in a step, and the calls of gradweld's functions that run the matrix calls."""
    opt, calls = gw.Optimizer(model, gw.presets.pretrain(model, steps=5000), backend="llvm"), []
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    for _ in range(3):
        opt.step()
    with Ops() as ops:
        opt.step()

    def note(frame, event, _):
        calls.extend([1] * (event == "call" and "/runtime/execute/" in frame.f_code.co_filename))

    sys.setprofile(note)
    try:
        opt.step()
    finally:
        sys.setprofile(None)
    return ops.count, len(calls)


@pytest.mark.parametrize("route", [nullcontext, host_route.enabled])
@pytest.mark.parametrize(("make", "depth"), [(gpt2, 12), (llama, 32)])
def test_a_deeper_model_takes_no_more_ops_and_no_more_calls(make, depth, route, monkeypatch):
    # Whether the addresses must be sent again depends on the allocator, so here they always are.
    never = property(lambda _: b"", lambda *_: None)
    monkeypatch.setattr(DevicePointers, "held", never, raising=False)
    with route():
        assert cost(make(depth)) == cost(make(2))


def test_a_later_call_finds_its_results_in_stacks_that_were_divided_otherwise():
    @gw.rule
    def twice(g, p, s):
        doubled = gw.ops.call(lambda x: 2 * x, g, batched=True)
        # Parameters whose counts differ are in separate stacks for this call alone.
        return gw.ops.call(lambda x, n: x / n, doubled, s.step, batched=True)

    weights = make_parameters([(3, 4)] * 3)
    start, opt = flat(weights), gw.Optimizer(weights, [twice(lr=1.0)])
    expected, counts = [w.detach().clone() for w in weights.values()], [0, 0, 0]
    for t in range(3):
        set_gradients(weights, t)
        if t == 0:
            weights["p1"].grad = None
        for i, weight in enumerate(weights.values()):
            if weight.grad is not None:
                counts[i] += 1
                expected[i] -= 2 * weight.grad / counts[i]
        opt.step()
    assert_same_change(flat(weights), flat(expected), start, 1e-6)
