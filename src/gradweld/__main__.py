"""Checks this installation against torch, and exits with 0 if all agree."""

import argparse
import sys
import time
from pathlib import Path

from gradweld.tools import selfcheck
from gradweld.tools.selfcheck import full, machine


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m gradweld", description=__doc__)
    parts = f"any of {', '.join(full.LIMITS)}; all by default"
    parser.add_argument("--full", nargs="*", metavar="PART", help=f"check for minutes: {parts}")
    parser.add_argument("--device", help="such as cuda:1; with --full, the first GPU by default")
    parser.add_argument("--json", type=Path, metavar="FILE", help="a new file for --full's report")
    options = parser.parse_args()
    devices = machine.devices()
    if options.device is not None:
        if not (named := [d for d in devices if options.device in (str(d), d.type)]):
            parser.error(f"--device must be one of {', '.join(map(str, devices))}")
        devices = named
    if options.full is None:
        if options.json:
            parser.error("--json needs --full")
        return selfcheck.run(devices)
    for unknown in set(options.full) - set(full.LIMITS):
        parser.error(f"there is no part {unknown!r}. --full takes {parts}")
    path = options.json or Path(time.strftime("gradweld-%Y%m%d-%H%M%S.json"))
    try:
        path.touch(exist_ok=False)
    except OSError as error:
        parser.error(f"cannot make {path}: {error.strerror}")
    device = next((each for each in devices if each.type != "cpu"), devices[0])
    return full.run(options.full or list(full.LIMITS), device, path)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
