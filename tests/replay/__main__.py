"""The command line: a line for each file of a folder, then the counts."""

import argparse
import sys
from pathlib import Path

from tests.replay.run import problem_in


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.replay", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds trajectories as *.json")
    folder = parser.parse_args(arguments).folder
    paths = sorted(folder.glob("*.json"))
    if not paths:
        parser.error(f"there is no .json file in {folder}")
    failed = 0
    for path in paths:
        problem = problem_in(path)
        failed += problem is not None
        print(f"PASS {path.name}" if problem is None else f"FAIL {path.name}: {problem}")
    print(f"{len(paths) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
