"""What the Triton kernels compile to, with no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.xdist_group("ahead of time"), pytest.mark.lengthy]


@pytest.fixture(scope="module", params=[80, 90], ids=["sm_80", "sm_90"])
def kernels(request, tmp_path_factory):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))
    command = [sys.executable, "-m", "tests.lower.triton.ahead_of_time", str(request.param)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_every_stream_of_adamw_moves_128_bits_at_a_time(kernels):
    # A thread has eight elements: two wide accesses of each fp32 stream, one of each bf16.
    norm, update = kernels["adamw"]
    assert norm["wide_loads"] == 2
    assert (update["wide_loads"], update["wide_stores"]) == (2 * 5, 2 * 4)
    _, update = kernels["bf16"]
    assert (update["wide_loads"], update["wide_stores"]) == (4, 3)


def test_nothing_spills_to_local_memory(kernels):
    for name, passes in kernels.items():
        assert [(each["local"], each["spilled"]) for each in passes] == [(0, 0)] * len(passes), name


def test_no_division_or_root_is_approximate(kernels):
    assert not any(each["approximate"] for passes in kernels.values() for each in passes)


def test_floor_does_not_flush_subnormal_numbers(kernels):
    assert not any(each["flushing"] for each in kernels["ops"])
