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
    norm, update = kernels["adamw"]
    assert norm["wide_loads"] == 1
    assert (update["wide_loads"], update["wide_stores"]) == (5, 4)
    _, update = kernels["bf16"]
    assert (update["wide_loads"], update["wide_stores"]) == (4, 3)


def test_enough_threads_fit_beside_adamws_registers(kernels):
    for name, most in {"adamw": 80, "bf16": 80, "mixed": 80, "int8": 128}.items():
        assert max(each["registers"] for each in kernels[name]) <= most, name


def test_streams_of_two_widths_do_not_meet_in_shared_memory(kernels):
    assert kernels["mixed"][1]["shared"] == 0


@pytest.mark.parametrize("name", ["adamw", "bf16"])
def test_the_norms_loop_has_no_fp64_instruction(kernels, name):
    loop = kernels[name][0]["wide_loop"]

    assert "FFMA" in loop
    assert not [op for op in loop if op.startswith(("DFMA", "DADD", "DMUL")) or "F64" in op]


def test_nothing_spills_to_local_memory(kernels):
    for name, passes in kernels.items():
        assert [(each["local"], each["spilled"]) for each in passes] == [(0, 0)] * len(passes), name


def test_no_division_or_root_is_approximate(kernels):
    assert not any(each["approximate"] for passes in kernels.values() for each in passes)


def test_floor_does_not_flush_subnormal_numbers(kernels):
    assert not any(each["flushing"] for each in kernels["ops"])
