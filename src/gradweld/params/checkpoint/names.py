"""A mapping of parameters' names to numbers, in a size that does not grow with the layers.

A flattened distributed checkpoint copies each group for every one of its parameters, so a plain
list of names in a group would make its size quadratic.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

# A number, or else the pairs (texts, what follows them). A text may be a range [first, last].
Folded = Any

_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
# No model comes near it. It bounds the work that a damaged checkpoint can cause.
MOST_NAMES = 10_000_000


def folded(numbers: Mapping[str, int]) -> Folded:
    """`a.0.b` and `a.1.b` become `a.`, the range from 0 to 1, and `.b`."""
    return _fold([(_NUMBER.split(name), number) for name, number in numbers.items()], 0)


def unfolded(tree: Folded) -> dict[str, int]:
    if _count(tree) > MOST_NAMES:
        raise ValueError("too many names")
    return dict(_names(tree, ""))


def _fold(items: list[tuple[list[str], int]], depth: int) -> Folded:
    if len(items) == 1 and len(items[0][0]) == depth:
        return items[0][1]
    following = defaultdict(list)
    for item in items:
        # A name that ends here goes on with nothing, since every part at an odd depth has digits.
        following[item[0][depth] if depth < len(item[0]) else ""].append(item)
    alike = defaultdict(list)
    for part, own in following.items():
        has_ended = depth % 2 and not part
        alike[own[0][1] if has_ended else _fold(own, depth + 1)].append(part)
    return tuple((_ranges(parts) if depth % 2 else tuple(parts), t) for t, parts in alike.items())


def _ranges(parts: list[str]) -> tuple[Any, ...]:
    numbers = sorted(int(part) for part in parts if part)
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return (*[""] * ("" in parts), *((span[0], span[-1]) for span in spans))


def _count(tree: Folded) -> int:
    if isinstance(tree, int):
        return 1
    sizes = ((1 if isinstance(p, str) else abs(p[1] - p[0]) + 1 for p in ps) for ps, _ in tree)
    return sum(sum(own) * max(_count(rest), 1) for own, (_, rest) in zip(sizes, tree, strict=True))


def _names(tree: Folded, start: str) -> Iterator[tuple[str, int]]:
    if isinstance(tree, int):
        yield start, tree
        return
    for parts, rest in tree:
        for part in parts:
            for text in [part] if isinstance(part, str) else map(str, range(part[0], part[1] + 1)):
                yield from _names(rest, start + text)
