"""Runs a module's `on_each_rank(folder)` in two real processes, on gloo over loopback."""

import datetime
import importlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT = 200


def launch(module, folder):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    shared = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        # The hosts want one, but find the process group already made from a file.
        "MASTER_PORT": "0",
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    logs, processes = [folder / f"rank{rank}.log" for rank in range(2)], []
    try:
        for rank, log in enumerate(logs):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            with log.open("w") as output:
                process = subprocess.Popen(
                    [sys.executable, "-m", __name__, module, str(folder)],
                    cwd=Path(__file__).parents[2],
                    env=os.environ | shared | own,
                    stdout=output,
                    stderr=output,
                )
            processes.append(process)
        deadline = time.monotonic() + TIMEOUT
        while None in (codes := [p.poll() for p in processes]) and time.monotonic() < deadline:
            if any(codes):
                break
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert codes == [0, 0], "\n".join(log.read_text()[-4000:] for log in logs)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def size():
    return dist.get_world_size() if dist.is_initialized() else 1


if __name__ == "__main__":
    checks, folder = importlib.import_module(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=int(os.environ["RANK"]),
        world_size=2,
        timeout=datetime.timedelta(seconds=TIMEOUT / 2),
    )
    checks.on_each_rank(folder)
    dist.barrier()
    # Tearing down several DDP modules' threads at exit can abort, and is not under test.
    os._exit(0)
