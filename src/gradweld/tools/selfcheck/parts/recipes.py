"""The quick check's recipes, each beside torch."""

from functools import partial

import torch

from gradweld.tools.selfcheck.cases import Case, cases_for
from gradweld.tools.selfcheck.parts import Checks, Figures
from gradweld.tools.selfcheck.trial import compare


def checks(device: torch.device) -> Checks:
    return {case.name: partial(_check, case, device) for case in cases_for(device)}


def _check(case: Case, device: torch.device) -> Figures:
    backend, error, speedup = compare(case, device)
    return {"error": error, "limit": case.limit, "back end": backend, "speed / torch": speedup}
