"""Runs the benchmarks: `make bench`, or `make bench ARGS="core --device cuda"`."""

import argparse
import importlib
import platform
import re
from pathlib import Path

import torch

SUITES = (
    "core",
    "overhead",
    "footprint",
    "rules",
    "matrices",
    "composed",
    "rows",
    "precision",
    "sharded",
    "scale",
    "launches",
    "gpu",
    "race",
)


def hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    name = names[0] if names else platform.processor()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for unknown in set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown!r}")
    print(f"{hardware(options.device)}, torch {torch.__version__}. Medians of interleaved rounds.")
    for suite in options.suites or SUITES:
        print(f"\n{suite}")
        importlib.import_module(f"benchmarks.{suite}").run(options.device)


if __name__ == "__main__":
    main()
