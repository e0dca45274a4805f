"""The PTX simulator finds the faults that it is there for."""

import pytest
import torch

from gradweld.compiler.lower.triton import jit

PROLOGUE = """
import triton
import triton.language as tl

@triton.jit
def kernel(x):
    i = tl.arange(0, 128)
"""


@pytest.fixture(autouse=True)
def _simulated(request):
    if not request.config.getoption("--ptx"):
        pytest.skip("needs --ptx")


def run(*lines):
    x = torch.zeros(512)
    source = PROLOGUE + "".join(f"    {line}\n" for line in lines)
    jit.Launch(jit._function(source), 1, 4, x)()
    return x


@pytest.mark.parametrize("barrier", ["pass", "tl.debug_barrier()"])
def test_a_missing_barrier_gives_a_wrong_result(barrier):
    x = run("tl.store(x + i, 1)", barrier, "tl.store(x + 128 + i, tl.load(x + 127 - i))")

    assert bool(x[:256].all()) == (barrier != "pass")


def test_a_false_promise_of_alignment_raises():
    address = "tl.multiple_of(x + tl.num_programs(0), 16)"
    with pytest.raises(RuntimeError, match="misaligned"):
        run(f"tl.store({address} + tl.arange(0, 512), 1)")
