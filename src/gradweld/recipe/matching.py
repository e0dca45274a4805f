"""Finding which of many selectors match a parameter, without trying them all.

A recipe may have an entry for each parameter. Name patterns are therefore looked up by a piece of
plain text that each match must contain, and only those that are found are tried.
"""

from __future__ import annotations

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradweld.recipe.parameters import Parameter
from gradweld.recipe.selectors import ByClassName, ByName, Selector, _Combined, _Not, everything

# Takes a parameter, and the numbers of the lists of patterns that match it.
_Test = Callable[[Parameter, set[int]], bool]

# The next part of a regex, if it is simple: a plain character that occurs once, or something else
# that ends a run of them. Groups, sets, counts and numbered escapes are not simple.
_PART = re.compile(r"(?:(\w)|\\(\W))(?![*+?{])|\\[\WdDsSwWb]|[^\\(\[{]", re.ASCII)


class Matcher:
    def __init__(self, selectors: Sequence[Selector]) -> None:
        # Each list of name patterns, such as on=["a", "b.*"], with its selector's position.
        self._lists: list[tuple[int, list[ByName]]] = []
        self._tests = [self._test(position, each) for position, each in enumerate(selectors)]
        self._always = [i for i, selector in enumerate(selectors) if not _needs_name(selector)]
        # The answer for every parameter, if no selector tells any apart.
        plain = all(selector == everything for selector in selectors)
        self._for_all = tuple(range(len(selectors))) if plain else None
        self._classes = [
            (position, leaf)
            for position, selector in enumerate(selectors)
            for leaf in selector.leaves()
            if isinstance(leaf, ByClassName)
        ]
        patterns = [(n, leaf) for n, (_, leaves) in enumerate(self._lists) for leaf in leaves]
        pieces = [_plain_pieces(leaf) for _, leaf in patterns]
        counts = Counter(piece for each in pieces for piece in each)
        self._by_piece: dict[str, list[tuple[int, ByName]]] = defaultdict(list)
        for pattern, each in zip(patterns, pieces, strict=True):
            rarest = min(each, key=lambda piece: (counts[piece], -len(piece)), default="")
            self._by_piece[rarest].append(pattern)
        self._lengths = set(map(len, self._by_piece))

    def matching(self, parameter: Parameter, used: set[tuple[Any, ...]]) -> tuple[int, ...]:
        """The selectors' positions. Each pattern that matches goes into `used`, with its own."""
        if self._for_all is not None:
            return self._for_all
        hits = set()
        for number, leaf in self._candidates(parameter):
            if leaf.matches(parameter):
                hits.add(number)
                used.add((self._lists[number][0], leaf.pattern))
        used.update((i, leaf.pattern) for i, leaf in self._classes if leaf.matches(parameter))
        positions = {*self._always, *(self._lists[number][0] for number in hits)}
        return tuple(i for i in sorted(positions) if self._tests[i](parameter, hits))

    def _candidates(self, parameter: Parameter) -> Iterator[tuple[int, ByName]]:
        pieces = {
            name[start : start + length]
            for name in parameter.all_names
            for length in self._lengths
            for start in range(len(name) - length + 1)
        }
        for piece in filter(self._by_piece.__contains__, pieces):
            yield from self._by_piece[piece]

    def _test(self, position: int, selector: Selector) -> _Test:
        if _is_list_of_names(selector):
            number = len(self._lists)
            leaves = [leaf for leaf in selector.leaves() if isinstance(leaf, ByName)]
            self._lists.append((position, leaves))
            return lambda _, hits: number in hits
        if isinstance(selector, _Not):
            test = self._test(position, selector.part)
            return lambda parameter, hits: not test(parameter, hits)
        if isinstance(selector, _Combined):
            tests = [self._test(position, part) for part in selector.parts]
            combine = all if selector.symbol == "&" else any
            return lambda parameter, hits: combine(test(parameter, hits) for test in tests)
        return lambda parameter, _: selector.matches(parameter)


def _is_list_of_names(selector: Selector) -> bool:
    if isinstance(selector, _Combined) and selector.symbol == "|":
        return all(map(_is_list_of_names, selector.parts))
    return type(selector) is ByName


def _needs_name(selector: Selector) -> bool:
    """Whether it selects nothing that none of its name patterns matches."""
    if isinstance(selector, _Combined):
        return (any if selector.symbol == "&" else all)(map(_needs_name, selector.parts))
    return type(selector) is ByName


def _plain_pieces(leaf: ByName) -> list[str]:
    """Some of the texts that every name contains which the pattern matches."""
    text, regex = leaf.text, leaf.pattern.pattern
    if leaf.pattern.flags != re.UNICODE:
        return []
    if regex == re.escape(text):
        return [text]
    if regex == fnmatch.translate(text):
        return [piece for piece in re.split(r"[*?]", text.partition("[")[0]) if piece]
    pieces, end = [""], 0
    while "|" not in regex and "(?#" not in regex and (part := _PART.match(regex, end)):
        end = part.end()
        if plain := part[1] or part[2]:
            pieces[-1] += plain
        else:
            pieces.append("")
    return [piece for piece in pieces if piece]
