"""What `python -m gradweld` runs. Its output is what a bug report needs."""

import sys
import traceback

import torch

from gradweld.compiler.lower import backends
from gradweld.tools.selfcheck import machine
from gradweld.tools.selfcheck.cases import CASES, Case
from gradweld.tools.selfcheck.trial import compare


def run() -> bool:
    """Prints as it goes, so that a crash leaves a trace. True if all cases agree with torch."""
    print(*machine.versions(), sep="\n")
    agreed = []
    for device in machine.devices():
        print(f"\n{device}: {machine.describe(device)}")
        print(f"  {'recipe':<34}{'back end':<10}{'error':<9}{'limit':<8}{'speed / torch':<15}")
        # Without Triton a capture is refused, by design.
        captures = backends.choose("auto", device, "a tensor")[0] == "triton"
        cases = (case for case in CASES if captures or not case.in_graph)
        agreed += [_check(case, device) for case in cases]
    failed = agreed.count(False)
    print(f"\n{len(agreed) - failed} agree with torch, {failed} failed")
    return not failed


def _check(case: Case, device: torch.device) -> bool:
    print(f"  {case.name:<34}", end="", flush=True)
    try:
        backend, error, speedup = compare(case, device)
    except Exception:
        print("FAILED")
        traceback.print_exc(file=sys.stdout)
        return False
    agrees = error <= case.limit
    figures = f"{backend:<10}{error:<9.0e}{case.limit:<8.0e}{f'{speedup:.2f}x':<15}"
    print(figures + ("ok" if agrees else "FAILED"), flush=True)
    return agrees
