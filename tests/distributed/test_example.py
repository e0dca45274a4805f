"""The example, under torchrun."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.worlds import TIMEOUT, loopback

SCRIPT = Path(__file__).parents[2] / "examples" / "distributed.py"


@pytest.mark.slow
def test_a_pipeline_follows_one_process_where_the_usual_recipe_does_not():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *meeting, SCRIPT, "--layout=pipeline", "--steps=5"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback(), "OMP_NUM_THREADS": "1"}

    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as launch:
        try:
            output, _ = launch.communicate(timeout=2 * TIMEOUT)
        finally:
            # Unlike a kill, this lets torchrun end its ranks.
            launch.terminate()

    assert launch.returncode == 0
    rows = re.findall(r"^ +(\d+) +(\S+) +(\S+) +\S+ +(\S+) +(\S+)%$", output, re.M)
    assert [row[0] for row in rows] == ["1", "5"]
    for _, whole, ours, our_error, usual_percent in (map(float, row) for row in rows):
        assert ours == pytest.approx(whole, abs=2e-4)
        assert our_error < 2e-5
        assert usual_percent > 10
