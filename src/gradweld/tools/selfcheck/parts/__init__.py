"""The parts of the full check. Each module has `checks(device)`, which names its checks.

A check is a function that gives its figures. It fails if it raises, or if its "error" is not within
its "limit".
"""

from collections.abc import Callable
from typing import Any

Figures = dict[str, Any]
Checks = dict[str, Callable[[], Figures]]


def skipped(reason: str) -> Callable[[], Figures]:
    return lambda: {"status": "skipped", "because": reason}
