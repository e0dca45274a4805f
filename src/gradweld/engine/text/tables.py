"""Text in aligned columns."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence


def aligned(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> list[str]:
    """One line for each row. The columns in `left` are flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def cell(text: str, column: int) -> str:
        return (text.ljust if column in left else text.rjust)(widths[column])

    return ["  ".join(map(cell, row, range(len(row)))).rstrip() for row in rows]


def number(value: float) -> str:
    """To three digits, or a dash for what was not measured."""
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:#.3g}" if value else "0"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
