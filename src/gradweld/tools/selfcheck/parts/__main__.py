"""Runs one part, and adds a line of JSON to a file as each of its checks ends."""

import importlib
import json
import math
import sys
import traceback
from collections.abc import Callable

import torch

from gradweld.tools.selfcheck.parts import Figures


def judged(check: Callable[[], Figures]) -> Figures:
    try:
        figures = check()
    except Exception as error:
        traceback.print_exc()
        return {"status": "failed", "raised": repr(error)}
    agrees = figures.get("error", 0) <= figures.get("limit", 0)
    # JSON has no NaN.
    odd = {k: str(v) for k, v in figures.items() if isinstance(v, float) and not math.isfinite(v)}
    return {"status": "passed" if agrees else "failed"} | figures | odd


if __name__ == "__main__":
    part, device, path = sys.argv[1], torch.device(sys.argv[2]), sys.argv[3]
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    with open(path, "a") as file:
        for name, check in importlib.import_module(f"{__package__}.{part}").checks(device).items():
            print(json.dumps({"name": name} | judged(check)), file=file, flush=True)
