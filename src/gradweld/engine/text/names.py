"""Folding parameter names that differ only in their numbers, as in blocks.{0-11}.weight."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

# A number with leading zeros stays text, since a range would not spell it that way.
_NUMBER = re.compile(r"(?<![0-9])(?:0|[1-9][0-9]*)(?![A-Za-z0-9])")

Numbers = tuple[int, ...]


def stem(name: str) -> tuple[str, ...]:
    """The text around a name's numbers."""
    return tuple(_NUMBER.split(name))


def folded(names: Iterable[str]) -> dict[str, int]:
    """Patterns that expand to exactly these names, each with the count that it stands for."""
    families: dict[tuple[str, ...], set[Numbers]] = defaultdict(set)
    for name in names:
        families[stem(name)].add(tuple(map(int, _NUMBER.findall(name))))
    return {
        "".join(a + b for a, b in zip(pieces, [*map(spans, box), ""], strict=True)): count
        for pieces, members in families.items()
        for box, count in _boxes(frozenset(members))
    }


def few(names: Iterable[str], most: int = 4) -> str:
    """The first patterns, and a count of the other names."""
    patterns = folded(names)
    rest = sum(list(patterns.values())[most:])
    return ", ".join(list(patterns)[:most]) + f" and {rest:,} more" * bool(rest)


def is_expert(name: str) -> bool:
    return "expert" in name.lower()


def spans(numbers: Iterable[int]) -> str:
    """As 3, {0,1,3}, {0-11} or {0,2,...,38}."""
    ordered = sorted(set(numbers))
    if len(ordered) == 1:
        return str(ordered[0])
    parts, start = [], 0
    while start < len(ordered):
        first, end = ordered[start], start + 1
        step = ordered[end] - first if end < len(ordered) else 1
        while end < len(ordered) and ordered[end] - ordered[end - 1] == step:
            end += 1
        if step == 1 and end - start > 2:
            parts.append(f"{first}-{ordered[end - 1]}")
        elif end - start > 4:
            parts.append(f"{first},{first + step},...,{ordered[end - 1]}")
        else:
            parts.append(str(first))
            end = start + 1
        start = end
    return f"{{{','.join(parts)}}}"


def _boxes(members: frozenset[Numbers]) -> Iterator[tuple[list[list[int]], int]]:
    """Cuts the tuples into full products, since blocks need not all have the same experts."""
    if members == {()}:
        yield [], 1
        return
    rests: dict[int, set[Numbers]] = defaultdict(set)
    for first, *rest in sorted(members):
        rests[first].add(tuple(rest))
    firsts: dict[frozenset[Numbers], list[int]] = defaultdict(list)
    for first, shared in rests.items():
        firsts[frozenset(shared)].append(first)
    for tails, heads in firsts.items():
        for box, count in _boxes(tails):
            yield [heads, *box], len(heads) * count
