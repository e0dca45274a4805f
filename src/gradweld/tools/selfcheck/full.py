"""`python -m gradweld --full`: each part in its own process, so that a crash ends only that."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from gradweld.tools.selfcheck import machine

# The seconds that each module of `parts` may take. They add up to ten minutes.
LIMITS = {
    "recipes": 90,
    "presets": 100,
    "kernels": 100,
    "graphs": 50,
    "backward": 50,
    "ranks": 120,
    "trainer": 90,
}
# How much of the end of a failed part's output the report keeps.
_CHARACTERS = 8000


def run(parts: Sequence[str], device: torch.device, path: Path) -> bool:
    """The report at `path` grows as the parts finish. True if none has failed."""
    about = [*machine.versions(), f"{device}: {machine.describe(device)}"]
    print(*about, sep="\n")
    results: dict[str, Any] = {}
    for name in parts:
        print(f"\n{name}", flush=True)
        results[name] = result = _run_part(name, device)
        for check in result["checks"]:
            print(f"  {_described(check)}")
        if result["status"] != "passed":
            print(f"  {result['status'].upper()} after {result['seconds']} s\n{result['output']}")
        path.write_text(json.dumps({"machine": about, "parts": results}, indent=2) + "\n")
    failed = [name for name, result in results.items() if result["status"] != "passed"]
    print(f"\n{'Failed: ' + ', '.join(failed) if failed else 'Nothing failed'}. See {path}")
    return not failed


def _run_part(name: str, device: torch.device) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        found, log, start = Path(folder, "checks"), Path(folder, "output"), time.monotonic()
        found.touch()
        with log.open("wb") as output:
            code = _exit_code(_command(name, device, found), output, LIMITS[name])
        # After the last newline is what a part was writing when it was stopped.
        checks = list(map(json.loads, found.read_text().split("\n")[:-1]))
        text = log.read_text(errors="replace")[-_CHARACTERS:]
    is_sound = all(check["status"] != "failed" for check in checks)
    status = {None: "timed out", 0: "passed" if is_sound else "failed"}.get(code, "crashed")
    result = {"status": status, "seconds": round(time.monotonic() - start, 1), "checks": checks}
    return result if status == "passed" else result | {"exit code": code, "output": text}


def _command(name: str, device: torch.device, found: Path) -> list[str]:
    return [sys.executable, "-m", f"{__package__}.parts", name, str(device), str(found)]


def _exit_code(command: Sequence[str], output: Any, limit: float) -> int | None:
    """None if it ran out of time. The processes that it has started end with it."""
    process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
            process.wait()


def _described(check: dict[str, Any]) -> str:
    figures = (
        f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {value}"
        for key, value in check.items()
        if key not in ("name", "status")
    )
    return f"{check['status']:<9}{check['name']}: {', '.join(figures)}"
