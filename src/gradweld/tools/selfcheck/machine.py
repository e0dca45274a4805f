"""The versions and the devices of this installation."""

import platform
import sys
from importlib import metadata

import torch

import gradweld
from gradweld.compiler.lower import backends


def versions() -> list[str]:
    libraries = [f"{name} {_version(name)}" for name in ("numpy", "llvmlite", "triton")]
    if torch.version.cuda:
        libraries.append(f"CUDA {torch.version.cuda}")
    return [
        f"gradweld {gradweld.__version__}, torch {torch.__version__}, {', '.join(libraries)}",
        f"Python {sys.version.split()[0]} on {platform.platform()}",
    ]


def devices() -> list[torch.device]:
    found = [torch.device("cpu")]
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        found += [
            torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())
        ]
    return found


def backend(device: torch.device) -> str:
    return backends.choose("auto", device, "a tensor")[0]


def describe(device: torch.device) -> str:
    """The device's name, and the back end that it gets."""
    name = device.type
    if device.type == "cpu":
        features = torch.backends.cpu.get_cpu_capability()
        name = f"{platform.machine()} with {features}, {torch.get_num_threads()} threads"
    elif device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        name = f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}"
    chosen, reason = backends.choose("auto", device, "a tensor")
    return f"{name}; back end {chosen}" + (f" ({reason})" if reason else "")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"
