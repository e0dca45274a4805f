"""`python -m gradweld`: checks this installation against torch, and exits with 0 if all agree."""

import argparse
import sys

from gradweld.tools import selfcheck

if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m gradweld", description=__doc__).parse_args()
    sys.exit(0 if selfcheck.run() else 1)
