"""What `python -m gradweld` runs. Its output is what a bug report needs."""

import sys
import traceback

import torch

from gradweld.tools.selfcheck import machine
from gradweld.tools.selfcheck.cases import Case, cases_for
from gradweld.tools.selfcheck.trial import compare


def run(devices: list[torch.device]) -> bool:
    """Prints as it goes, so that a crash leaves a trace. True if all cases agree with torch."""
    print(*machine.versions(), sep="\n")
    agreed = []
    for device in devices:
        print(f"\n{device}: {machine.describe(device)}")
        print(f"  {'recipe':<34}{'back end':<10}{'error':<9}{'limit':<8}{'speed / torch':<15}")
        agreed += [_check(case, device) for case in cases_for(device)]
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
