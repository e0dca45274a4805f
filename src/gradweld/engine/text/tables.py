"""Text in aligned columns and wrapped lines."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Collection, Sequence


def aligned(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> list[str]:
    """One line for each row. The columns in `left` are flush left, and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def cell(text: str, column: int) -> str:
        return (text.ljust if column in left else text.rjust)(widths[column])

    return ["  ".join(map(cell, row, range(len(row)))).rstrip() for row in rows]


def wrapped(text: str, width: int, indent: str, hang: int) -> list[str]:
    """Breaks at spaces. A name that no line can hold breaks after a dot, and never in a word."""

    def in_pieces(word: re.Match[str]) -> str:
        pieces = [""]
        for part in re.split(r"(?<=[^.]\.)(?!\.)", word[0]):
            if pieces[-1] and len(pieces[-1] + part) > width - hang:
                pieces.append("")
            pieces[-1] += part
        return " ".join(pieces)

    return textwrap.wrap(
        re.sub(rf"[^ ]{{{width - hang + 1},}}", in_pieces, text),
        width,
        initial_indent=indent,
        subsequent_indent=" " * hang,
        break_long_words=False,
        break_on_hyphens=False,
    )


def number(value: float) -> str:
    """To three digits, or a dash for what was not measured."""
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:#.3g}" if value else "0"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
